"""Lists of shapes in CSV and its relatives."""

import re
from collections.abc import Iterator
from dataclasses import replace

from tiletune.inputs import delimited
from tiletune.inputs.columns import SIZE_COLUMNS, choose_columns, find_columns, gives_sizes
from tiletune.inputs.entry import Entry
from tiletune.inputs.records import read_record
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import decimal_mark, is_missing, is_number, key

NAME = "a list of shapes"

_SUMMARIES = {"total", "totals", "subtotal", "grandtotal", "sum", "mean", "average"}
_WHOLE_COLUMNS = ("m", "n", "k", "batch", "groups")


def recognises(source: Source) -> bool:
    return delimited.find_header(source.head, _score) is not None


def read(source: Source) -> Iterator[Entry]:
    header = delimited.find_header(source.head, _score)
    assert header is not None
    with located(f"line {header.line}"):
        columns = choose_columns(source, header.headings)
    mark = _decimal_mark(source, header, columns)
    known: dict[tuple[tuple[str, str], ...], Entry] = {}
    for number, cells in delimited.rows(source.lines, header.separator, header.line):
        place = f"line {number}"
        record = {name: cells[at] if at < len(cells) else "" for name, at in columns.items()}
        sizes = [record[name] for name in SIZE_COLUMNS if not is_missing(record.get(name))]
        numeric = any(re.search(r"\d", size) for size in sizes)
        if not numeric and _score(cells) >= _score(header.headings):  # tables were joined
            header = replace(header, line=number, headings=cells)
            with located(place):
                columns = choose_columns(source, cells)
        elif _is_remark(cells, sizes, "name" in columns):
            source.note(f"{place} is not read, since it holds no shape")
        else:
            delimited.require_width(number, cells, header)
            if (content := tuple(record.items())) not in known:
                known[content] = read_record(source, place, record, mark)
            yield replace(known[content], place=place)


def _score(headings: list[str]) -> int:
    columns = find_columns(headings)
    if not gives_sizes(columns):
        return 0
    if extents := len(columns.keys() & {"m", "n", "k"}) // 2:
        return extents + len(columns.keys() & {"m", "n", "k"})
    return int(not any(" " in h for h in headings) or len(columns) > 1 or len(headings) == 1)


def _is_remark(cells: list[str], sizes: list[str], named: bool) -> bool:
    """Whether a row is a section's title, a footnote, a line of units or a total."""
    filled = [cell for cell in cells if cell]
    if key(filled[0]) in _SUMMARIES and not (named and len(sizes) >= 3):
        return True
    if any(size[0].isdigit() or is_number(size) for size in sizes):
        return False
    if not sizes:
        return True
    return not re.search(r"\d\s*[,;|\tx]\s*\d", filled[0]) and (
        len(filled) == 1 or not any(map(is_number, filled))
    )


def _decimal_mark(source: Source, header: delimited.Header, columns: dict[str, int]) -> str | None:
    if header.separator == ",":
        return "."
    counted = {columns[name] for name in _WHOLE_COLUMNS if name in columns}
    wholes: set[str] = set()
    others: set[str] = set()
    for _, cells in delimited.rows(source.lines, header.separator, header.line):
        for at, cell in enumerate(cells):
            if "." in cell or "," in cell:
                (wholes if at in counted else others).add(cell)
    return decimal_mark(wholes, ()) or decimal_mark((), others)
