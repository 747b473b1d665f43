"""The table of winners."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from tiletune.studies.report.markup import Child, figure, percent, ratio, table, tag
from tiletune.studies.report.reading import Case, Entry, Run

_US = "\N{MICRO SIGN}s"


def winners_table(run: Run) -> Element:
    if run.predicted:
        headings = ("Problem", "Kernel (predicted, never run)", ">Registers", ">Spilled bytes")
        return table(headings, (_predicted(case, case.winner) for case in run.cases if case.winner))
    widest = max([math.log(1.25), *(abs(math.log(c.speedup)) for c in run.cases if c.speedup)])
    return table(
        ("Problem", "Kernel", f">{_US}", ">TFLOP/s", ">Of roof", f">Baseline {_US}", "Speed-up"),
        (_measured(case, widest) for case in run.cases),
    )


def verdict(case: Case) -> Element:
    """The speed-up, or why there is none."""
    if case.winner is None:
        return tag("span.slower", "no working kernel")
    if case.winner.time_us is None:
        return tag("span.muted", "predicted, never run")
    if case.speedup is None:
        return tag("span.muted", "no baseline")
    return tag("b.slower" if case.speedup < 1 else "b.faster", ratio(case.speedup))


def _problem(case: Case) -> Element:
    name, shape = case.problem.name, str(case.problem)
    link = tag("a", name or shape, href=f"#{case.anchor}", title=case.label)
    return tag("div.problem", link, tag("small", shape) if name else None)


def _kernel(case: Case, winner: Entry) -> Element:
    label = winner.kernel.removeprefix(f"{winner.family}_{case.problem.kind}_")
    words = [winner.family, *(label.rpartition("_")[0] or label).split("_")]  # without the hash
    return tag("div", " ".join(words[:3]), tag("small", " ".join(words[3:])), title=winner.kernel)


def _predicted(case: Case, winner: Entry) -> Sequence[Child]:
    counts = ("" if n is None else f"{n:,}" for n in (winner.registers, winner.spill_bytes))
    return _problem(case), _kernel(case, winner), *counts


def _measured(case: Case, widest: float) -> Sequence[Child]:
    winner = case.winner
    if winner is None or winner.time_us is None:
        kernel = _kernel(case, winner) if winner else figure(None)
        return _problem(case), kernel, *[figure(None)] * 4, verdict(case)
    margin = None
    if winner.time_low_us and winner.time_high_us:
        margin_us = max(winner.time_us - winner.time_low_us, winner.time_high_us - winner.time_us)
        margin = f"\N{PLUS-MINUS SIGN}{margin_us / winner.time_us:.1%}"
    return (
        _problem(case),
        _kernel(case, winner),
        tag("div", figure(winner.time_us), tag("small", margin)),
        figure(case.problem.flops / winner.time_us / 1e6),
        percent(winner.roofline_share) if winner.roofline_share else figure(None),
        tag("div", figure(winner.baseline_us), tag("small", winner.baseline)),
        tag("span.bar", _lean(case.speedup, widest), verdict(case)),
    )


def _lean(speedup: float | None, widest: float) -> Element | None:
    """A bar from the middle, as long for half the speed as for twice."""
    if speedup is None:
        return None
    width = abs(math.log(speedup)) / widest / 2
    style, start = ("i.slower", 0.5 - width) if speedup < 1 else ("i.faster", 0.5)
    return tag("span.track.centred", tag(style, style=f"width:{width:.1%};margin-left:{start:.1%}"))
