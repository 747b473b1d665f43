"""Lists of shapes in Parquet, a run's own tables among them."""

from collections.abc import Iterator
from typing import Any

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs.columns import Columns, gives_sizes
from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.records import read_record
from tiletune.inputs.source import Source
from tiletune.inputs.values import label

NAME = "a list of shapes"

_BATCH_ROWS = 1024


def recognises(source: Source) -> bool:
    return source.content.startswith(b"PAR1")


def read(source: Source) -> Iterator[Entry | Skip]:
    for number, record in enumerate(_records(source), 1):
        yield read_record(source, f"row {number}", record)


def _records(source: Source) -> Iterator[dict[str, Any]]:
    import pyarrow as pa  # slow to load, and no other format needs it
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(source.content))
        metadata, headings = file.metadata, file.schema_arrow.names
        limits.require_within(metadata.num_rows, limits.ROWS, "rows")
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        unpacked_bytes = sum(group.total_byte_size for group in groups)
        limits.require_within(unpacked_bytes, limits.FILE_BYTES, "bytes once it is unpacked")
        columns = Columns(source, headings)
        if not gives_sizes(columns.positions):
            raise TiletuneError("the table has no columns m, n and k; give its sizes those names")
        for batch in file.iter_batches(_BATCH_ROWS):
            for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                yield columns.record([_text(cell) for cell in cells])
        columns.note_unread()
    except (pa.ArrowException, OSError, ValueError) as error:
        raise TiletuneError(
            f"the Parquet file is damaged ({label(error)}); write it again"
        ) from None


def _text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
