"""`tune merge`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tiletune.cli import options as o
from tiletune.cli.results import show


def merge(
    runs: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="The --out folders of the runs.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the merged run.")],
    json: o.Json = False,
) -> None:
    """Join runs for other shapes or other GPUs into one. It needs no GPU."""
    from tiletune.studies.storage.merge import merge_runs

    merge_runs(runs, out, partial(print, file=sys.stderr))
    print(f"Merged into {out}; nothing was run.", file=sys.stderr)
    show(out, json=json)
