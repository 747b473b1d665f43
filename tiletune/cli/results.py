"""`tune show` and `tune export`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiletune.cli import options as o
from tiletune.errors import TiletuneError, require_choice
from tiletune.studies.storage.recovery import current_tables

if TYPE_CHECKING:
    import pyarrow as pa

    from tiletune.export.winners import Tuned

_FILE_NAMES = {"header": "tiletune_kernels.cuh", "nanoflow": "nanoflow.json"}

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a run.")]
Trials = Annotated[bool, typer.Option("--trials", help="Every trial, and not only the winners.")]


def show(folder: Folder, trials: Trials = False, json: o.Json = False) -> None:
    """Show a run's results."""
    print_by_gpu(_joined(current_tables(folder, trials)), json)


def print_by_gpu(table: "pa.Table", as_json: bool) -> None:
    """Print a table, with the rows of each GPU model and target under a heading of their own."""
    from tiletune.cli.printing import print_table
    from tiletune.formats.fleet import Gpu

    gpus = list(map(Gpu.of, [] if as_json else table.to_pylist()))
    if len(set(gpus)) < 2:
        print_table(table, as_json)
        return
    for number, gpu in enumerate(dict.fromkeys(gpus)):
        print("\n" * bool(number) + f"{gpu}:")
        print_table(table.filter([each == gpu for each in gpus]), as_json)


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
    from tiletune.formats.fleet import require_unmerged
    from tiletune.formats.ownership import export_parquet, write_output
    from tiletune.formats.run_folder import EXPORT_FOLDER

    require_choice("format", format, ["bundle", *_FILE_NAMES, *ENCODERS])
    if trials and format not in ENCODERS:
        raise TiletuneError(f"--trials is for {', '.join(ENCODERS)}, not {format}; leave it out")
    if max_kernels and format in ENCODERS:
        raise TiletuneError(f"--max-kernels is for kernels, not a {format} table; leave it out")
    sources = current_tables(folder, trials)
    home = folder if folder.is_dir() else folder.parent  # `sources` may be in a temporary copy
    if format in _FILE_NAMES and sources[1:]:
        require_unmerged(home)
    if format == "bundle":
        _export_bundle(sources, out or home / "bundle", max_kernels)
        return
    if out is None and format != "parquet":
        sys.stdout.buffer.write(_content(sources, format, max_kernels))
        return
    if out is None or out.is_dir():
        name = _FILE_NAMES.get(format) or sources[0].with_suffix(f".{format}").name
        out = (out or home / EXPORT_FOLDER) / name
    if format == "parquet":
        export_parquet(out, _joined(sources))
    else:
        write_output(out, _content(sources, format, max_kernels))
    _say(f"Wrote {out}")


def _export_bundle(sources: list[Path], out: Path, max_kernels: int | None) -> None:
    from tiletune.export.bundle import write_bundle

    runs = [_chosen(source, max_kernels) for source in sources]
    _say(f"Wrote {out}: {write_bundle(runs, out, _say)}")


def _joined(sources: list[Path]) -> "pa.Table":
    from tiletune.formats.fleet import join_tables
    from tiletune.formats.table_reading import read_table

    return join_tables([read_table(source) for source in sources])


def _content(sources: list[Path], format: str, max_kernels: int | None) -> bytes:
    from tiletune.formats.encoders import ENCODERS

    if format in ENCODERS:
        return ENCODERS[format](_joined(sources))
    return _for_engine(sources[0], format, max_kernels)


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
