"""Lists of shapes in JSON and JSON Lines: by row or by column, bare or inside a wrapper."""

from collections.abc import Iterator
from typing import Any

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs.columns import choose_columns, find_columns, gives_sizes
from tiletune.inputs.entry import Entry
from tiletune.inputs.records import Record, read_record
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import is_number, key, label, shown

NAME = "a list of shapes"

_NESTED = (dict, list)


def recognises(source: Source) -> bool:
    return source.json is not None


def read(source: Source) -> Iterator[Entry]:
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
        return value[:1].isdigit() and value.lower().count("x") == 2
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
    return _is_row(value) or named_sizes or any(map(_holds_shapes, value.values()))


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
            values, columns = list(value.values()), choose_columns(source, list(value))
            rows = _by_row({column: values[at] for column, at in columns.items()})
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
    named_sizes = all(map(_is_size, wrapper.values()))
    settings = {name: x for name, x in wrapper.items() if not isinstance(x, _NESTED)}
    values = list(settings.values())
    inherited = {column: values[at] for column, at in find_columns(settings).items()}
    for column in ("weight", "shape", "sizes"):  # a wrapper's `count` or `size` is its length
        inherited.pop(column, None)
    for name, inner in wrapper.items():
        if named_sizes or _holds_shapes(inner):
            single = (_is_row(inner) or _is_size(inner)) and not key(name).isdigit()
            known = {**outer, **inherited, **({"name": name} if single else {})}
            yield from _walk(source, inner, f"{place} {label(name)}".strip(), known)
        elif isinstance(inner, _NESTED):
            source.note(f"{label(name)} is not read, since it holds no shape")


def _by_row(record: dict[str, Any]) -> list[dict[str, Any]]:
    """If m, n or k is a list, the object holds columns, and a single value goes to every row."""
    if not any(isinstance(record.get(name), _NESTED) for name in "mnk"):
        return [record]
    columns = {
        name: value if isinstance(value, dict) else dict(enumerate(value))
        for name, value in record.items()
        if isinstance(value, _NESTED)
    }
    first, *others = columns.values()
    if any(other.keys() != first.keys() for other in others):
        raise TiletuneError(f"{', '.join(columns)} differ in length; give each a value a row")
    limits.require_within(len(first), limits.ROWS, "rows")
    return [record | {name: column[at] for name, column in columns.items()} for at in first]
