"""Reading the tables of a run that was killed, or is still going. The import is light."""

import atexit
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from tiletune.errors import TiletuneError


def current_tables(path: Path, trials: bool = False) -> list[Path]:
    """The table of each GPU in a run, level with its journal. Only a merged run has several."""
    from tiletune.formats.fleet import each_gpu
    from tiletune.formats.run_folder import find_table

    return [find_table(catch_up(part), trials) for part in each_gpu(path)]


def catch_up(path: Path) -> Path:
    """Where to read tables that are level with the journal, given a folder or one of its tables.

    That is `path`, after its tables were written if they lagged. If the folder is read-only, or a
    run is at work there, it is a temporary copy, which lasts as long as this process.
    """
    from tiletune.formats.run_folder import JOURNAL_FILE, LAG_FILE, MEASURED_TABLES

    is_table = path.name in MEASURED_TABLES and not path.is_dir()
    folder = path.parent if is_table else path
    if not ((folder / LAG_FILE).exists() and (folder / JOURNAL_FILE).exists()):
        return path
    from tiletune.studies.storage.store import Store
    from tiletune.studies.storage.tables import write_tables

    with suppress(TiletuneError, OSError):
        Store(folder).close()
        return path
    scratch = tempfile.mkdtemp(prefix="tiletune-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    (copy := Path(scratch, folder.resolve().name or "run")).mkdir()
    shutil.copyfile(folder / JOURNAL_FILE, copy / JOURNAL_FILE)
    try:
        with Store(copy) as store:
            if not store.histories:
                return path
            write_tables(store.histories, copy)
    except TiletuneError as error:
        raise TiletuneError(str(error).replace(str(copy), str(folder))) from None
    return copy / path.name if is_table else copy
