"""Where a command may write: tiletune replaces a file only if it can tell that it wrote it."""

import json
import os
from pathlib import Path

import pyarrow as pa

from tiletune.errors import TiletuneError
from tiletune.formats.encoders import ENCODERS
from tiletune.formats.run_folder import (
    ENVIRONMENT_KEY,
    EXPORT_FOLDER,
    EXPORT_KEY,
    JOURNAL_FILE,
    LOCK_FILE,
    MANIFEST_FILE,
    RUN_FILES,
)
from tiletune.formats.signatures import Kind, kind_of
from tiletune.formats.table_reading import read_table
from tiletune.space.problem import Problem
from tiletune.system.atomic_files import remove_drafts, replace_file


def write_output(path: Path, content: bytes, kind: Kind = Kind.EXPORT) -> None:
    """Write a file where the user asked, over nothing but an earlier file of the same kind.

    Raises:
        TiletuneError: Something else is there, or the path belongs to a run or a bundle.
    """
    require_writable(path, kind)
    _write(path, content)


def export_parquet(path: Path, table: pa.Table) -> None:
    """As `write_output`, for a table. It is marked, so that it is not taken for a run's own."""
    if kind_of(path) is Kind.TABLE and _is_unmarked_export(path, table):
        require_writable(path, Kind.TABLE)
    else:
        require_writable(path, Kind.EXPORT)
    marked = table.replace_schema_metadata(table.schema.metadata | {EXPORT_KEY.encode(): b"1"})
    _write(path, ENCODERS["parquet"](marked))


def require_writable(path: Path, kind: Kind = Kind.EXPORT) -> None:
    """Refuse `path` unless it is free, is an empty file, or is a file of ours of this kind."""
    real = Path(os.path.realpath(path))
    if real.name in RUN_FILES and is_run_folder(real.parent):
        raise TiletuneError(f"{path} belongs to the run in {real.parent}; use another --out")
    for folder in real.parents:
        if real.relative_to(folder).as_posix() in bundle_checksums(folder):
            raise TiletuneError(f"{path} belongs to the bundle {folder}; use another --out")
    if real.name == MANIFEST_FILE:
        raise TiletuneError(f"{path} would make its folder pass for a bundle; use another --out")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    if (found := kind_of(path)) is None:
        raise not_ours(path)
    if found is not kind:
        raise TiletuneError(f"{path} is {found.value}, which would be lost; use another --out")


def not_ours(path: Path) -> TiletuneError:
    """The refusal to replace a user's file."""
    return TiletuneError(
        f"{path} exists, and tiletune did not write it or it has been changed since; move or "
        f"delete it, or use another --out"
    )


def is_run_folder(folder: Path) -> bool:
    """Whether a run has used this folder, with or without a GPU."""
    return (folder / JOURNAL_FILE).exists() or (folder / LOCK_FILE).exists()


def bundle_checksums(folder: Path) -> dict[str, str]:
    """The SHA-256 of each file of the bundle in `folder`, by its path there; none if it is none."""
    try:
        if (folder / MANIFEST_FILE).is_file():
            manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
            if "tiletune_version" in manifest and "format_version" in manifest:
                return dict(manifest["sha256"].items())
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError):
        pass
    return {}


def _is_unmarked_export(path: Path, table: pa.Table) -> bool:
    """Whether an unmarked table is an export of release 0.1, and not all that is left of a run.

    Under the name of a run's table it must be in the default place, or be covered by `table`.
    """
    folder = path.resolve().parent
    if path.name not in RUN_FILES:
        return True
    if folder.name == EXPORT_FOLDER and is_run_folder(folder.parent):
        return True
    old, key = read_table(path), ENVIRONMENT_KEY.encode()
    return (
        old.schema.metadata.get(key) == table.schema.metadata.get(key)
        and old.column_names[-1] == table.column_names[-1]
        and _problems(old) <= _problems(table)
    )


def _problems(table: pa.Table) -> set[Problem]:
    return set(map(Problem.from_row, table.to_pylist()))


def _write(path: Path, content: bytes) -> None:
    real = Path(os.path.realpath(path))  # a link stays a link
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        remove_drafts(real.parent)
        replace_file(real, content)
    except OSError as error:
        raise TiletuneError(f"cannot write {path}: {error.strerror}; use another --out") from None
