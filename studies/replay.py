"""Rebuilding a recorded study and its tables, with no GPU and no compiler."""

from pathlib import Path

import pyarrow as pa

from tiletune.codegen.files import replace_file
from tiletune.errors import TiletuneError
from tiletune.serving.format import JOURNAL_FILE, PREDICTED_FILE
from tiletune.studies import tables
from tiletune.studies.store import Store, lock_folder


def replay(folder: Path, out: Path | None = None) -> pa.Table:
    """Load the study in `folder`, write its tables there or in `out`, and return the winners."""
    journal = folder / JOURNAL_FILE
    if not journal.is_file():
        hint = ", since it was tuned without a GPU" if (folder / PREDICTED_FILE).exists() else ""
        raise TiletuneError(
            f"{folder} holds no {JOURNAL_FILE}{hint}; give the --out folder of a run on a GPU"
        )
    if out is not None and out.resolve() != folder.resolve():
        _copy(journal, out)
        folder = out
    with Store(folder) as store:
        if not store.histories:
            raise TiletuneError(f"{journal} holds no trial; run `tune run` again")
        tables.write_tables(store.histories, folder)
        return tables.best_table(store.histories)


def _copy(journal: Path, out: Path) -> None:
    lock = lock_folder(out)
    try:
        copy, content = out / JOURNAL_FILE, journal.read_bytes()
        if copy.exists() and not content.startswith(copy.read_bytes()):
            raise TiletuneError(
                f"{out} holds another study, which would be lost; use another --out"
            )
        replace_file(copy, content)
    finally:
        lock.release()
