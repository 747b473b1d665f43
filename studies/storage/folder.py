"""Taking a folder for a run, without harm to anything else that is in it."""

import fcntl
import itertools
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tiletune.errors import TiletuneError
from tiletune.formats.fleet import require_unmerged
from tiletune.formats.ownership import bundle_checksums, not_ours
from tiletune.formats.run_folder import JOURNAL_FILE, LOCK_FILE, MEASURED_TABLES
from tiletune.formats.signatures import kind_of
from tiletune.system.atomic_files import remove_drafts


def lock_folder(folder: Path) -> BinaryIO:
    """Create a run's folder, and lock it until the returned file is closed or its holder dies."""
    require_unmerged(folder)
    try:
        if bundle_checksums(folder):
            raise TiletuneError(f"{folder} is a bundle, which a run would spoil; use another --out")
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / LOCK_FILE).open("ab")  # never truncated or deleted: it may be a user's
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            lock.close()
            raise
    except BlockingIOError:
        raise TiletuneError(
            f"another run is using {folder}; wait for it, or use another --out"
        ) from None
    except OSError as error:
        raise TiletuneError(
            f"cannot write to {folder}: {error.strerror}; use another --out"
        ) from None
    remove_drafts(folder)
    return lock


def require_rebuildable_tables(folder: Path) -> None:
    """Refuse a folder whose tables are a user's, or are all that is left of a run."""
    require_unmerged(folder)
    for path in _present_tables(folder):
        if bundle_checksums(folder):
            return  # `lock_folder` has the better message
        if not (folder / JOURNAL_FILE).exists():
            if kind_of(path) is None:
                raise not_ours(path)
            raise TiletuneError(
                f"{folder} holds {path.name} but no {JOURNAL_FILE}, so a run there would lose "
                f"those results; put the journal back, or use another --out"
            )
        if kind_of(path) is None and not _is_broken_parquet(path):
            raise not_ours(path)


def make_way_for_tables(folder: Path) -> None:
    """Before the tables are written: refuse a user's file, and rename a broken one.

    Nothing tells who wrote a broken Parquet file, so it is kept as `NAME.damaged-N`.
    """
    for path in _present_tables(folder):
        if kind_of(path) is None:
            if not _is_broken_parquet(path):
                raise not_ours(path)
            names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
            path.rename(next(name for name in names if not name.exists()))


def _present_tables(folder: Path) -> list[Path]:
    return [folder / name for name in MEASURED_TABLES if (folder / name).exists()]


def _is_broken_parquet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if not b"PAR1".startswith(file.read(4)):
            return False
    try:
        pq.read_schema(path)
    except (pa.ArrowException, OSError, ValueError):
        return True
    return False
