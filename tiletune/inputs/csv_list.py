"""Lists of shapes in CSV and its relatives."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise

from tiletune.inputs import delimited
from tiletune.inputs.columns import SIZE_COLUMNS, Columns, find_columns, gives_sizes
from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.records import read_record
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import is_missing, is_number

NAME = "a list of shapes"

_INDEXED = re.compile(r"\d+\s+\d+\s*x", re.I)


def recognises(source: Source) -> bool:
    return _find_header(source) is not None


def read(source: Source) -> Iterator[Entry | Skip]:
    header = _find_header(source)
    assert header is not None
    with located(f"line {header.line}"):
        columns = Columns(source, header.headings)
    mark = delimited.find_mark(source.lines, header, columns.positions)
    known: dict[tuple[tuple[str, str], ...], Entry | Skip] = {}
    widths: set[int] = set()
    for (number, cells), following in pairwise(
        chain(delimited.rows(source.lines, header.separator, header.line), [(0, [])])
    ):
        place = f"line {number}"
        under = (columns.positions.get(name, len(cells)) for name in SIZE_COLUMNS)
        sizes = [cells[at] for at in under if at < len(cells) and not is_missing(cells[at])]
        numeric = any(re.search(r"\d", size) for size in sizes)
        if not numeric and _score(cells) >= _score(header.headings):  # tables were joined
            header, widths = replace(header, line=number, headings=cells), set()
            columns.note_unread()
            with located(place):
                columns = Columns(source, cells)
        elif _is_remark(cells, sizes):
            source.note(f"{place} is not read, since it holds no shape")
        else:
            delimited.require_width(number, cells, header)
            with located(place):
                record = columns.record(cells)
            if (content := tuple(record.items())) not in known:
                known[content] = read_record(source, place, record, mark)
            ended = number < len(source.lines)
            if not following[1] and _is_cut(len(cells), len(header.headings), widths, ended):
                yield Skip(place, "the row is cut short; if it is whole, add its empty cells")
            else:
                yield replace(known[content], place=place)
            widths.add(len(cells))
    columns.note_unread()


def _is_cut(width: int, headings: int, widths_above: set[int], ended: bool) -> bool:
    """Whether the last row broke off. Rows may leave out empty cells, so those above decide."""
    if ended:
        return width < headings <= min(widths_above, default=0)
    return width < min(headings, max(widths_above, default=headings))


def _find_header(source: Source) -> delimited.Header | None:
    header = delimited.find_header(source.head, _score)
    if header is None or _score(header.headings) > 1:
        return header
    # A lone `shapes` or `sizes` may be only the title of a grouped problem's file.
    columns = find_columns(header.headings)
    _, cells = next(delimited.rows(source.lines, header.separator, header.line), (0, []))
    is_title = (
        source.lines[header.line - 1].lstrip().startswith(("#", "//"))
        or len(cells) <= max(columns.values())
        or (header.separator == " " and len(columns) < len(header.headings))
        or (len(cells) == 1 and (len(header.headings) > 1 or _INDEXED.match(cells[0])))
        or (len(cells) == 1 and "sizes" in columns and "[" not in cells[0])
    )
    return None if is_title else header


def _score(headings: list[str]) -> int:
    columns = find_columns(headings)
    return max(1, len(columns.keys() & {"m", "n", "k"})) if gives_sizes(columns) else 0


def _is_remark(cells: list[str], sizes: list[str]) -> bool:
    """Whether a row is a section's title, a footnote, a line of units or a total."""
    filled = [cell for cell in cells if cell]
    if delimited.is_summary(cells):
        return True
    if any(size[0].isdigit() or is_number(size) for size in sizes):
        return False
    if not sizes:
        return True
    return not re.search(r"\d\s*[,;|\tx]\s*\d", filled[0]) and (
        len(filled) == 1 or not any(map(is_number, filled))
    )
