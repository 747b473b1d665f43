"""Counts a run's progress. The search writes it, and a display reads it from another thread."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tiletune.codegen.builder import BuildCounts
from tiletune.space.problem import Problem


@dataclass
class Progress:
    """What this run has done so far, without what an earlier one finished.

    Attributes:
        note: Receives each sentence that the user should read.
        trials: The most that there will be. It falls whenever a search stops early.
        trials_cost_s: What the trials took, apart from waiting for builds.
        sampler_s: What choosing them took.
    """

    note: Callable[[str], None] = lambda text: None
    builds: Callable[[], BuildCounts] = BuildCounts
    started: float = field(default_factory=time.monotonic)
    deadline: float | None = None
    problem: Problem | None = None
    best_us: float | None = None
    trials_done: int = 0
    trials: int = 0
    trials_cost_s: float = 0.0
    sampler_s: float = 0.0

    @contextmanager
    def sampling(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.sampler_s += time.monotonic() - started

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started

    @property
    def left_s(self) -> float | None:
        """An estimate of the seconds left, once something has finished. Builds overlap trials."""
        builds = self.builds()
        if (builds.pending and not builds.built) or not (builds.built or self.trials_done):
            return None
        building = self.elapsed_s * builds.pending / max(1, builds.built)
        timing = (self.trials - self.trials_done) * self.trials_cost_s / max(1, self.trials_done)
        left = max(building, timing)
        return (
            left if self.deadline is None else min(left, max(0, self.deadline - time.monotonic()))
        )
