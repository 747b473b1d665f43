"""Tables in text: any common separator, with titles, comments and empty rows among them."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tiletune.errors import TiletuneError
from tiletune.inputs.values import decimal_mark, key

SEPARATORS = ",;\t| "

_COMMENT = re.compile(r'[\s"]*+(//|#(?!N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!))')
_SUMMARIES = {"total", "totals", "subtotal", "grandtotal", "sum", "mean", "average"}
_RULE = re.compile(r"[\s,;|:+=_\-\u2500-\u257f]*+")


@dataclass(frozen=True)
class Header:
    """The line of headings. `line` counts from 1."""

    line: int
    separator: str
    headings: list[str]


def split(line: str, separator: str) -> list[str]:
    """One line's cells. It never fails, so it can be tried on text that is no table."""
    try:
        cells = next(
            csv.reader([_tidy(line, separator)], delimiter=separator, skipinitialspace=True), []
        )
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def find_header(lines: Sequence[str], score: Callable[[list[str]], int]) -> Header | None:
    """The line above the numbers whose cells score highest, and above 0.

    A title such as `Shapes by M, N, K` scores too, so the search goes on until numbers begin.
    """
    best, highest = None, 1
    for number, line in enumerate(lines, 1):
        bare = line[:20_000].lstrip("#/ ") if _COMMENT.match(line) else line[:20_000]
        options = [Header(number, each, split(bare, each)) for each in SEPARATORS]
        header = max(options, key=lambda option: score(option.headings))
        if (points := score(header.headings)) >= highest:
            best, highest = header, points
        elif best and not _COMMENT.match(line):
            cells = split(line, best.separator)
            if len(cells) >= len(best.headings) and any(c[:1].isdigit() for c in cells):
                break
    return best


def rows(lines: Sequence[str], separator: str, after: int) -> Iterator[tuple[int, list[str]]]:
    """The line number and the cells of each row that holds something, below line `after`."""
    kept = (
        "\n" if _COMMENT.match(line) or _RULE.fullmatch(line) else _tidy(line, separator) + "\n"
        for line in lines[after:]
    )
    reader = csv.reader(kept, delimiter=separator, strict=True, skipinitialspace=True)
    number = after + 1
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield number, stripped
            number = after + reader.line_num + 1
    except csv.Error as error:
        raise TiletuneError(
            f"line {number}: the row cannot be split ({error}); check its quotation marks"
        ) from None


def find_mark(lines: Sequence[str], header: Header, columns: Mapping[str, int]) -> str | None:
    """The table's decimal mark, if its separator or its numbers tell."""
    if header.separator == ",":
        return "."
    counted = {columns[name] for name in ("m", "n", "k", "batch", "groups") if name in columns}
    wholes: set[str] = set()
    others: set[str] = set()
    for _, cells in rows(lines, header.separator, header.line):
        for at, cell in enumerate(cells):
            if "." in cell or "," in cell:
                (wholes if at in counted else others).add(cell)
    return decimal_mark(wholes, integral=True) or decimal_mark(others, integral=False)


def is_summary(cells: list[str]) -> bool:
    """Whether a row that holds something is a spreadsheet's total or average."""
    return key(next(filter(None, cells))) in _SUMMARIES


def require_width(number: int, cells: list[str], header: Header) -> None:
    """Refuse a row whose cells may have slipped out from under their headings."""
    width = len(header.headings)
    while width > 1 and not header.headings[width - 1]:
        width -= 1
    spilt = any(cells[len(header.headings) :]) or any(c.isdigit() for c in cells[width:])
    if spilt or (header.separator == " " and len(cells) < width):
        raise TiletuneError(
            f"line {number}: there are {len(cells)} cells under {width} headings; give a cell "
            f'for each, and put one that holds the separator in quotes, as in "4,096"'
        )


def _tidy(line: str, separator: str) -> str:
    if '"' not in line:
        line = re.split(r"(?<=\w)\s++#\s", line, maxsplit=1)[0]
    if separator == " ":
        return " ".join(line.split())
    return re.sub(rf'" ++(?=[{separator}]|$)', '"', line)
