"""How far a run is. The search writes it; a display may read it from another thread."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tiletune.codegen.builder import BuildCounts
from tiletune.space.problem import Problem


@dataclass
class Progress:
    """Counts are of this run, and leave out what an earlier one finished.

    Attributes:
        note: Receives each sentence that the user should read.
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
        """An estimate, once there is a pace to go by. Builds and trials overlap."""
        builds = self.builds()
        if (builds.pending and not builds.built) or not (builds.built or self.trials_done):
            return None
        building = self.elapsed_s * builds.pending / max(1, builds.built)
        timing = (self.trials - self.trials_done) * self.trials_cost_s / max(1, self.trials_done)
        left = max(building, timing)
        return (
            left if self.deadline is None else min(left, max(0, self.deadline - time.monotonic()))
        )
