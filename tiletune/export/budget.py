"""Chooses the few kernels that lose least over all problems, for `--max-kernels`."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from tiletune.errors import TiletuneError
from tiletune.export.estimates import Estimator
from tiletune.export.winners import Timing, Tuned
from tiletune.space.config import Config
from tiletune.space.problem import Problem

_UNSERVED = 1e9  # the loss of a problem that has no legal kernel
_LEAST_SHARE = 1e-9  # a problem of no weight still gets the best of the kernels that are kept
_MEASUREMENTS = (
    *("trial", "time_us", "time_low_us", "time_high_us", "tflops", "roofline_share", "error"),
    *("samples", "clock_mhz", "throttle"),
)


class _Option(NamedTuple):
    """A configuration for a problem. `source` is its kernel's timing, there or elsewhere."""

    slowdown: float
    config: Config
    source: Timing


def within_budget(tuned: Tuned, most: int) -> Tuned:
    """Return the run with at most `most` kernels. A row that was never timed is unmeasured.

    The loss is the mean of the logarithms of the slowdowns, by the problems' weights. Kernels are
    added greedily, and then exchanged for as long as that helps.
    """
    if not isinstance(most, int) or most < 1:
        raise TiletuneError(f"max_kernels is {most!r}; it must be a whole number, 1 or more")
    if len({winner.kernel for winner in tuned.winners}) <= most:
        return tuned.keeping(tuned.winners)
    options = list(_options(tuned))
    kernels = list(dict.fromkeys(kernel for each in options for kernel in each))
    losses = np.array(
        [
            [weight * math.log(each[k].slowdown) if k in each else _UNSERVED for k in kernels]
            for weight, each in zip(_shares(tuned.winners), options, strict=True)
        ]
    )

    def best_beside(kept: list[int]) -> tuple[float, int]:
        so_far = losses[:, kept].min(axis=1, initial=_UNSERVED, keepdims=True)
        totals = np.minimum(losses, so_far).sum(axis=0)
        return float(totals.min()), int(totals.argmin())

    kept: list[int] = []
    total = math.inf
    while len(kept) < most or total >= _UNSERVED:
        total, added = best_beside(kept)
        kept.append(added)
    if len(kept) > most:
        raise TiletuneError(
            f"--max-kernels is {most}, but the problems differ in kind, type or layout, and take "
            f"{len(kept)} kernels; give at least that"
        )
    before = math.inf
    while total < before - 1e-9:
        before = total
        for place in range(most):
            total, kept[place] = best_beside(kept[:place] + kept[place + 1 :])
    chosen = (kernels[kept[place]] for place in losses[:, kept].argmin(axis=1))
    return tuned.keeping(
        _in_place_of(winner, each[kernel])
        for winner, each, kernel in zip(tuned.winners, options, chosen, strict=True)
    )


def describe_loss(chosen: Collection[Timing]) -> str:
    mean = sum(w * math.log(t.slowdown) for w, t in zip(_shares(chosen), chosen, strict=True))
    worst = max(chosen, key=lambda timing: timing.slowdown)
    loss = f"The loss is {math.expm1(mean):.1%} on average, by the problems' weights"
    if worst.slowdown > 1:
        loss += f", and {worst.slowdown - 1:.1%} at most ({worst.problem})"
    if untimed := sum(not timing.row["measured"] for timing in chosen):
        return f"{loss}. For {untimed} of {len(chosen)} problems it is an estimate, not a timing."
    return f"{loss}."


def _shares(timings: Collection[Timing]) -> list[float]:
    total = sum(timing.problem.weight for timing in timings)
    return [
        max(t.problem.weight / total, _LEAST_SHARE) if total else 1 / len(timings) for t in timings
    ]


def _options(tuned: Tuned) -> Iterator[dict[str, _Option]]:
    """Yield each winner's options: the kernels timed on its problem, and other legal winners."""
    estimator, winners = Estimator(tuned), {winner.kernel: winner for winner in tuned.winners}
    timed: dict[Problem, dict[str, _Option]] = defaultdict(dict)
    for timing in tuned.timings:
        if timing.kernel not in tuned.failed or timing in tuned.winners:
            timed[timing.problem][timing.kernel] = _Option(timing.slowdown, timing.config, timing)
    for winner in tuned.winners:
        options, alike = timed[winner.problem], tuned.alike(winner)
        others = [alike[name] for name in winners if name in alike and name not in options]
        own, *estimates = estimator.estimates(
            [alike.get(winner.kernel, [winner]), *others], winner.problem
        )
        for cost, _, config in estimates:
            name = config.kernel_name
            options[name] = _Option(max(1, cost / own.cost), config, winners[name])
        yield options


def _in_place_of(winner: Timing, option: _Option) -> Timing:
    """Return the row of a winner's substitute, which loses to the baseline if the winner did."""
    slowdown, config, source = option
    if source is winner:
        return winner
    row = {**source.row, **dict.fromkeys(("baseline_us", "baseline_error", "speedup"))}
    row |= {key: winner.row[key] for key in ("baseline", "baseline_faster")}
    if source.problem != winner.problem:
        row |= dict.fromkeys(_MEASUREMENTS) | winner.problem.to_row() | config.values("launch")
        row |= {"config": config.key, "measured": False}
    return Timing(winner.problem, config, row, slowdown)
