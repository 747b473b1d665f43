"""`tune show` and `tune export`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiletune.cli import options as o
from tiletune.errors import TiletuneError, require_choice
from tiletune.studies.storage.recovery import catch_up

if TYPE_CHECKING:
    from tiletune.export.winners import Tuned

_FILE_NAMES = {"header": "tiletune_kernels.cuh", "nanoflow": "nanoflow.json"}

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a run.")]
Trials = Annotated[bool, typer.Option("--trials", help="Every trial, and not only the winners.")]


def show(folder: Folder, trials: Trials = False, json: o.Json = False) -> None:
    """Show a run's results."""
    from tiletune.cli.printing import print_table
    from tiletune.formats.run_folder import find_table, read_table

    print_table(read_table(find_table(catch_up(folder), trials)), json)


def export(
    folder: Folder,
    format: Annotated[
        str, typer.Option(metavar="NAME", help="bundle, header, nanoflow, parquet, csv or json.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Default: DIR/bundle for a bundle, DIR/export for parquet, else standard output.",
        ),
    ] = None,
    trials: Trials = False,
    max_kernels: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Keep only the N kernels that lose least."),
    ] = None,
) -> None:
    """Hand a run's kernels to an engine, or write its table in another format."""
    from tiletune.formats.encoders import ENCODERS
    from tiletune.formats.ownership import export_parquet, write_output
    from tiletune.formats.run_folder import EXPORT_FOLDER, find_table, read_table

    require_choice("format", format, ["bundle", *_FILE_NAMES, *ENCODERS])
    if trials and format not in ENCODERS:
        raise TiletuneError(f"--trials is for {', '.join(ENCODERS)}, not {format}; leave it out")
    if max_kernels and format in ENCODERS:
        raise TiletuneError(f"--max-kernels is for kernels, not a {format} table; leave it out")
    source = find_table(catch_up(folder), trials)
    home = folder if folder.is_dir() else folder.parent  # `source` may be in a temporary copy
    if format == "bundle":
        _export_bundle(source, out or home / "bundle", max_kernels)
        return
    if out is None and format != "parquet":
        sys.stdout.buffer.write(_content(source, format, max_kernels))
        return
    if out is None or out.is_dir():
        name = _FILE_NAMES.get(format) or source.with_suffix(f".{format}").name
        out = (out or home / EXPORT_FOLDER) / name
    if format == "parquet":
        export_parquet(out, read_table(source))
    else:
        write_output(out, _content(source, format, max_kernels))
    _say(f"Wrote {out}")


def _export_bundle(source: Path, out: Path, max_kernels: int | None) -> None:
    from tiletune.export.bundle import write_bundle

    _say(f"Wrote {out}: {write_bundle(_chosen(source, max_kernels), out, _say)}")


def _content(source: Path, format: str, max_kernels: int | None) -> bytes:
    from tiletune.formats.encoders import ENCODERS
    from tiletune.formats.run_folder import read_table

    if format in ENCODERS:
        return ENCODERS[format](read_table(source))
    return _for_engine(source, format, max_kernels)


def _for_engine(source: Path, format: str, max_kernels: int | None) -> bytes:
    from tiletune.export.header import cutlass_header
    from tiletune.export.nanoflow import nanoflow_tags
    from tiletune.formats.signatures import with_checksum

    write = cutlass_header if format == "header" else nanoflow_tags
    content, left_out = write(_chosen(source, max_kernels))
    for reason in left_out:
        _say(f"Left out {reason}")
    return with_checksum(content, "// {}") if format == "header" else content


def _chosen(source: Path, max_kernels: int | None) -> "Tuned":
    from tiletune.export.budget import describe_loss, within_budget
    from tiletune.export.winners import read_tuned

    tuned = read_tuned(source)
    if max_kernels:
        tuned = within_budget(tuned, max_kernels)
        _say(describe_loss(tuned.winners))
    return tuned


def _say(line: str) -> None:
    print(line, file=sys.stderr)
