"""A run as one HTML file, which has no script and loads nothing."""

from pathlib import Path

from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import find_table
from tiletune.studies.report.page import render_page
from tiletune.studies.report.reading import read_run
from tiletune.system.atomic_files import replace_file

REPORT_FILE = "report.html"


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Write the report of the run in `folder`, by default beside its tables, and say where.

    Only the tables are read, and no lock is taken, so another run may be using the folder.
    """
    table = find_table(folder)
    if out is None or out.is_dir():
        out = (out or table.parent) / REPORT_FILE
    if out.suffix.lower() not in (".html", ".htm"):  # nor may it replace one of the run's files
        raise TiletuneError(f"--out is {out}; give a folder that exists, or a name ending in .html")
    page = render_page(read_run(table))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(out, page.encode())
    except OSError as error:
        raise TiletuneError(f"cannot write {out}: {error.strerror}; use another --out") from None
    return out
