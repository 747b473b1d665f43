"""`tune replay`."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiletune.cli import options as o
from tiletune.cli.results import print_by_gpu
from tiletune.errors import TiletuneError

if TYPE_CHECKING:
    from tiletune.studies.search.strategy import Strategy

EXAMPLE_NAME = "example"


def replay(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="DIR",
            help="The --out folder of a run, a recording, or `example` for the one in the package. "
            "With --remeasure, also a bundle.",
        ),
    ],
    sampler: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Search the recorded times: model, tpe, random or grid."),
    ] = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="That search's trials for each problem.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Seeds that search.")] = None,
    warm_start: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="An earlier run for it to learn from.")
    ] = None,
    remeasure: Annotated[
        bool, typer.Option("--remeasure", help="Verify and time the winners here; report drift.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write there, and leave DIR as it is.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Rebuild a recorded study, or search its times anew. Only --remeasure needs a GPU."""
    from tiletune.serving.bundle import is_bundle
    from tiletune.studies.search.strategy import Strategy
    from tiletune.studies.storage.archive import EXAMPLE

    if str(source) == EXAMPLE_NAME and not source.exists():
        source = EXAMPLE
    searches = any(given is not None for given in (sampler, trials, seed, warm_start or None))
    if remeasure and (searches or out):
        raise TiletuneError("--remeasure only times the winners again; leave the other options out")
    if remeasure:
        _remeasure(source, json)
    elif is_bundle(source):
        raise TiletuneError(f"{source} is a bundle, which holds no study; add --remeasure")
    elif searches:
        strategy = Strategy(trials, sampler or "model", seed or 0, tuple(warm_start or ()))
        _search(source, strategy, out, json)
    else:
        _rebuild(source, out, json)


def _rebuild(source: Path, out: Path | None, as_json: bool) -> None:
    from tiletune.studies.replay.rebuild import rebuilt_folder
    from tiletune.studies.replay.rebuild import replay as rebuild

    best, folder = rebuild(source, out), out or rebuilt_folder(source)
    print(f"These are recorded times; nothing was run. Wrote {folder}", file=sys.stderr)
    print_by_gpu(best, as_json)


def _search(source: Path, strategy: "Strategy", out: Path | None, as_json: bool) -> None:
    from tiletune.cli.printing import print_grid, print_json
    from tiletune.studies.replay.rebuild import search_recorded
    from tiletune.studies.search.progress import Progress
    from tiletune.studies.storage.archive import load_histories
    from tiletune.studies.storage.tables import best_table

    if out is not None and out.resolve() == source.resolve():
        raise TiletuneError("a new search needs a folder of its own; use another --out")
    histories = load_histories(source)
    with tempfile.TemporaryDirectory() as scratch:
        replays = search_recorded(histories, strategy, out or Path(scratch), Progress())
    print("These are recorded times; nothing was run.", file=sys.stderr)
    found = [each for each in replays if each.searched.winner]
    rows = [
        row
        | {"trials": len(each.shares), "recorded_trials": len(each.recorded.screened)}
        | {"share_of_best": each.shares[-1]}
        for each, row in zip(
            found, best_table([e.searched for e in found]).to_pylist(), strict=True
        )
    ]
    if as_json:
        print_json(rows)
    else:
        cells = (
            [
                str(each.recorded.problem),
                f"{row['trials']:,} of {row['recorded_trials']:,}",
                f"{row['time_us']:,.1f}",
                f"{row['share_of_best']:.1%}",
            ]
            for each, row in zip(found, rows, strict=True)
        )
        print_grid(("problem", ">trials", ">recorded us", ">of the best"), cells)
    if len(found) < len(replays):
        print("For some problems the search found no working kernel.", file=sys.stderr)
        raise typer.Exit(1)


def _remeasure(source: Path, as_json: bool) -> None:
    from tiletune.cli.printing import print_grid, print_json
    from tiletune.export.remeasure import remeasure_bundle
    from tiletune.serving.bundle import is_bundle
    from tiletune.studies.replay.remeasure import MOST_DRIFT, remeasure_here

    measure = remeasure_bundle if is_bundle(source) else remeasure_here
    device, winners = measure(source, partial(print, file=sys.stderr))
    if as_json:
        print_json(each.to_row() | {"device": device} for each in winners)
    else:
        headings = (
            "problem",
            ">recorded us",
            ">us",
            ">recorded speed-up",
            ">speed-up",
            ">change",
            "",
        )
        cells = (
            [
                str(each.problem),
                f"{each.recorded_us:,.1f}" if each.recorded_us else "-",
                f"{each.result.time_us:,.1f}" if each.result.ok else "-",
                *(f"{x:.3f}" if x else "-" for x in (each.recorded_speedup, each.speedup)),
                "-" if each.change is None else f"{each.change:+.1%}",
                "drift" * each.drifted
                if each.result.ok
                else f"{each.result.status}: {each.result.message}",
            ]
            for each in winners
        )
        print_grid(headings, cells)
        print(f"Timed on {device}.")
    if drifted := sum(each.drifted for each in winners):
        print(
            f"{drifted} of {len(winners)} kernels failed, or moved by over {MOST_DRIFT:.0%} "
            f"against the baseline; tune them again with another --out.",
            file=sys.stderr,
        )
        raise typer.Exit(1)
