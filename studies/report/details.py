"""One problem in full: its winner, its trials, its tiles and its axes."""

import json
import shlex
from collections.abc import Mapping
from xml.etree.ElementTree import Element

from tiletune.studies.report.curves import curve_panel
from tiletune.studies.report.importance import Importance, importance_panel
from tiletune.studies.report.markup import counted, panel, tag
from tiletune.studies.report.reading import Case, Entry
from tiletune.studies.report.tiles import tile_panels
from tiletune.studies.report.winners import verdict


def problem_details(case: Case, importance: Mapping[str, Importance], opened: bool) -> Element:
    tally, panels = "", []
    if case.trials:
        failed = sum(trial.failed for trial in case.trials)
        tally = counted(len(case.trials), "trial") + f", {failed:,} failed" * bool(failed)
        panels += [curve_panel(case), *tile_panels(case)]
    if case.fastest_us:
        panels += [importance_panel(family, each) for family, each in importance.items()]
    if case.winner:
        panels.append(_winner_panel(case.winner))
    summary = tag("summary", tag("span.label", case.label), tag("span.muted", tally), verdict(case))
    # A link to something inside a closed <details> opens it.
    element = tag("details.case", summary, tag("div.grid", *panels, id=case.anchor))
    if opened:
        element.set("open", "")
    return element


def _winner_panel(winner: Entry) -> Element:
    facts = {
        "registers": winner.registers,
        "spilled bytes": winner.spill_bytes,
        "relative error": None if winner.error is None else f"{winner.error:.1e}",
        "throttled by": winner.throttle or None,
    }
    axes = (
        tag("li", f"{name} ", tag("b", value if isinstance(value, str) else json.dumps(value)))
        for name, value in winner.axes.items()
    )
    return panel(
        "The winner" if winner.time_us else "The cost model's choice",
        "; ".join(f"{name}: {value}" for name, value in facts.items() if value is not None),
        tag("p", tag("code", winner.kernel)),
        tag("ul.chips", *axes),
        tag(
            "details",
            tag("summary.muted", "The command that prints its source"),
            tag("pre.command", f"tune emit {shlex.quote(winner.config)}"),
        ),
    )
