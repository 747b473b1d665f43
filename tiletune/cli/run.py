"""The `tune run` command."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tiletune.cli import options as o
from tiletune.cli.shapes import describe, read_files
from tiletune.cli.space import SpaceFile
from tiletune.errors import TiletuneError
from tiletune.space.problem import Problem

if TYPE_CHECKING:
    from tiletune.inputs.reading import Reading

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_DEFAULTS = {"batch": 1, "tp": 1, "ep": 1}


def run(
    problem: o.KindOrFilter = None,
    arch: o.Arch = "auto",
    shape: o.Shapes = None,
    shapes: o.ShapeFiles = None,
    model: o.Model = None,
    tokens: o.Tokens = None,
    tp: o.Tp = 1,
    ep: o.Ep = 1,
    expert_counts: o.ExpertCounts = None,
    groups: o.Groups = None,
    top_k: o.TopK = None,
    activation: o.Activation = None,
    batch: o.Batch = 1,
    dtype: o.Dtype = None,
    layout: o.Layout = None,
    bias: o.Bias = False,
    alpha: o.Alpha = None,
    beta: o.Beta = None,
    side: o.Side = None,
    fill: o.Fill = None,
    diag: o.Diag = None,
    trans: o.Trans = False,
    conj: o.Conj = False,
    scales: o.Scales = None,
    out_dtype: o.OutDtype = None,
    weight_format: o.WeightFormat = None,
    fast_accum: o.FastAccum = False,
    op_class: o.OpClass = None,
    family: o.Families = None,
    space_file: SpaceFile = None,
    trials: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Configurations to time for each problem. Default: until no gain is expected.",
        ),
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(metavar="SECONDS", help="Start no more trials after this: 90, 5m, 1h."),
    ] = None,
    sampler: Annotated[
        str, typer.Option(metavar="NAME", help="model (ours), tpe, random, or grid for everything.")
    ] = "model",
    warm_start: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="An earlier run to learn from. Repeatable."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds the search.")] = 0,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="Fail without a GPU, and predict nothing.")
    ] = False,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Among several GPU models, use this one: H100."),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Build and time on this Dask scheduler's workers."),
    ] = None,
    storage: Annotated[
        str | None, typer.Option(metavar="URL", help="Keep the study in postgresql://... too.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: tune-out/<problem>-<arch>.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Tune kernels. The same command again resumes."""
    from tiletune.space.space_file import read_space

    user = read_space(space_file) if space_file else None
    narrowed, time_s = o.narrowed_axes(op_class), _parse_duration(time)
    any_source = {"dtype": dtype, "layout": layout, "bias": bias, "alpha": alpha, "beta": beta}
    any_source |= {"scales": scales, "out_dtype": out_dtype, "fast_accum": fast_accum}
    any_source |= {"weight_format": weight_format}
    shape_only = {"batch": batch, "side": side, "fill": fill, "diag": diag}
    shape_only |= {"trans": trans, "conj": conj, "top_k": top_k, "activation": activation}
    if files := [*([model] if model else []), *(shapes or ())]:
        _refuse(
            shape_only | {"shape": shape, "groups": groups},
            "does not go with a file; leave it out, or make it a column of a list of shapes",
        )
        reading = read_files(files, problem, tokens, tp, ep, expert_counts, _given(any_source))
        _skip(reading, {})
        problems = reading.problems
    else:
        _refuse({"tokens": tokens, "tp": tp, "ep": ep}, "describes a model; add --model FILE")
        if problem is None:
            raise TiletuneError(
                "say what to tune: --problem gemm, grouped, trmm or moe, --model FILE, or "
                "--shapes FILE"
            )
        problems = o.make_problems(problem, shape, groups, **any_source, **shape_only)
        lines = [] if shape else [f"No --shape given: tuning {o.DEFAULTS[problem][0]}."]
        if expert_counts is not None:
            from tiletune.inputs.expert_counts import ExpertCounts

            problems = ExpertCounts(expert_counts).fit(problems)

    from tiletune.cli.display import live_progress
    from tiletune.cli.printing import print_table
    from tiletune.formats.run_folder import BEST_FILE, PREDICTED_FILE
    from tiletune.studies.search.strategy import Strategy
    from tiletune.studies.tuning.request import Request
    from tiletune.studies.tuning.run import Run

    families = tuple(family or ())
    if not (user or narrowed) and any(each.kind == "moe" for each in problems):
        families = o.with_layer_family(families)
    request = Request(
        problems=tuple(problems),
        arch=arch,
        out=out,
        families=families,
        narrowed=narrowed,
        user=user,
        strategy=Strategy(trials, sampler, seed, tuple(warm_start or ())),
        time_s=time_s,
        require_gpu=require_gpu,
        device=device,
        scheduler=scheduler,
        storage=storage,
    )

    with live_progress() as progress:
        try:
            with ExitStack() as stack:
                tuning = Run(request, progress, stack)
                if files:
                    lines = _skip(reading, tuning.refused)
                else:
                    tuning.require_all()
                outcome = tuning.execute(lines)
        except (KeyboardInterrupt, SystemExit):
            progress.note("Stopped. Finished trials are kept, and the same command resumes.")
            raise
    print_table(outcome.best, json)
    builds = progress.builds()
    choosing = f" (choosing them took {progress.sampler_s:.0f} s)" * bool(progress.trials_done)
    progress.note(
        f"Built {builds.built} kernels ({builds.cached} cached, {builds.failed} failed) and ran "
        f"{progress.trials_done} trials in {progress.elapsed_s:.0f} s{choosing}. "
        f"Wrote {outcome.out / (BEST_FILE if outcome.measured else PREDICTED_FILE)}"
    )
    if outcome.best.num_rows < len(set(reading.problems if files else problems)):
        progress.note("Some problems have no working kernel; `tune show --trials` says why.")
        raise typer.Exit(1)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that are not at their defaults."""
    return {
        name: value
        for name, value in options.items()
        if value is not None and value is not False and value != _DEFAULTS.get(name, [])
    }


def _refuse(options: dict[str, Any], why: str) -> None:
    if given := _given(options):
        raise TiletuneError(f"--{next(iter(given)).replace('_', '-')} {why}")


def _skip(reading: "Reading", refused: Mapping[Problem, TiletuneError]) -> list[str]:
    """Drop a file's problems that cannot be tuned here, and return the lines that say so."""
    from tiletune.inputs.entry import Skip

    for problem, error in refused.items():
        lines = [line.strip() for line in str(error).splitlines()[:2]]
        reason = " ".join(lines)
        if problem.kind == "moe" and len(lines) > 1:  # one line for all counts of tokens
            reason = f"no kernel runs the layer whole ({lines[1].partition(': ')[2]})"
        reading.skipped.append(Skip(problem.name or problem.kind, reason))
    reading.problems = [problem for problem in reading.problems if problem not in refused]
    if not reading.problems:
        raise TiletuneError("\n".join(["nothing is left to tune.", *describe(reading)]))
    return describe(reading)


def _parse_duration(text: str | None) -> float | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]+\.?[0-9]*)\s*([smh]?)", text.strip())):
        raise TiletuneError(f"--time {text!r} is malformed; write seconds, or 90s, 5m or 1h")
    return float(found[1]) * _SECONDS[found[2]]
