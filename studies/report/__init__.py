"""A run as one HTML file, which has no script and loads nothing."""

from pathlib import Path

from tiletune.errors import TiletuneError
from tiletune.formats.ownership import require_writable, write_output
from tiletune.formats.run_folder import find_table
from tiletune.formats.signatures import with_checksum
from tiletune.studies.report.page import render_page
from tiletune.studies.report.reading import read_run
from tiletune.studies.storage.recovery import catch_up

REPORT_FILE = "report.html"


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Write the report of the run in `folder`, by default beside its tables, and say where.

    Another run may be using the folder.
    """
    table = find_table(catch_up(folder))
    if out is None or out.is_dir():
        out = (out or (folder if folder.is_dir() else folder.parent)) / REPORT_FILE
    if out.suffix.lower() not in (".html", ".htm"):
        raise TiletuneError(f"--out is {out}; give a folder that exists, or a name ending in .html")
    require_writable(out)  # drawing takes seconds
    write_output(out, with_checksum(render_page(read_run(table)).encode(), "<!-- {} -->"))
    return out
