"""`tune run`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from tiletune.cli import options as o
from tiletune.errors import TiletuneError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def run(
    problem: o.Kind,
    arch: o.Arch = "auto",
    shape: o.Shapes = None,
    groups: o.Groups = None,
    batch: o.Batch = 1,
    dtype: o.Dtype = None,
    layout: o.Layout = None,
    bias: o.Bias = False,
    alpha: o.Alpha = 1.0,
    beta: o.Beta = 0.0,
    side: o.Side = None,
    fill: o.Fill = None,
    diag: o.Diag = None,
    trans: o.Trans = False,
    scales: o.Scales = None,
    fast_accum: o.FastAccum = False,
    op_class: o.OpClass = None,
    family: o.Families = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="Configurations to time for each problem.")
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(metavar="SECONDS", help="Start no more trials after this: 90, 5m, 1h."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the search.")] = 0,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="Fail without a GPU, and predict nothing.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: tune-out/<problem>-<arch>.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Tune kernels. The same command again resumes."""
    problems = o.make_problems(
        problem,
        shape,
        groups,
        batch=batch,
        dtype=dtype,
        layout=layout,
        bias=bias,
        alpha=alpha,
        beta=beta,
        side=side,
        fill=fill,
        diag=diag,
        trans=trans,
        scales=scales,
        fast_accum=fast_accum,
    )
    narrowed, time_s = o.narrowed_axes(op_class), _parse_duration(time)

    from tiletune.cli.display import live_progress
    from tiletune.cli.printing import print_table
    from tiletune.serving.format import BEST_FILE, PREDICTED_FILE
    from tiletune.studies import run as studies

    request = studies.Request(
        problems=tuple(problems),
        arch=arch,
        out=out,
        families=tuple(family or ()),
        narrowed=narrowed,
        trials=studies.DEFAULT_TRIALS if trials is None else trials,
        time_s=time_s,
        seed=seed,
        require_gpu=require_gpu,
    )
    preface = [] if shape else [f"No --shape given: tuning {o.DEFAULTS[problem][0]}."]
    with live_progress() as progress:
        try:
            outcome = studies.run(request, progress, preface)
        except (KeyboardInterrupt, SystemExit):
            progress.note("Stopped. Finished trials are kept, and the same command resumes.")
            raise
    print_table(outcome.best, json)
    builds = progress.builds()
    progress.note(
        f"Built {builds.built} kernels ({builds.cached} cached, {builds.failed} failed) and ran "
        f"{progress.trials_done} trials in {progress.elapsed_s:.0f} s. "
        f"Wrote {outcome.out / (BEST_FILE if outcome.measured else PREDICTED_FILE)}"
    )
    if outcome.best.num_rows < len(set(problems)):
        progress.note("Some problems have no working kernel; `tune show --trials` says why.")
        raise typer.Exit(1)


def _parse_duration(text: str | None) -> float | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]+\.?[0-9]*)\s*([smh]?)", text.strip())):
        raise TiletuneError(f"--time {text!r} is malformed; write seconds, or 90s, 5m or 1h")
    return float(found[1]) * _SECONDS[found[2]]
