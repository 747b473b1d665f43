"""Lists of shapes in JSON and JSON Lines: by row or by column, bare or inside a wrapper."""

import re
from collections.abc import Container, Iterator
from typing import Any

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs.columns import Columns, find_columns, gives_sizes
from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.precision import is_only_a_type
from tiletune.inputs.records import Record, read_record
from tiletune.inputs.routines import parse_routine
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import is_number, key, label, shown

NAME = "a list of shapes"

_NESTED = (dict, list)
_MOST_WORDS = 16
_SIZES = re.compile(r"[\s(\[]*+\d[\d\s,._]*+(?:[x\u00d7*][\d\s,._]++)++[\s)\]]*+", re.I)
_TUPLE = re.compile(r"[\s(\[]*+\d++(?:[\s,;]++\d++){2}[\s)\]]*+")


def recognises(source: Source) -> bool:
    return source.json is not None


def read(source: Source) -> Iterator[Entry | Skip]:
    for place, record in records(source):
        yield read_record(source, place, record)


def records(source: Source) -> Iterator[tuple[str, Record]]:
    """Each row, with its place, under the names in `columns`."""
    if not _holds_shapes(source.json):
        raise TiletuneError(
            "the JSON is neither a model's configuration, which has hidden_size, nor a list of "
            'shapes; write a list like [{"m": 16, "n": 4096, "k": 4096}]'
        )
    for count, found in enumerate(_walk(source, source.json, "", {}), 1):
        limits.require_within(count, limits.ROWS, "rows")
        yield found


def _is_size(value: Any) -> bool:
    if isinstance(value, str):
        factors = len(re.split(r"[xX\u00d7*]", value)) if _SIZES.fullmatch(value) else 0
        return factors == 3 or _TUPLE.fullmatch(value) is not None
    return isinstance(value, list) and len(value) == 3 and all(map(is_number, value))


def _is_row(value: Any) -> bool:
    if not isinstance(value, dict) or not gives_sizes(columns := find_columns(value)):
        return False
    if columns.keys() & {"m", "n", "k"}:
        return True
    if "shape" in columns:  # under `shapes` there may be a whole list
        return _is_size(list(value.values())[columns["shape"]])
    return "problem" in columns or "groups" in columns


def _is_split(value: dict[str, Any]) -> bool:
    """Whether it has the headings apart from the rows, as pandas's `split` does."""
    return isinstance(value.get("columns"), list) and isinstance(value.get("data"), list)


def _holds_shapes(value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_size(item) or _holds_shapes(item) for item in value)
    if not isinstance(value, dict):
        return False
    if _is_split(value):
        return gives_sizes(find_columns(map(str, value["columns"])))
    named_sizes = bool(value) and all(map(_is_size, value.values()))
    written_out = any(isinstance(inner, str) and _is_size(inner) for inner in value.values())
    return _is_row(value) or named_sizes or written_out or any(map(_holds_shapes, value.values()))


def _walk(source: Source, value: Any, place: str, outer: Record) -> Iterator[tuple[str, Record]]:
    """What a wrapper says, such as a dtype, holds for the rows inside it."""
    if _is_size(value):
        if isinstance(value, list):
            source.note("three bare numbers are read as m, n and k")
        yield place, {**outer, "shape": value}
    elif isinstance(value, list):
        for number, item in enumerate(value, 1):
            if item not in (None, {}, []):
                yield from _walk(source, item, f"{place} entry {number}".strip(), outer)
    elif _is_row(value):
        with located(place or "the object"):
            nested = {
                name: inner
                for name, inner in value.items()
                if not _is_column(name) and isinstance(inner, list) and any(map(_is_row, inner))
            }
            rows = [_record(source, row) for row in _by_row(_without(value, nested))]
        for name in nested:
            source.skip(f"{place} {label(name)}".strip(), "it lies inside another shape")
        for number, row in enumerate(rows, 1):
            inner = f"{place} entry {number}".strip() if len(rows) > 1 or not place else place
            yield inner, {**outer, **row}
    elif _holds_shapes(value):
        yield from _unwrap(source, value, place, outer)
    else:
        raise TiletuneError(f"{place}: {shown(value)} is not a shape; give it m, n and k")


