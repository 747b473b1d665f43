"""Recognising a file by its content."""

import re
from collections.abc import Iterator
from typing import Protocol

from tiletune.errors import TiletuneError
from tiletune.inputs import (
    csv_list,
    cublaslt,
    cutlass_grouped,
    cutlass_heuristics,
    cutlass_profiler,
    json_list,
    model,
    parquet_list,
    tunableop,
)
from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.model.linear import Sharding
from tiletune.inputs.source import Source

_BARE_NUMBERS = re.compile(r"""[\s"(\[]*+\d++(?:[\s",;|]++\d++){2}""")


class Format(Protocol):
    """A module that reads one format."""

    NAME: str

    def recognises(self, source: Source) -> bool: ...

    def read(self, source: Source) -> Iterator[Entry | Skip]: ...


# The particular comes before the general. A log may begin with anything, JSON included.
_BEFORE_MODELS: tuple[Format, ...] = (parquet_list, cublaslt)
_AFTER_MODELS: tuple[Format, ...] = (
    cutlass_heuristics,
    json_list,
    cutlass_profiler,
    tunableop,
    csv_list,
    cutlass_grouped,
)


def read_entries(
    source: Source, sharding: Sharding, has_tokens: bool
) -> tuple[str, Iterator[Entry | Skip]]:
    """What the file is, and what it lists."""
    found = next((each for each in _BEFORE_MODELS if each.recognises(source)), None)
    if found is None and model.recognises(source):
        return model.NAME, model.read(source, sharding)
    found = found or next((each for each in _AFTER_MODELS if each.recognises(source)), None)
    if found is None:
        raise _unrecognised(source)
    if sharding != Sharding():
        source.note("--tp and --ep divide a model, and leave these shapes as they are")
    entries = found.read(source)
    return found.NAME, entries if has_tokens else map(_require_m, entries)


def _require_m(entry: Entry | Skip) -> Entry | Skip:
    if isinstance(entry, Entry) and entry.per_token:
        raise TiletuneError(f"{entry.place}: there is no m; add it, or give it with --tokens")
    return entry


def _unrecognised(source: Source) -> TiletuneError:
    for number, line in enumerate(source.head, 1):
        if _BARE_NUMBERS.match(line):
            return TiletuneError(
                f"line {number}: no heading says which of these numbers are m, n and k, and tools "
                f"differ in their order; put a line such as m,n,k above them"
            )
    return TiletuneError(
        "the format is not recognised; give a model's config.json, a CSV, JSON or Parquet list "
        "with m, n and k, a TunableOp file, a cuBLASLt log, or one of CUTLASS's files"
    )
