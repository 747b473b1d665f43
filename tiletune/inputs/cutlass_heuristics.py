"""The problem lists that CUTLASS's kernel heuristics take: a JSON list with its own defaults."""

from collections.abc import Iterator

from tiletune.inputs import json_list
from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.records import read_record
from tiletune.inputs.source import Source
from tiletune.inputs.values import key, label, plain

NAME = "a CUTLASS heuristics file"

_REQUIRED = {"dtypea", "dtypeb", "dtyped", "layout"}
_DEFAULTS = {"fast_accum": True, "scales": "tensor"}


def recognises(source: Source) -> bool:
    rows = source.json if isinstance(source.json, list) else [source.json]
    return any(isinstance(row, dict) and set(map(key, row)) >= _REQUIRED for row in rows[:10])


def read(source: Source) -> Iterator[Entry | Skip]:
    for place, record in json_list.records(source):
        if plain(operation := record.get("problem") or "gemm") == "gemm":
            yield read_record(source, place, {**_DEFAULTS, **record})
        else:
            yield Skip(place, f"{label(operation)} is not a product that tiletune tunes")
