"""Timing a few more kernels, for the values of m between the tuned ones.

The best tile is often one that just divides m, and a run at 128 and 1,024 rows tries none that
suits 600. Only a family whose kernels build in a moment has so many tiles, or can afford this.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiletune.errors import TiletuneError
from tiletune.export.estimates import Estimator
from tiletune.export.routes import bucket_ends, resized
from tiletune.export.winners import Timing, Tuned
from tiletune.formats.run_folder import JOURNAL_FILE
from tiletune.runner.backends import live_evaluators
from tiletune.runner.evaluator import Evaluator
from tiletune.runner.machine import find_machine
from tiletune.runner.result import Standing
from tiletune.space.config import Config
from tiletune.space.enumeration import Space, enumerate_space
from tiletune.space.families import find_family
from tiletune.space.problem import Problem
from tiletune.space.ranking import predict, rank
from tiletune.space.target import Hardware
from tiletune.studies.storage.backend import HEADER
from tiletune.studies.storage.journal import Journal
from tiletune.studies.storage.resume import describe_spaces

GAP = 1.04  # by the cost model, the best kernel at hand over the best of the space
NEW_KERNELS = 2  # for one gap

_SLOWDOWN = attrgetter("slowdown")


class Gap(NamedTuple):
    """A size, with the kernel that would serve it so far, then its rivals, then other launches."""

    problem: Problem
    configs: list[Config]


def fill_gaps(tuned: Tuned, note: Callable[[str], None]) -> Tuned:
    """With further timings, if a GPU like the run's is here."""
    spans = [
        winners
        for winners in tuned.by_product
        if winners[0].problem.m < winners[-1].problem.m
        and find_family(winners[-1].config.family).builds_quickly
    ]
    if not spans or tuned.folder is None:
        return tuned
    device = tuned.winners[0].row["device"]
    try:
        machine = find_machine(tuned.target.arch, model=device)
    except TiletuneError:
        machine = None
    if machine is None or machine.device is None or machine.device.name != device:
        note(f"There is no {device} here, so sizes between the tuned ones get the run's kernels.")
        return tuned
    note("Trying further kernels for the sizes between the tuned ones.")
    with live_evaluators(machine, note) as evaluators:
        gaps = find_gaps(tuned, spans, _searched_spaces(tuned.folder))
        return time_gaps(tuned, gaps, evaluators[0])


def find_gaps(
    tuned: Tuned, spans: Sequence[Sequence[Timing]], searched: Mapping[Problem, Mapping[str, str]]
) -> Iterator[Gap]:
    """A product that was tuned in a narrowed space has none, since its kernels must stay in it."""
    estimator = Estimator(tuned)
    for winners in spans:
        like, alike = winners[-1].problem, tuned.alike(winners[-1])
        space = enumerate_space(find_family(winners[-1].config.family), like, tuned.target)
        if searched.get(like) != describe_spaces([space]):
            continue
        at_hand = set(alike)
        for problem, there in _contenders(space, winners, tuned.hardware):
            times_us = predict(space.family, there.kernels, there.problem, tuned.hardware)
            limit_us, timed = GAP * min(times_us), zip(there.kernels, times_us, strict=True)
            if any(us < limit_us and kernel.kernel_name in at_hand for kernel, us in timed):
                continue
            ranked = (each.config for each in rank([there], tuned.hardware, 4 * NEW_KERNELS))
            known = alike.keys() | tuned.failed
            new = [c for c in ranked if c.kernel_name not in known and there.allows(c)][
                :NEW_KERNELS
            ]
            at_hand |= {config.kernel_name for config in new}
            if new and (estimates := estimator.estimates(alike.values(), problem)):
                configs = [min(estimates, key=lambda e: e.cost).config, *new]
                # Where the family's guess at a launch changes is itself a guess, so try both.
                below = next(w.problem for w in reversed(winners) if w.problem.m < problem.m)
                lower = replace(space, problem=below.row_major)
                others = (lower.promising_launch(config, tuned.hardware) for config in configs)
                yield Gap(problem, list(dict.fromkeys([*configs, *filter(there.allows, others)])))


def _contenders(
    space: Space, winners: Sequence[Timing], hardware: Hardware
) -> Iterator[tuple[Problem, Space]]:
    """Each size between the tuned ones, from the largest, and the kernels that may be best there.

    Time grows with m. So a kernel is out for a whole stretch of sizes if it is slower at the
    stretch's start than the best one is at its end.
    """
    like, tuned_sizes = winners[-1].problem, {winner.problem.m for winner in winners}

    @cache
    def times_us(m: int) -> NDArray[np.float64]:
        return np.array(predict(space.family, space.kernels, resized(like, m).row_major, hardware))

    sizes = [m for m in reversed(bucket_ends(winners, 16)) if m not in tuned_sizes]
    stretches = [m for m in bucket_ends(winners, 2) if min(tuned_sizes) <= m <= like.m]
    for end, start in pairwise(reversed(stretches)):
        for m in (m for m in sizes if start < m <= end):
            places = np.flatnonzero(times_us(start) <= GAP * times_us(end).min())
            kernels = tuple(space.kernels[place] for place in places.tolist())
            problem = resized(like, m)
            yield (
                problem,
                replace(space, problem=problem.row_major, kernels=kernels or space.kernels),
            )


def time_gaps(tuned: Tuned, gaps: Iterable[Gap], evaluator: Evaluator) -> Tuned:
    """Each kernel is verified and screened just as a trial is."""
    prepared = []
    for gap in gaps:  # its kernels are built while the next gap is sought
        evaluator.prepare(gap.configs)
        prepared.append(gap)
    timings, failed = list(tuned.timings), set(tuned.failed)
    for problem, configs in prepared:
        standing = None
        fastest: dict[str, Timing] = {}  # with their scores for slowdowns, at first
        for config in configs:
            built, result = evaluator.evaluate(problem, config, standing)
            if not result.ok:
                failed.add(config.kernel_name)
                continue
            standing = standing or Standing(config, result.score_us, result.score_us)
            timing = Timing(problem, config, {"kernel_hash": built.hash}, result.score_us)
            fastest[timing.kernel] = min(timing, fastest.get(timing.kernel, timing), key=_SLOWDOWN)
        least = min(map(_SLOWDOWN, fastest.values()), default=0.0)
        timings += [replace(each, slowdown=each.slowdown / least) for each in fastest.values()]
    return replace(tuned, timings=tuple(timings), failed=frozenset(failed))


def _searched_spaces(folder: Path) -> dict[Problem, Mapping[str, str]]:
    journal = folder / JOURNAL_FILE
    studies = Journal(journal).read().values() if journal.is_file() else ()
    headers = (study.attributes.get(HEADER) for study in studies)
    return {Problem.from_row(h["problem"]): h.get("space") for h in headers if h}
