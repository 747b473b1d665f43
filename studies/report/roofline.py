"""The roofline chart: each winner's rate, under the most that the GPU allows."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes

from tiletune.space.problem import Problem
from tiletune.space.target import TARGETS
from tiletune.space.workload import traffic_bytes
from tiletune.studies.report.canvas import (
    INK,
    MUTED,
    Chart,
    chart,
    inline,
    label_logarithmic,
    linked_dots,
)
from tiletune.studies.report.formatting import figure, percent
from tiletune.studies.report.reading import Case
from tiletune.studies.report.series import Series

_TITLE = "Roofline"


@dataclass(frozen=True)
class Roof:
    """The limit for some types, which is known between two intensities."""

    peak_tflops: float
    bandwidth_tbs: float
    known: tuple[float, float] = (0, math.inf)

    @property
    def knee(self) -> float:
        return self.peak_tflops / self.bandwidth_tbs

    def tflops(self, flops_per_byte: float) -> float:
        return min(self.peak_tflops, self.bandwidth_tbs * flops_per_byte)


def intensity(problem: Problem) -> float:
    return problem.flops / traffic_bytes(problem)


def find_roof(limits_tflops: dict[Problem, float], device: str) -> Roof:
    """The roof over problems of one type, given the limit that the run recorded for each.

    A known GPU's rates are taken only if they give those limits. Otherwise the limits fix the roof
    from the first problem to the last, and beyond them on a side whose slope they show.
    """
    dtype = next(iter(limits_tflops)).dtype
    limits = [(intensity(problem), limit) for problem, limit in limits_tflops.items()]
    for gpu in (target.typical for target in TARGETS.values() if target.typical.name in device):
        peak = gpu.flops_per_clock(dtype) * gpu.sms * gpu.clock_mhz / 1e6
        roof = Roof(peak, gpu.bandwidth_gbs / 1e3)
        if all(math.isclose(roof.tflops(x), limit, rel_tol=0.01) for x, limit in limits):
            return roof
    peak, bandwidth = max(limit for _, limit in limits), max(limit / x for x, limit in limits)
    first, last, knee = min(limits)[0], max(limits)[0], peak / bandwidth
    known = (0 if knee > first * 1.01 else first, math.inf if knee < last / 1.01 else last)
    return Roof(peak, bandwidth, known)


def roofline_chart(series: Sequence[Series], device: str) -> Chart:
    """Each winner and baseline at its arithmetic intensity, under a roof for each type."""
    rates: dict[Case, float] = {}
    limits: dict[str, dict[Problem, float]] = defaultdict(dict)
    tips = {}
    for case in (case for each in series for case in each.cases):
        winner, problem = case.winner, case.problem
        if winner and winner.time_us and winner.roofline_share:
            rates[case] = problem.flops / winner.time_us / 1e6
            limits[problem.dtype][problem] = rates[case] / winner.roofline_share
            reached = f"{figure(rates[case])} TFLOP/s, {percent(winner.roofline_share)} of the roof"
            tips[f"#{case.anchor}"] = f"{case.label}\n{reached}"
    if not rates:
        return Chart(_TITLE, "No problem has a winner that was timed.")
    roofs: dict[Roof, list[str]] = defaultdict(list)
    for dtype, of_type in limits.items():
        roofs[find_roof(of_type, device)].append(dtype)

    with chart("FLOPs for each byte moved", "TFLOP/s") as axes:
        heights = list(rates.values())
        for each in series:
            if shown := [case for case in each.cases if case in rates]:
                points = {f"#{c.anchor}": (intensity(c.problem), rates[c]) for c in shown}
                linked_dots(axes, points, each.colour)
                xs = [intensity(case.problem) for case in shown if case.speedup]
                ys = [rates[case] / case.speedup for case in shown if case.speedup]
                axes.scatter(xs, ys, s=44, facecolor="none", edgecolor=each.colour, linewidth=0.8)
                heights += ys
        spread = [intensity(case.problem) for case in rates]
        spread += [roof.knee for roof in roofs if roof.known == (0, math.inf)]
        left, right = min(spread) / 2, max(spread) * 2.5
        for roof, dtypes in roofs.items():
            heights += _draw_roof(axes, roof, ", ".join(dtypes), left, right)
        axes.set(xscale="log", yscale="log", xlim=(left, right))
        axes.set_ylim(min(heights) / 1.3, max(heights) * (max(heights) / min(heights)) ** 0.1 * 1.2)
        label_logarithmic(axes.xaxis)
        label_logarithmic(axes.yaxis)
        drawn = inline(axes, "roofline", _TITLE, tips)
    caption = "Dots are winners and rings baselines, under the GPU's nominal limit."
    return Chart(_TITLE, caption, drawn)


def _draw_roof(axes: Axes, roof: Roof, label: str, left: float, right: float) -> list[float]:
    """Draw a roof between two intensities, and return the heights of its corners."""
    start, end = max(left, roof.known[0]), min(right, roof.known[1])
    xs = [start, min(max(roof.knee, start), end), end]
    ys = [roof.tflops(x) for x in xs]
    axes.plot(xs, ys, color=INK, linewidth=1.2, marker="_" if end < start * 1.05 else "", ms=18)
    if roof.known[1] == math.inf:
        label += f": {figure(roof.peak_tflops)}"
    else:
        label += " limit"
    axes.annotate(label, (end, ys[-1]), (-2, 4), textcoords="offset points", ha="right", c=MUTED)
    return ys
