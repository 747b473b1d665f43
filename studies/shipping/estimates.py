"""How a timed kernel would do on a problem that it was not timed on."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tiletune.space.config import Config, Value
from tiletune.space.families import find_family
from tiletune.space.problem import Problem
from tiletune.studies.shipping.tuned import Timing, Tuned

OTHER_PRODUCT = 0.3  # what a timing at another n or k counts for
PRIOR = 0.3  # what the cost model alone counts for, beside a timing at the same m
DOUBT = 0.05  # how much slower than the model says a kernel is taken to be, until it is timed


class Estimate(NamedTuple):
    """`cost` compares kernels on one problem, and is no time."""

    cost: float
    config: Config


class Estimator:
    """The family's cost model, corrected by how far off it was for the same kernel nearby."""

    def __init__(self, tuned: Tuned) -> None:
        self._tuned = tuned
        errors: dict[Problem, dict[Timing, float]] = defaultdict(dict)
        self._launched: dict[Hashable, set[tuple[str, Value]]] = defaultdict(set)
        for timing in tuned.timings:
            self._launched[timing.purpose] |= timing.config.values("launch").items()
            predicted_us = self.predict_us(timing.config, timing.problem)
            errors[timing.problem][timing] = math.log(timing.slowdown / predicted_us)
        self._errors: dict[Timing, float] = {}
        for of_problem in errors.values():
            usual = statistics.median(of_problem.values())
            self._errors |= {timing: error - usual for timing, error in of_problem.items()}

    def estimate(self, timings: Sequence[Timing], problem: Problem) -> Estimate | None:
        """From one kernel's timings. None if it has no legal launch for the problem."""
        weights = [_likeness(timing.problem, problem) for timing in timings]
        nearest = timings[weights.index(max(weights))]
        config = next(
            (c for c in self._launches(nearest, problem) if self._tuned.allows(c, problem)), None
        )
        if config is None:
            return None
        seen = sum(w * self._errors[timing] for w, timing in zip(weights, timings, strict=True))
        error = (seen + PRIOR * DOUBT) / (sum(weights) + PRIOR)
        return Estimate(self.predict_us(config, problem) * math.exp(error), config)

    def _launches(self, timing: Timing, problem: Problem) -> tuple[Config, Config]:
        """The timed launch, changed where the family's guess changes with the problem; or as is.

        A guess counts only if the run has verified that value, since the space may exclude it.
        """
        family, config = find_family(timing.config.family), timing.config
        there, here = (
            family.guess_launch(config, each.row_major, self._tuned.hardware)
            for each in (timing.problem, problem)
        )
        changes = (here.items() - there.items()) & self._launched[timing.purpose]
        return config.changed(dict(changes)), config

    def predict_us(self, config: Config, problem: Problem) -> float:
        family = find_family(config.family)
        return family.predict_us(config, problem.row_major, self._tuned.hardware)


def _likeness(timed: Problem, asked: Problem) -> float:
    same = (timed.n, timed.k, timed.groups) == (asked.n, asked.k, asked.groups)
    return min(timed.m, asked.m) / max(timed.m, asked.m) * (1 if same else OTHER_PRODUCT)
