"""`--max-kernels`: the few kernels that lose least over all problems."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tiletune.errors import TiletuneError
from tiletune.studies.shipping.estimates import Estimator
from tiletune.studies.shipping.tuned import Timing, Tuned

_UNSERVED = 1e9  # the loss of a problem that has no legal kernel
_MEASUREMENTS = (
    *("trial", "time_us", "time_low_us", "time_high_us", "tflops", "roofline_share", "error"),
    *("samples", "clock_mhz", "throttle"),
)


def within_budget(tuned: Tuned, most: int) -> Tuned:
    """The run with so many kernels at most. A stand-in's row is unmeasured if it was not timed.

    The loss is the mean of the logarithms of the slowdowns, by the problems' weights. Kernels are
    added greedily, and then exchanged for as long as that helps.
    """
    if not isinstance(most, int) or most < 1:
        raise TiletuneError(f"max_kernels is {most!r}; it must be a whole number, 1 or more")
    if len({winner.kernel for winner in tuned.winners}) <= most:
        return tuned.keeping(tuned.winners)
    estimator = Estimator(tuned)
    options = [_options(tuned, estimator, winner) for winner in tuned.winners]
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
    return tuned.keeping(
        min((each[kernels[i]] for i in kept if kernels[i] in each), key=lambda t: t.slowdown)
        for each in options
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
    return [t.problem.weight / total if total else 1 / len(timings) for t in timings]


def _options(tuned: Tuned, estimator: Estimator, winner: Timing) -> dict[str, Timing]:
    """Every kernel that was timed on the winner's problem, and the other winners that are legal."""
    problem, alike = winner.problem, tuned.alike(winner)
    options = {t.kernel: t for each in alike.values() for t in each if t.problem == problem}
    options[winner.kernel] = winner
    others = {w.kernel: w for w in tuned.winners if w.kernel in alike and w.kernel not in options}
    kernels = [alike.get(winner.kernel, [winner]), *(alike[kernel] for kernel in others)]
    reference, *estimates = estimator.estimates(kernels, problem)
    for cost, _, config in estimates:
        row = {**others[config.kernel_name].row, **dict.fromkeys(_MEASUREMENTS), **problem.to_row()}
        row |= config.values("launch") | {"config": config.key, "measured": False}
        options[config.kernel_name] = Timing(problem, config, row, max(1, cost / reference.cost))
    for kernel, option in options.items():
        if option is not winner:  # it was never timed beside the baseline, which the winner was
            compared = {key: winner.row[key] for key in ("baseline", "baseline_faster")}
            blank = dict.fromkeys(("baseline_us", "baseline_error", "speedup"))
            options[kernel] = replace(option, row={**option.row, **blank, **compared})
    return options
