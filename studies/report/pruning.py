"""What each rule removed. A run does not record that, so the spaces are enumerated again."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tiletune.space.enumeration import Pruning, Space, enumerate_space
from tiletune.space.families import FAMILIES
from tiletune.space.target import TARGETS, Target
from tiletune.studies.report.reading import Case, Run


@dataclass(frozen=True)
class RuleCounts:
    """One family's kernels, summed over its problems, and the first sentence of each rule."""

    problems: int
    total: int
    legal: int
    removed: Pruning
    reasons: dict[str, str]


def count_pruning(run: Run) -> dict[str, RuleCounts | str]:
    """The counts for each family that the run drew on, or what is not installed to count them."""
    served: dict[str, list[Case]] = defaultdict(list)
    for case in run.cases:
        for family in case.families:
            served[family].append(case)
    arch = run.environment.get("arch", "the run's architecture")
    found: dict[str, RuleCounts | str] = {}
    for family, cases in served.items():
        if family in FAMILIES and arch in TARGETS:
            found[family] = _counts(family, [_space(family, case, TARGETS[arch]) for case in cases])
        else:
            found[family] = arch if family in FAMILIES else "this family"
    return found


def _space(name: str, case: Case, target: Target) -> Space:
    """The default space, with any other values of an axis that the trials show the run had."""
    family, changed = FAMILIES[name], {}
    for axis, usual in family.axes(case.problem.row_major, target).items():
        tried = dict.fromkeys(e.axes[axis] for e in case.families[name] if axis in e.axes)
        if others := tuple(value for value in tried if value not in usual):
            changed[axis] = others if len(others) == len(tried) else (*usual, *others)
    return enumerate_space(family, case.problem, target, changed)


def _counts(name: str, spaces: Sequence[Space]) -> RuleCounts:
    removed = Pruning()
    for space in spaces:
        for rule, count in space.pruning.counts.items():
            removed.add(rule, space.pruning.examples[rule], count)
    total, legal = sum(s.total for s in spaces), sum(len(s.kernels) for s in spaces)
    sentences = {
        rule.name: (inspect.getdoc(rule.check) or "").partition("\n\n")[0]
        for rule in FAMILIES[name].rules
    }
    return RuleCounts(len(spaces), total, legal, removed, sentences)
