"""`tune report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a run.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: DIR/report.html.")
    ] = None,
) -> None:
    """Write a run's results as one HTML file. It needs no GPU."""
    from tiletune.studies.report import write_report

    print(f"Wrote {write_report(folder, out)}", file=sys.stderr)
