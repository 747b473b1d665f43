"""A run as one HTML file, which has no script and loads nothing."""

from pathlib import Path

from tiletune.errors import TiletuneError
from tiletune.formats.ownership import require_writable, write_output
from tiletune.formats.signatures import with_checksum
from tiletune.studies.report.page import render_page
from tiletune.studies.report.reading import read_run
from tiletune.studies.storage.recovery import current_tables

REPORT_FILE = "report.html"


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Write the report of the run in `folder`, by default beside its tables, and say where.

    Another run may be using the folder.
    """
    tables = current_tables(folder)
    if out is None or out.is_dir():
        out = (out or (folder if folder.is_dir() else folder.parent)) / REPORT_FILE
    if out.suffix.lower() not in (".html", ".htm"):
        raise TiletuneError(f"--out is {out}; give a folder that exists, or a name ending in .html")
    require_writable(out)  # drawing takes seconds
    runs = [read_run(table, f"gpu-{n}-" if tables[1:] else "") for n, table in enumerate(tables)]
    write_output(out, with_checksum(render_page(*runs).encode(), "<!-- {} -->"))
    return out
