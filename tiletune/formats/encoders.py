"""A table in the formats that other tools read."""

import json
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet

# What makes a spreadsheet evaluate a cell, quoted or not. Some take the full-width signs too.
_FORMULA_START = r"^([\t\r\n]|[\s\p{Z}]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"


def _parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink, compression="zstd", write_page_checksum=True)
    return bytes(sink.getvalue())


def _csv(table: pa.Table) -> bytes:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    for index, field in enumerate(table.schema):
        if pa.types.is_string(field.type) or pa.types.is_large_string(field.type):
            text = pyarrow.compute.replace_substring_regex(table[index], _FORMULA_START, r"'\1")
            table = table.set_column(index, field, text)
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(table, sink)
    return bytes(sink.getvalue())


def _json(table: pa.Table) -> bytes:
    return json.dumps(table.to_pylist(), indent=1).encode() + b"\n"


ENCODERS: dict[str, Callable[[pa.Table], bytes]] = {"parquet": _parquet, "csv": _csv, "json": _json}
