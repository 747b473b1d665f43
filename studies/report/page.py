"""Rendering the page. Python computes its contents, and `templates/` holds all of its markup."""

import math
import shlex
import statistics
from pathlib import Path

import jinja2

import tiletune
from tiletune.studies.report import formatting
from tiletune.studies.report.curves import all_curves_chart, curve_chart
from tiletune.studies.report.failures import group_failures
from tiletune.studies.report.importance import find_importance, largest_shares, mean_importance
from tiletune.studies.report.pruning import count_pruning
from tiletune.studies.report.reading import Run
from tiletune.studies.report.roofline import roofline_chart
from tiletune.studies.report.series import find_series, series_legend
from tiletune.studies.report.speedup import speedup_chart
from tiletune.studies.report.tiles import tile_maps


def render_page(*runs: Run) -> str:
    """The report as HTML, one GPU's run after another. Every name and message in it is escaped."""
    environment = _environment()
    page = environment.get_template("page.html.j2").render(
        title=", ".join(run.name + " (predicted)" * run.predicted for run in runs),
        bodies=[_render_run(environment, run) for run in runs],
    )
    return formatting.printable(page)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    for each in (formatting.percent, formatting.figure, formatting.ratio, formatting.counted):
        environment.filters[each.__name__] = each
    environment.filters |= {"format": format, "log": math.log, "shell_quote": shlex.quote}
    environment.filters |= {"median": statistics.median, "geomean": statistics.geometric_mean}
    environment.globals |= {
        each.__name__: each for each in (curve_chart, tile_maps, largest_shares)
    }
    return environment


def _render_run(environment: jinja2.Environment, run: Run) -> str:
    series = find_series([case for case in run.cases if case.winner or case.fastest_us])
    importance = {
        case: {family: find_importance(trials) for family, trials in case.families.items()}
        for case in run.cases
        if case.fastest_us
    }
    charts = []
    if not run.predicted and any(case.winner for case in run.cases):
        charts = [speedup_chart(series), roofline_chart(series, run.environment.get("device", ""))]
    return environment.get_template("run.html.j2").render(
        run=run,
        version=tiletune.__version__,
        winner_charts=charts,
        series_legend=series_legend(series),
        all_curves=all_curves_chart(series),
        importance=importance,
        mean_importance=mean_importance(importance),
        pruning=count_pruning(run),
        failures=group_failures(run.cases),
    )
