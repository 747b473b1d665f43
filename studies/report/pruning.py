"""What each rule removed. A run does not record that, so the spaces are enumerated again."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from tiletune.space.enumeration import Pruning, Space, enumerate_space
from tiletune.space.families import FAMILIES
from tiletune.space.target import TARGETS, Target
from tiletune.studies.report.markup import bar, counted, panel, percent, table, tag
from tiletune.studies.report.reading import Case, Run


def pruning_panels(run: Run) -> list[Element]:
    """One for each family that the run drew on."""
    served: dict[str, list[Case]] = defaultdict(list)
    for case in run.cases:
        for family in case.families:
            served[family].append(case)
    arch, panels = run.environment.get("arch", "the run's architecture"), []
    for family, cases in served.items():
        if family in FAMILIES and arch in TARGETS:
            panels.append(_panel(family, [_space(family, case, TARGETS[arch]) for case in cases]))
        else:
            missing = arch if family in FAMILIES else "this family"
            remedy = "To count its rules, write the report with the tiletune that made the run."
            panels.append(panel(family, f"This tiletune does not have {missing}. {remedy}"))
    return panels


def _space(name: str, case: Case, target: Target) -> Space:
    """Trials outside an axis's default values show that the run had other ones."""
    family, changed = FAMILIES[name], {}
    for axis, usual in family.axes(case.problem.row_major, target).items():
        tried = dict.fromkeys(e.axes[axis] for e in case.families[name] if axis in e.axes)
        if others := tuple(value for value in tried if value not in usual):
            changed[axis] = others if len(others) == len(tried) else (*usual, *others)
    return enumerate_space(family, case.problem, target, changed)


def _panel(name: str, spaces: Sequence[Space]) -> Element:
    removed = Pruning()
    for space in spaces:
        for rule, count in space.pruning.counts.items():
            removed.add(rule, space.pruning.examples[rule], count)
    total, legal = sum(s.total for s in spaces), sum(len(s.kernels) for s in spaces)
    sentences = {
        rule.name: (inspect.getdoc(rule.check) or "").partition("\n\n")[0]
        for rule in FAMILIES[name].rules
    }
    rows = (
        (
            tag("code", rule),
            f"{count:,}",
            bar(count / total),
            tag("div", sentences.get(rule), tag("small", f"For example: {removed.examples[rule]}")),
        )
        for rule, count in removed.counts.most_common()
    )
    caption = f"{legal:,} of {total:,} kernels are legal ({percent(legal / total)})"
    caption += f", summed over {counted(len(spaces), 'problem')}." if len(spaces) > 1 else "."
    return panel(name, caption, table(("Rule", ">Removed", "Of the space", "Reason"), rows))
