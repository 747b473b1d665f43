"""Numbers, flags and names as people and spreadsheets write them."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from tiletune.errors import TiletuneError

_MISSING = {"", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
_TRUTH = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "on"), True)
_TRUTH |= dict.fromkeys(("0", "0.0", "false", "f", "no", "n", "off"), False)
_LARGEST = 2**53  # up to here a float holds every whole number
_NUMBERS = {  # by decimal mark
    mark: re.compile(
        rf"([+-]?(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{other} _'\u2019][0-9]{{3}})+))"
        rf"(?:[{mark}]([0-9]*))?(e[+-]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}


def shown(value: object) -> str:
    """A value from a file, short and printable enough for a message."""
    return reprlib.repr(value)


def plain(value: object) -> str:
    """Lower-case text, without the spaces and the quoting that a spreadsheet may add."""
    return unicodedata.normalize("NFKC", str(value)).strip().lstrip("=").strip("'\"` ").lower()


@lru_cache(maxsize=1024)
def key(name: str) -> str:
    """A column's or key's name, so that `Batch Count (x)` and `batchCount` are the same."""
    return re.sub(r"[\W_]", "", re.sub(r"(?<=\w)\s*[(\[].*", "", plain(name[:200])))


def is_missing(value: object) -> bool:
    if isinstance(value, str):
        return plain(value) in _MISSING
    return value is None or value != value  # NaN


def label(value: object) -> str:
    """A name that is safe to print."""
    return " ".join("".join(c if c.isprintable() else " " for c in str(value)[:100]).split())


def flag(value: object, what: str) -> bool:
    if plain(value) not in _TRUTH:
        raise TiletuneError(f"{what} is {shown(value)}; write true or false")
    return _TRUTH[plain(value)]


def real(value: object, what: str, mark: str | None = ".") -> float:
    """A number, written with the decimal `mark`, or with the other one if it must be."""
    return _only(_readings(value, mark), value, what, "a number")


def whole(value: object, what: str, mark: str | None = ".", least: int = 1) -> int:
    """As `real`. If the mark is not known, a reading with a fraction is ruled out."""
    found = {x for x in _readings(value, mark) if x.is_integer() and x >= least}
    return int(_only(found, value, what, f"a whole number, {least} or more"))


def is_number(value: object) -> bool:
    return bool(_readings(value, None))


def decimal_mark(cells: Iterable[str], integral: bool) -> str | None:
    """The mark that the cells prove, or None. `integral` says that they are whole numbers."""
    votes: set[str] = set()
    for cell in cells:
        marks = [mark for mark, x in _by_mark(cell).items() if x.is_integer() or not integral]
        votes.update(marks if len(marks) == 1 else ())
    return votes.pop() if len(votes) == 1 else None


def _by_mark(value: object) -> dict[str, float]:
    text, found = plain(value).replace("\u2212", "-"), {}
    for mark, pattern in _NUMBERS.items():
        if parts := pattern.fullmatch(text):
            digits = re.sub(r"[^0-9+-]", "", parts[1])
            if digits.strip("+-") or parts[2]:
                found[mark] = float(f"{digits}.{parts[2] or 0}{parts[3] or ''}")
    return {mark: number for mark, number in found.items() if abs(number) <= _LARGEST}


def _readings(value: object, mark: str | None) -> set[float]:
    found = _by_mark(value)
    return {found[mark]} if mark is not None and mark in found else set(found.values())


def _only(found: set[float], value: object, what: str, needed: str) -> float:
    if len(found) > 1:
        raise TiletuneError(
            f"{what} is {shown(value)}, which may be {min(found):g} or {max(found):.0f}; write it "
            f"without a thousands separator or needless decimals"
        )
    if not found:
        written = "missing" if is_missing(value) else shown(value)
        raise TiletuneError(f"{what} is {written}; it must be {needed}")
    return found.pop()
