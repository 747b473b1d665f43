"""Estimates how a timed kernel would do on a problem that it was not timed on."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tiletune.export.winners import Timing, Tuned
from tiletune.space.config import Config, Value
from tiletune.space.families import find_family
from tiletune.space.problem import Problem
from tiletune.space.ranking import predict

OTHER_PRODUCT = 0.3  # what a timing at another n or k counts for
NEARLY_THE_SAME = 5  # and one within 15% of the same m
PRIOR = 1  # and the cost model alone


class Estimate(NamedTuple):
    """`cost` compares kernels on one problem; `model_us` is the cost model's own figure."""

    cost: float
    model_us: float
    config: Config


class Estimator:
    """The family's cost model, corrected by how far off it was for the same kernel nearby."""

    def __init__(self, tuned: Tuned) -> None:
        self._tuned = tuned
        self._launched: dict[Hashable, set[tuple[str, Value]]] = defaultdict(set)
        by_problem: dict[Problem, list[Timing]] = defaultdict(list)
        for timing in (*tuned.timings, *tuned.other_launches):
            self._launched[timing.signature] |= timing.config.values("launch").items()
        for timing in tuned.timings:
            by_problem[timing.problem].append(timing)
        self._errors: dict[Timing, float] = {}
        for problem, timings in by_problem.items():
            model_us = self._model_us([timing.config for timing in timings], problem)
            errors = {t: math.log(t.slowdown / model_us[t.kernel]) for t in timings}
            usual = statistics.median(errors.values())
            self._errors |= {timing: error - usual for timing, error in errors.items()}

    def estimates(self, kernels: Iterable[Sequence[Timing]], problem: Problem) -> list[Estimate]:
        """Estimate each kernel, given by its timings, that has a legal launch for the problem."""
        configs, errors = [], []
        for timings in kernels:
            weights = [_likeness(timing.problem, problem) for timing in timings]
            if config := self._launch(timings[weights.index(max(weights))], problem):
                seen = sum(w * self._errors[t] for w, t in zip(weights, timings, strict=True))
                configs.append(config)
                errors.append(seen / (sum(weights) + PRIOR))
        model_us = self._model_us(configs, problem)
        return [
            Estimate(model_us[c.kernel_name] * math.exp(error), model_us[c.kernel_name], c)
            for c, error in zip(configs, errors, strict=True)
        ]

    def _launch(self, timing: Timing, problem: Problem) -> Config | None:
        """Return the timed launch, changed where the family's guess changes with the problem.

        A guess counts only if the run has verified that value, since the space may exclude it.
        If the timed launch is illegal for the problem, the whole guess is tried.
        """
        family, config = find_family(timing.config.family), timing.config
        there, here = (
            family.guess_launch(config, each.row_major, self._tuned.hardware)
            for each in (timing.problem, problem)
        )
        verified = here.items() & self._launched[timing.signature]
        changes = (verified - there.items(), None, verified)
        launches = (config.changed(dict(each)) if each else config for each in changes)
        return next((each for each in launches if self._tuned.allows(each, problem)), None)

    def _model_us(self, configs: Sequence[Config], problem: Problem) -> dict[str, float]:
        """Return the cost model's time for each kernel, by name."""
        times_us: dict[str, float] = {}
        for family in {config.family for config in configs}:
            own = [config for config in configs if config.family == family]
            predicted = predict(find_family(family), own, problem.row_major, self._tuned.hardware)
            times_us |= zip((config.kernel_name for config in own), predicted, strict=True)
        return times_us


def _likeness(timed: Problem, asked: Problem) -> float:
    same = (timed.n, timed.k, timed.groups) == (asked.n, asked.k, asked.groups)
    ratio = min(timed.m, asked.m) / max(timed.m, asked.m)
    return ratio * (OTHER_PRODUCT if not same else NEARLY_THE_SAME if ratio > 0.85 else 1)
