"""`tune show` and `tune export`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tiletune.cli import options as o
from tiletune.errors import require_choice

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a run.")]
Trials = Annotated[bool, typer.Option("--trials", help="Every trial, and not only the winners.")]


def show(folder: Folder, trials: Trials = False, json: o.Json = False) -> None:
    """Show a run's results."""
    from tiletune.cli.printing import print_table
    from tiletune.serving.format import find_table, read_table

    print_table(read_table(find_table(folder, trials)), json)


def export(
    folder: Folder,
    format: Annotated[str, typer.Option(metavar="NAME", help="parquet, csv or json.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: standard output; for parquet, in DIR/export."),
    ] = None,
    trials: Trials = False,
) -> None:
    """Write a run's table in another format."""
    from tiletune.codegen.files import replace_file
    from tiletune.serving.format import find_table, read_table
    from tiletune.studies.export import ENCODERS

    require_choice("format", format, ENCODERS)
    source = find_table(folder, trials)
    content = ENCODERS[format](read_table(source))
    if out is None and format != "parquet":
        sys.stdout.buffer.write(content)
        return
    if out is None or out.is_dir():
        out = (out or source.parent / "export") / source.with_suffix(f".{format}").name
    out.parent.mkdir(parents=True, exist_ok=True)
    replace_file(out, content)
    print(f"Wrote {out}", file=sys.stderr)
