"""Reading the folder of a run that was killed. Importing this loads nothing heavy."""

from contextlib import suppress
from pathlib import Path

from tiletune.errors import TiletuneError

LAG_FILE = ".tables-lag"


def catch_up(path: Path) -> None:
    """Bring the tables of a folder, or the one of this table, up to the journal.

    They stay as they are if a run is at work there, or if the folder cannot be written.
    """
    folder = path if path.is_dir() else path.parent
    if (folder / LAG_FILE).exists():
        from tiletune.studies.storage.store import Store

        with suppress(TiletuneError, OSError):
            Store(folder).close()
