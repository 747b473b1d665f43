"""Chooses a few more kernels to time, for the values of m between the tuned ones.

The best tile is often one that just divides m, and a run at 128 and 1,024 rows tries none that
suits 600. Only a family whose kernels build quickly has so many tiles, or can afford this.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from optuna.distributions import BaseDistribution

from tiletune.runner.result import Result
from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.problem import Problem
from tiletune.space.ranking import predict, rank
from tiletune.space.target import Hardware
from tiletune.studies.records import Final, GapTrial, History, KernelRecord, TrialRecord
from tiletune.studies.samplers.plain import ListSampler
from tiletune.studies.search.plan import Search
from tiletune.studies.search.sizes import bucket_ends, kernel_signature, resized
from tiletune.studies.storage.study import Study

GAP = 1.04  # by the cost model, the best kernel that was timed over the best of the space
NEW_KERNELS = 2  # for one gap
MOST_GAPS = 12  # of one product; each takes about a tenth of a second
BUCKETS_PER_OCTAVE = 16

Floats = NDArray[np.float64]


class Gap(NamedTuple):
    """A size that the timed kernels serve badly, and new kernels that may serve it well."""

    problem: Problem
    new: list[Config]


def gap_searches(
    products: Iterable[tuple[Sequence[Study], Space]],
    histories: Iterable[History],
    hardware: Hardware,
) -> Iterator[tuple[Search, list[Config]]]:
    """Yield a search for each gap, with the configurations that it has yet to time.

    The gaps follow from the ordinary trials alone, so a resumed run finds the same ones.

    Args:
        products: Studies whose problems differ only in m, sorted by it, each list with the space
            that its last one searched.
        histories: All that may lend these a kernel.
    """
    timed: dict[str, set[str]] = defaultdict(set)
    failed: set[str] = set()
    for history in histories:
        trials = history.trials
        timed[kernel_signature(history.problem)] |= {t.kernel.kernel for t in trials if t.result.ok}
        failed |= {t.kernel.kernel for t in trials if not t.result.ok}

    for studies, space in products:
        tuned = [study.history.problem for study in studies]
        at_hand = timed[kernel_signature(tuned[-1])]
        usable = tuple(kernel for kernel in space.kernels if kernel.kernel_name not in failed)
        for problem, configs in _choose_trials(
            replace(space, kernels=usable), tuned, at_hand, hardware
        ):
            at_hand |= {config.kernel_name for config in configs}
            above = next(study for study in studies if study.history.problem.m > problem.m)
            yield _search(_GapLog(above, problem), _at(space, problem), configs)


def _choose_trials(
    space: Space, tuned: Sequence[Problem], timed: set[str], hardware: Hardware
) -> Iterator[tuple[Problem, list[Config]]]:
    """Yield the sizes at which new kernels promise most, each with the configurations to time.

    The first is the kernel that would serve the size so far, against which the others are held.

    Args:
        tuned: Problems that differ only in m, sorted by it.
        timed: The names of the kernels that the run has verified.
    """
    kernels = [kernel for kernel in space.kernels if kernel.kernel_name in timed]
    if not kernels or not (gaps := list(_find_gaps(space, tuned, timed, hardware))):
        return
    at_hand = np.arange(len(kernels))
    kernels += {config.kernel_name: config for gap in gaps for config in gap.new}.values()
    columns = {kernel.kernel_name: column for column, kernel in enumerate(kernels)}
    brings = [[columns[config.kernel_name] for config in gap.new] for gap in gaps]
    log_us = np.log([predict(space.family, kernels, g.problem.row_major, hardware) for g in gaps])
    with_new = np.array([log_us[:, new].min(axis=1) for new in brings])  # a gap's, at every gap

    for _ in range(MOST_GAPS):
        gains = np.maximum(0, log_us[:, at_hand].min(axis=1) - with_new)
        totals = np.where(gains.diagonal() >= np.log(GAP), gains.sum(axis=1), 0)
        if not totals.any():
            return
        index = int(totals.argmax())
        gap, there = gaps[index], _at(space, gaps[index].problem)
        fastest_first = (kernels[i] for i in at_hand[np.argsort(log_us[index, at_hand])])
        at_hand = np.union1d(at_hand, brings[index])
        if (rival := next(filter(there.allows, fastest_first), None)) is None:
            continue
        # The m at which the family's guess at a launch changes is itself a guess, so try both.
        below = _at(space, next(each for each in reversed(tuned) if each.m < gap.problem.m))
        launches = (
            each.promising_launch(kernel, hardware)
            for each in (there, below)
            for kernel in (rival, *gap.new)
        )
        yield gap.problem, list(dict.fromkeys(filter(there.allows, launches)))


def _find_gaps(
    space: Space, tuned: Sequence[Problem], timed: set[str], hardware: Hardware
) -> Iterator[Gap]:
    """Yield each size between the tuned ones at which no timed kernel is near the best.

    Estimating the whole space at every size would take seconds. But time grows with m, so a kernel
    is out for a whole interval if it is slower at its start than the best one is at its end.
    """
    like, tuned_sizes = tuned[-1], {problem.m for problem in tuned}
    is_timed = np.array([kernel.kernel_name in timed for kernel in space.kernels])

    @cache
    def times_us(m: int) -> Floats:
        return np.array(predict(space.family, space.kernels, resized(like, m).row_major, hardware))

    sizes = [m for m in bucket_ends(tuned, BUCKETS_PER_OCTAVE) if m not in tuned_sizes]
    for start, end in pairwise(m for m in bucket_ends(tuned, 2) if tuned[0].m <= m <= like.m):
        inside = [m for m in sizes if start < m <= end]
        if not inside or times_us(end)[is_timed].min() < GAP * times_us(start).min():
            continue
        places = np.flatnonzero(times_us(start) <= GAP * times_us(end).min())
        contenders = [space.kernels[place] for place in places.tolist()]
        for m in inside if contenders else ():
            problem = resized(like, m)
            estimates = np.array(predict(space.family, contenders, problem.row_major, hardware))
            near = np.flatnonzero(estimates < GAP * estimates.min())
            if is_timed[places[near]].any():
                continue
            there = replace(_at(space, problem), kernels=tuple(contenders[i] for i in near))
            ranked = (each.config for each in rank([there], hardware, 4 * NEW_KERNELS))
            if new := list(filter(there.allows, ranked))[:NEW_KERNELS]:
                yield Gap(problem, new)


def _at(space: Space, problem: Problem) -> Space:
    """Return the space for another m. `allows` then tells which of its kernels are legal there."""
    return replace(space, problem=problem.row_major)


class _GapLog:
    """Shows the scheduler a gap as a study of its own, and stores its trials in a tuned one's."""

    def __init__(self, study: Study, problem: Problem) -> None:
        self._study = study
        stored = (trial for trial in study.history.gap_trials if trial.m == problem.m)
        trials = [TrialRecord(i, trial.kernel, trial.result) for i, trial in enumerate(stored)]
        self.history = History(problem, study.history.environment, 0.0, trials)

    @property
    def trial_count(self) -> int:
        return len(self.history.screened)

    def add_trial(
        self,
        params: dict[str, Any],
        distributions: dict[str, BaseDistribution],
        kernel: KernelRecord,
        result: Result,
    ) -> None:
        self._study.add_gap_trial(GapTrial(self.history.problem.m, kernel, result))
        self.history.screened.append(TrialRecord(self.trial_count, kernel, result))

    def add_final(self, final: Final) -> None:
        raise TypeError("a gap has no winner")


def _search(log: _GapLog, space: Space, configs: Sequence[Config]) -> tuple[Search, list[Config]]:
    done = {trial.kernel.config for trial in log.history.screened}
    left = [config for config in configs if config.key not in done]
    sampler = partial(ListSampler, [space], left)
    trials = log.trial_count + len(left)
    return Search(log, (space.family.name,), sampler, trials, has_final=False), left
