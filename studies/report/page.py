"""The page: its sections in order, and the frame around them."""

from importlib import resources
from xml.etree import ElementTree

import tiletune
from tiletune.studies.report.curves import all_curves_panel
from tiletune.studies.report.details import problem_details
from tiletune.studies.report.failures import failure_panels
from tiletune.studies.report.importance import find_importance, mean_importance_panel
from tiletune.studies.report.markup import Child, note, tag
from tiletune.studies.report.pruning import pruning_panels
from tiletune.studies.report.reading import Run
from tiletune.studies.report.roofline import roofline_panel
from tiletune.studies.report.series import find_series, series_legend
from tiletune.studies.report.speedup import speedup_panel
from tiletune.studies.report.summary import header
from tiletune.studies.report.winners import winners_table

MOST_OPENED = 4  # with more problems than this, only the first starts unfolded
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_page(run: Run) -> str:
    sections = _sections(run)
    links = (tag("a", title, href=f"#{title.lower()}") for title in sections)
    main = (
        tag("section", tag("h2", title), *content, id=title.lower())
        for title, content in sections.items()
    )
    setting = "; ".join(f"{key} {value}" for key, value in run.environment.items())
    footer = tag("footer", f"Report by tiletune {tiletune.__version__}. The run had {setting}.")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", **{"http-equiv": "Content-Security-Policy"}, content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"tiletune: {run.name}" + " (predicted)" * run.predicted),
        tag("style", resources.files(__package__).joinpath("style.css").read_text("utf-8")),
    )
    body = tag("body", tag("nav", *links), header(run), tag("main", *main), footer)
    page = ElementTree.tostring(tag("html", head, body, lang="en"), "unicode", method="html")
    return f"<!DOCTYPE html>\n{page}\n"


def _sections(run: Run) -> dict[str, list[Child]]:
    series = find_series([case for case in run.cases if case.winner or case.fastest_us])
    importance = {
        case: {family: find_importance(trials) for family, trials in case.families.items()}
        for case in run.cases
        if case.trials
    }
    sections: dict[str, list[Child]] = {}
    winners = tag("div.panel.winners", winners_table(run))
    if run.predicted:
        sections["Predictions"] = [winners]
    else:
        sections["Winners"] = [winners]
        if any(case.winner for case in run.cases):
            device = run.environment.get("device", "")
            charts = tag("div.grid", speedup_panel(series), roofline_panel(series, device))
            sections["Winners"].insert(0, tag("div.panel.joined", charts, series_legend(series)))
    if (curves := all_curves_panel(series)) is not None:
        sections["Search"] = [tag("div.grid", curves, mean_importance_panel(importance))]
    sections["Problems"] = [
        problem_details(case, importance.get(case, {}), not index or len(run.cases) <= MOST_OPENED)
        for index, case in enumerate(run.cases)
    ]
    sections["Rules"] = [
        note("Counted anew with the installed rules. A removed kernel counts for one rule."),
        *pruning_panels(run),
    ]
    if run.trials:
        sections["Failures"] = [*failure_panels(run.cases)] or [note("No trial failed.")]
    elif not run.predicted:
        missing = "This table has no trials beside it; for those, report on the run's folder."
        sections["Problems"].insert(0, note(missing))
    return sections
