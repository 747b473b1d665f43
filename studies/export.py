"""A table in the formats that other tools read."""

import json
from collections.abc import Callable

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet


def _parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink, compression="zstd")
    return bytes(sink.getvalue())


def _csv(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, sink)
    return bytes(sink.getvalue())


def _json(table: pa.Table) -> bytes:
    return json.dumps(table.to_pylist(), indent=1).encode() + b"\n"


ENCODERS: dict[str, Callable[[pa.Table], bytes]] = {"parquet": _parquet, "csv": _csv, "json": _json}
