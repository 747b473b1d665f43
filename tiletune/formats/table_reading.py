"""Reads and checks the Parquet tables that tiletune wrote."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import (
    TABLE_FORMAT,
    VERSION_KEY,
    axis_column,
    axis_columns,
    require_known_format,
)
from tiletune.space.problem import Problem

_WINNER_COLUMNS = {
    *("problem", "m", "n", "k", "dtype", "layout", "arch", "config", "kernel", "kernel_hash"),
    *("target_hash", "measured", "time_us", "device", "baseline", "baseline_faster"),
}


def read_table(path: Path) -> pa.Table:
    """Any table that tiletune wrote, with its checksums and its format version checked."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read()
        table.validate(full=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise TiletuneError(
            f"{path} is no readable Parquet file ({str(error).splitlines()[0]}); "
            f"`tune replay` on its run's folder rebuilds it"
        ) from None
    version = (table.schema.metadata or {}).get(VERSION_KEY.encode())
    if version is None:
        raise TiletuneError(f"{path} has no {VERSION_KEY}; give a table that tiletune wrote")
    require_known_format(version.decode(errors="replace"), path, TABLE_FORMAT)
    return _with_todays_axis_columns(table)


def _with_todays_axis_columns(table: pa.Table) -> pa.Table:
    """Keeps an axis in a table of release 0.1.0 from being read as a later column of that name."""
    names = table.column_names
    if not {"family", "config"} <= {*names}:
        return table
    renamed = {name: axis_column(name) for name in axis_columns(names)}
    migrated = table.rename_columns([renamed.get(name, name) for name in names])
    return migrated.replace_schema_metadata(table.schema.metadata)


def read_winners(path: Path) -> pa.Table:
    """A `best.parquet` whose every row is a possible problem."""
    table = read_table(path)
    if "status" in table.column_names:
        raise TiletuneError(f"{path} is a table of trials; load the best.parquet beside it")
    try:
        if missing := _WINNER_COLUMNS - set(table.column_names):
            raise TiletuneError(f"it has no column {min(missing)}")
        for row in table.to_pylist():
            Problem.from_row(row)
    except (TiletuneError, TypeError, ValueError, RecursionError) as error:
        raise TiletuneError(
            f"{path} is damaged ({error}); `tune replay` on its run's folder rebuilds it"
        ) from None
    return table
