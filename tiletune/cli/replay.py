"""`tune replay`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tiletune.cli import options as o
from tiletune.cli.results import Folder


def replay(
    folder: Folder,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Rebuild there, and leave DIR as it is.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Rebuild a recorded study and its tables. It needs no GPU."""
    from tiletune.cli.printing import print_table
    from tiletune.studies.replay import replay as rebuild

    best = rebuild(folder, out)
    print("These are recorded times; nothing was run.", file=sys.stderr)
    print_table(best, json)
