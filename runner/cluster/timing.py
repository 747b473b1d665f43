"""Trials on a cluster's GPUs. A lost GPU's work goes to another of the same kind."""

import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from tiletune.codegen.cache import Cache
from tiletune.runner.cluster import remote
from tiletune.runner.cluster.crew import Crew, WorkerLost
from tiletune.runner.cluster.roles import Roles, Seat
from tiletune.runner.process.client import Launchable
from tiletune.runner.result import Comparison, Result, Standing
from tiletune.space.problem import Problem

T = TypeVar("T")


class Seating:
    """Hands out the seats of one kind: a free GPU if there is one, or else the least shared."""

    def __init__(self, crew: Crew, roles: Roles, like: Seat) -> None:
        self.crew, self.like, self._roles = crew, like, roles
        self._taken: dict[str, Seat] = {}
        self._guard = threading.Lock()

    def seat(self, key: str) -> Seat:
        """The one that this key has, for as long as its worker lives."""
        seat = self._taken.get(key)
        if seat is not None and seat.worker in self.crew.workers:
            return seat
        if seat is not None:
            self.crew.note(f"Lost the worker {seat.worker}; its problems go to another.")
        seats = self.crew.wait_for(
            lambda: [each for each in self._roles.seats() if each.kind == self.like.kind],
            f"worker with the same GPU ({self.like.device.name})",
        )
        with self._guard:
            self._taken.pop(key, None)
            gpus = Counter(each.device.uuid for each in self._taken.values())
            workers = Counter(each.worker for each in self._taken.values())
            self._taken[key] = min(seats, key=lambda s: (gpus[s.device.uuid], workers[s.worker]))
            return self._taken[key]


class ClusterWorker:
    """A `Worker` on a cluster. One comparison is one request, so it never spans two GPUs."""

    def __init__(self, seating: Seating, cache: Cache) -> None:
        self.device = seating.like.device
        self._seating, self._crew, self._cache = seating, seating.crew, cache
        self._key = uuid.uuid4().hex
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            seat = self._seating.seat(self._key)
            with suppress(WorkerLost):
                self._crew.call(seat.worker, remote.start, self._key, seat.device)

    def trial(
        self, problem: Problem, kernel: Launchable, standing: Standing[Launchable] | None = None
    ) -> Result:
        return self._ask(remote.trial, problem, kernel, standing)

    def compare(self, problem: Problem, kernels: Sequence[Launchable]) -> Comparison:
        return self._ask(remote.compare, problem, kernels)

    def _ask(self, function: Callable[..., T | remote.Missing], problem: Problem, *rest: Any) -> T:
        def attempt() -> T:
            seat = self._seating.seat(self._key)
            arguments = self._key, seat.device, problem, *rest
            while True:
                answer = self._crew.call(seat.worker, function, *arguments)
                if not isinstance(answer, remote.Missing):
                    return answer
                self._crew.call(seat.worker, remote.add_files, self._cache.read_files(answer.names))

        return self._crew.retry(attempt, f"timing {problem}")