def _unwrap(
    source: Source, wrapper: dict[str, Any], place: str, outer: Record
) -> Iterator[tuple[str, Record]]:
    if _is_split(wrapper):
        names, data = list(map(str, wrapper["columns"])), wrapper["data"]
        data = [dict(zip(names, r, strict=False)) if isinstance(r, list) else r for r in data]
        yield from _walk(source, data, place, outer)
        return
    lists = [name for name, x in wrapper.items() if isinstance(x, list) and _holds_shapes(x)]
    rows = {name: x for name, x in wrapper.items() if _holds_shapes(x)}
    for name, inner in _without(wrapper, rows).items():
        if _is_size(inner) and not lists:
            rows[name] = inner
        elif _may_be_a_shape(name, inner):
            source.skip(f"{place} {label(name)}".strip(), "it is not clear that this is a shape")
    with located(place or "the object"):
        inherited = _record(source, _without(wrapper, rows))
    for column in ("weight", "shape", "sizes"):  # a wrapper's `count` or `size` is its length
        inherited.pop(column, None)
    for name in filter(rows.__contains__, wrapper):
        single = (_is_row(rows[name]) or _is_size(rows[name])) and not key(name).isdigit()
        known = {**outer, **inherited, **({"name": name} if single else {})}
        if is_only_a_type(name):  # as in {"fp16": [...], "fp8": [...]}
            known["dtype"] = name
        elif parse_routine(name) and key(name) != "gemm":
            known["problem"] = name
        yield from _walk(source, rows[name], f"{place} {label(name)}".strip(), known)


def _is_column(name: str) -> bool:
    """Whether a key that holds an object or a list is a column. Such a `b` is no batch."""
    return key(name) != "b" and bool(find_columns([name]))


def _without(items: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in items.items() if name not in names}


def _may_be_a_shape(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return _is_size(value) or _SIZES.fullmatch(value) is not None
    items = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(items, list) or "version" in key(name) or _is_column(name):
        return False
    return sum(map(is_number, items)) >= 2 or any(_may_be_a_shape("", item) for item in items)


def _record(source: Source, items: dict[str, Any]) -> dict[str, Any]:
    """An object's columns. Those of an object inside it, such as `"defaults": {...}`, count too."""
    flat = dict(items)
    for name, inner in items.items():
        if _is_column(name) or not isinstance(inner, _NESTED):
            continue
        del flat[name]
        if isinstance(inner, dict):
            flat |= {f"{name} {each}": value for each, value in inner.items()}
        else:
            words = [each for each in inner if isinstance(each, str)] or [""]
            flat |= {name + " " * at: word for at, word in enumerate(words[:_MOST_WORDS])}
    columns = Columns(source, list(flat))
    record = columns.record(list(flat.values()))
    columns.note_unread()
    return record


def _by_row(items: dict[str, Any]) -> list[dict[str, Any]]:
    """If m, n or k is a list, the object holds columns, and a single value goes to every row."""
    values, positions = list(items.values()), find_columns(items)
    sizes = [values[positions[name]] for name in "mnk" if name in positions]
    if not any(isinstance(size, _NESTED) for size in sizes):
        return [items]
    columns = {
        name: value if isinstance(value, dict) else dict(enumerate(value))
        for name, value in items.items()
        if isinstance(value, _NESTED)
    }
    known = [name for at, name in enumerate(items) if at in positions.values() and name in columns]
    first = columns[known[0]]
    if any(columns[name].keys() != first.keys() for name in known):
        raise TiletuneError(f"{label(', '.join(known))} differ in length; give each a value a row")
    limits.require_within(len(first), limits.ROWS, "rows")
    columns = {name: column for name, column in columns.items() if column.keys() == first.keys()}
    return [items | {name: column[at] for name, column in columns.items()} for at in first]
