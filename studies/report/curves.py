"""Best-so-far curves. Their times are from screening, so no baseline is drawn among them."""

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker

from tiletune.studies.report import canvas
from tiletune.studies.report.canvas import BLUE, INK, PALETTE, RED, Chart
from tiletune.studies.report.reading import Case
from tiletune.studies.report.series import Series, series_legend

NEAR_BEST = 0.98
_TITLE = "Best so far"


def progress(case: Case) -> list[float]:
    """After each trial, the best speed so far as a share of the best in the end; at first 0."""
    fastest_us = case.fastest_us or 0
    shares = (fastest_us / trial.time_us if trial.time_us else 0 for trial in case.trials)
    return list(itertools.accumulate(shares, max))


def trials_to_near_best(case: Case) -> int | None:
    """How many trials it took to come within `NEAR_BEST` of the best speed."""
    return next((n for n, share in enumerate(progress(case), 1) if share >= NEAR_BEST), None)


def all_curves_chart(series: Sequence[Series]) -> Chart | None:
    """Every problem on one chart, if there are several."""
    curves = [(each, progress(case)) for each in series for case in each.cases if case.fastest_us]
    if len(curves) < 2:
        return None
    longest = max(len(curve) for _, curve in curves)
    with canvas.chart("trials", "share of the best speed found") as axes:
        for each, curve in curves:
            shares = [share or np.nan for share in curve]
            alpha = max(0.25, min(0.9, 8 / len(curves)))
            trials = range(1, len(curve) + 1)
            axes.step(trials, shares, where="post", color=each.colour, linewidth=1.1, alpha=alpha)
        median = np.median([curve + [1] * (longest - len(curve)) for _, curve in curves], axis=0)
        median[median == 0] = np.nan
        axes.step(range(1, longest + 1), median, where="post", color=INK, linewidth=2.2)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.set_ylim(min(0.94, axes.get_ylim()[0]), max(1.003, min(1.03, axes.get_ylim()[1])))
        drawn = canvas.inline(axes, "curves", "The best so far, for every problem")
    reached = int(np.argmax(median >= NEAR_BEST)) + 1
    caption = (
        f"A line a problem. Their median, in black, reaches {NEAR_BEST:.0%} at trial {reached}."
    )
    return Chart(_TITLE, caption, drawn, series_legend([each for each, _ in curves]))


def curve_chart(case: Case) -> Chart:
    """One problem's trials, in the order in which they were tried."""
    if (fastest_us := case.fastest_us) is None:
        return Chart(_TITLE, "No trial was timed.")
    numbered = list(enumerate(case.trials, start=1))
    keys = [("line", INK, "best so far")]
    with canvas.chart("trials", "\N{MICRO SIGN}s", height=2.5) as axes:
        for family, colour in zip(case.families, itertools.cycle(PALETTE)):
            if timed := {n: t.time_us for n, t in numbered if t.time_us and t.family == family}:
                axes.plot(
                    list(timed), list(timed.values()), "o", c=colour, ms=3.5, mew=0, alpha=0.6
                )
                keys.append(("dot", colour, family))
        best = [fastest_us / share if share else np.nan for share in progress(case)]
        axes.step(range(1, len(best) + 1), best, where="post", color=INK, linewidth=1.4)
        for number, trial in numbered:
            if case.winner and trial.time_us and trial.trial == case.winner.trial:
                axes.plot(number, trial.time_us, "o", ms=9, mfc="none", mec=BLUE, mew=1.4)
                keys.append(("ring", BLUE, "winner"))
        axes.set_yscale("log")
        slowest_us = max(trial.time_us or 0 for trial in case.trials)
        margin = max(1.01, (slowest_us / fastest_us) ** 0.1)
        axes.set(ylim=(fastest_us / margin, slowest_us * margin), xlim=(0, len(best) * 1.02 + 1))
        if failed := [number for number, trial in numbered if trial.failed]:
            top = axes.get_xaxis_transform()
            axes.plot(failed, [0.98] * len(failed), "x", color=RED, ms=4, transform=top)
            keys.append(("cross", RED, "failed"))
        canvas.label_logarithmic(axes.yaxis)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
        drawn = canvas.inline(axes, case.anchor, "The time of each trial")
    caption = f"Screening times. Within {1 - NEAR_BEST:.0%} of the best at trial "
    return Chart(_TITLE, f"{caption}{trials_to_near_best(case)}.", drawn, keys)
