"""Results for several GPU models: the folders of a merged run, and tables that list them all."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import (
    ENVIRONMENT_KEY,
    JOURNAL_FILE,
    MEASURED_TABLES,
    VERSION_KEY,
)

GPUS_FOLDER = "by-gpu"  # holds an ordinary run's folder for each GPU model and target
FLEET_FORMAT = 2  # of such tables and bundles: release 0.1.0 would rank all their rows together


class Gpu(NamedTuple):
    """The GPU model that timed some kernels, or None if none did, and their target."""

    device: str | None
    arch: str

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        """That of a table's row, or of a study's environment."""
        return cls(row.get("device"), row.get("arch", ""))

    def __str__(self) -> str:
        return f"{self.device or 'no GPU'} ({self.arch})"


def gpu_folders(folder: Path) -> list[Path]:
    """The run of each GPU in a folder that was merged from several; none for any other path."""
    if (folder / JOURNAL_FILE).exists():
        return []
    return sorted(path.parent for path in folder.glob(f"{GPUS_FOLDER}/*/{JOURNAL_FILE}"))


def each_gpu(path: Path) -> list[Path]:
    """For a merged folder or one of its tables, the same of each GPU; else `path` alone."""
    if path.name in MEASURED_TABLES and not path.is_dir():
        return [folder / path.name for folder in gpu_folders(path.parent)] or [path]
    return gpu_folders(path) or [path]


def require_unmerged(folder: Path) -> None:
    """Refuse a folder of several GPUs, for work that needs one GPU's times."""
    if folders := gpu_folders(folder):
        raise TiletuneError(
            f"{folder} holds the runs of several GPUs, and this needs one; give "
            f"{' or '.join(map(str, folders))}"
        )


def require_one_gpu(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    """Refuse a table whose times must not be ranked together."""
    if len(gpus := dict.fromkeys(map(Gpu.of, rows))) > 1:
        raise TiletuneError(
            f"{path} has rows of {' and '.join(map(str, gpus))}; give the folder of their run"
        )


def join_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """The rows of all the tables. The environment keeps the values that they have in common."""
    if len(tables) == 1:
        return tables[0]
    fields = [pa.field(name, _column_type(name, tables)) for name in _column_names(tables)]
    metadata = {key.decode(): value.decode() for key, value in tables[0].schema.metadata.items()}
    environments = [json.loads(t.schema.metadata[ENVIRONMENT_KEY.encode()]) for t in tables]
    common = {k: v for k, v in environments[0].items() if all(e.get(k) == v for e in environments)}
    versions = [int(table.schema.metadata[VERSION_KEY.encode()]) for table in tables]
    if len(set(map(Gpu.of, environments))) > 1:
        versions.append(FLEET_FORMAT)
    metadata |= {VERSION_KEY: str(max(versions)), ENVIRONMENT_KEY: json.dumps(common)}
    schema = pa.schema(fields, metadata=metadata)

    def widened(table: pa.Table) -> pa.Table:
        have, nulls = table.column_names, pa.nulls(len(table))
        columns = [(table[f.name] if f.name in have else nulls).cast(f.type) for f in fields]
        return pa.Table.from_arrays(columns, schema=schema)

    return pa.concat_tables(map(widened, tables))


def _column_names(tables: Sequence[pa.Table]) -> list[str]:
    """The problem's columns, every family's axes, then the results. Releases only add columns."""
    groups: tuple[list[list[str]], ...] = ([], [], [])
    for names in (table.column_names for table in tables):
        first, last = names.index("family") + 1, names.index("config")
        parts = names[:first], names[first:last], names[last:]
        for group, part in zip(groups, parts, strict=True):
            group.append(part)
    ordered = (part for group in groups for part in sorted(group, key=len, reverse=True))
    return list(dict.fromkeys(name for part in ordered for name in part))


def _column_type(name: str, tables: Sequence[pa.Table]) -> pa.DataType:
    """An axis whose values are of several types is text, as in one run's table."""
    columns = [table[name] for table in tables if name in table.column_names]
    types = {each.type for each in columns if each.null_count < len(each)} or {columns[0].type}
    return types.pop() if len(types) == 1 else pa.string()
