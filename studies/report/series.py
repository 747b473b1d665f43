"""Problems that differ only in m, which the charts draw as one line in one colour."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tiletune.space.problem import KINDS
from tiletune.studies.report.canvas import PALETTE, LegendKey
from tiletune.studies.report.reading import Case


@dataclass(frozen=True)
class Series:
    label: str
    colour: str
    cases: tuple[Case, ...]


def find_series(cases: Sequence[Case]) -> list[Series]:
    """Group the problems. With more series than colours, a colour stands for a kind of problem."""
    grouped: dict[Hashable, list[Case]] = defaultdict(list)
    for case in cases:
        grouped[case.problem.series, case.problem.alpha, case.problem.beta].append(case)
    found = []
    for index, members in enumerate(grouped.values()):
        if len(grouped) <= len(PALETTE):
            label, colour = _label(members), PALETTE[index]
        else:
            label = members[0].problem.kind
            colour = PALETTE[KINDS.index(label)]
        found.append(Series(label, colour, tuple(sorted(members, key=lambda c: c.problem.m))))
    return found


def series_legend(series: Sequence[Series]) -> list[LegendKey]:
    """A key for each colour."""
    return list(dict.fromkeys(("dot", each.colour, each.label) for each in series))


def _label(members: Sequence[Case]) -> str:
    problem = members[0].problem
    shape = str(problem)
    if len(members) > 1:
        shape = shape.replace(f" {problem.m}x", " m\N{MULTIPLICATION SIGN}", 1)
    names = {case.problem.name for case in members}
    return f"{problem.name}: {shape}" if problem.name and len(names) == 1 else shape
