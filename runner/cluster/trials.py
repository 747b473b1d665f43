"""Runs trials as Dask tasks, each restricted to the worker that has its problem's GPU."""

import threading
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tiletune.codegen.cache import Cache
from tiletune.runner.cluster import remote
from tiletune.runner.cluster.connection import ClusterConnection
from tiletune.runner.cluster.workers import GpuSlot, WorkerRoles
from tiletune.runner.process.client import Launchable
from tiletune.runner.result import Comparison, Control, Result
from tiletune.space.problem import Problem

TRIAL_PRIORITY = 1  # ahead of the builds that are queued on the same worker

T = TypeVar("T")


class GpuPool:
    """Assigns GPUs of the same kind as `like`: a free one, or else the least shared."""

    def __init__(self, connection: ClusterConnection, roles: WorkerRoles, like: GpuSlot) -> None:
        self.connection, self.like, self._roles = connection, like, roles
        self._assigned: dict[str, GpuSlot] = {}
        self._lock = threading.Lock()

    def slot(self, key: str) -> GpuSlot:
        """Return the GPU of the caller with this key. It changes only if its worker is lost."""
        slot = self._assigned.get(key)
        if slot is not None and slot.worker in self.connection.workers:
            return slot
        if slot is not None:
            self.connection.note(f"Lost the worker {slot.worker}; its problems go to another.")
        slots = self.connection.wait_for(
            lambda: [each for each in self._roles.gpu_slots() if each.kind == self.like.kind],
            f"worker with the same GPU ({self.like.device.name})",
        )
        with self._lock:
            self._assigned.pop(key, None)
            gpus = Counter(each.device.uuid for each in self._assigned.values())
            workers = Counter(each.worker for each in self._assigned.values())
            self._assigned[key] = min(slots, key=lambda s: (gpus[s.device.uuid], workers[s.worker]))
            return self._assigned[key]


class ClusterWorker:
    """A `Worker` on a cluster. One comparison is one task, so it never spans two GPUs."""

    def __init__(self, pool: GpuPool, cache: Cache) -> None:
        self.device = pool.like.device
        self._pool, self._cache = pool, cache
        self._key = uuid.uuid4().hex
        self._started = False
        self._delivered: dict[str, set[str]] = {}  # the names of binaries, by worker

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._run(remote.start, [])

    def trial(
        self,
        problem: Problem,
        kernel: Launchable,
        control: Control[Launchable] | None = None,
    ) -> Result:
        kernels = [kernel, control.kernel] if control else [kernel]
        return self._run(remote.trial, kernels, problem, kernel, control)

    def compare(self, problem: Problem, kernels: Sequence[Launchable]) -> Comparison:
        return self._run(remote.compare, kernels, problem, kernels)

    def _run(self, function: Callable[..., T], kernels: Sequence[Launchable], *rest: Any) -> T:
        """Run a task on our GPU, with those of the kernels' binaries that its worker lacks."""
        names = {name for artifact, _ in kernels for name in artifact.file_names}
        delivered: set[str] = set()

        def place() -> tuple[list[str], tuple[Any, ...]]:
            nonlocal delivered
            slot = self._pool.slot(self._key)
            delivered = self._delivered.setdefault(slot.worker, set())
            files = self._cache.read_files(names - delivered)
            return [slot.worker], (
                function,
                remote.GpuRequest(self._key, slot.device, files),
                *rest,
            )

        result: T = self._pool.connection.run_task(place, priority=TRIAL_PRIORITY)
        delivered |= names
        return result
