"""The chart of speed-up over m."""

from collections.abc import Sequence

from matplotlib import ticker

from tiletune.studies.report.canvas import (
    MUTED,
    RED,
    Chart,
    chart,
    inline,
    label_logarithmic,
    linked_dots,
)
from tiletune.studies.report.formatting import counted, ratio
from tiletune.studies.report.series import Series

_TITLE = "Speed-up over m"


def speedup_chart(series: Sequence[Series]) -> Chart:
    """A line for each series, through the speed-ups of its problems."""
    cases = [case for each in series for case in each.cases]
    speedups = {case: case.speedup for case in cases if case.speedup}
    if not speedups:
        return Chart(_TITLE, "No problem has a baseline to compare with.")
    with chart("m", "baseline's time over the winner's") as axes:
        for each in series:
            if shown := [case for case in each.cases if case in speedups]:
                points = {f"#{case.anchor}": (case.problem.m, speedups[case]) for case in shown}
                axes.plot(*zip(*points.values(), strict=True), color=each.colour, linewidth=1.4)
                linked_dots(axes, points, each.colour)
        ms = [case.problem.m for case in speedups]
        low, high = min(0.95, *speedups.values()) / 1.05, max(1.05, *speedups.values()) * 1.05
        axes.set(xscale="log", yscale="log", xlim=(min(ms) / 1.5, max(ms) * 1.5), ylim=(low, high))
        axes.axhspan(low, 1, color=RED, alpha=0.05, linewidth=0)
        axes.axhline(1, color=MUTED, linewidth=1, linestyle="--")
        label_logarithmic(axes.xaxis, base=2)
        if min(ms) == max(ms):
            axes.set_xticks(ms[:1])
        label_logarithmic(axes.yaxis)
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}\N{MULTIPLICATION SIGN}"))
        tips = {f"#{case.anchor}": f"{case.label}\n{ratio(s)}" for case, s in speedups.items()}
        drawn = inline(axes, "speedup", _TITLE, tips)
    caption = "Above the dashed line, the winner beats the baseline."
    if missing := len(cases) - len(speedups):
        caption += f" Left out: {counted(missing, 'problem')} with no baseline."
    return Chart(_TITLE, caption, drawn)
