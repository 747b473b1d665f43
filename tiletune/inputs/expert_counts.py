"""Recorded counts of the rows that each expert received, and fitting them to a problem."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs import delimited
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import is_missing, is_number, key, plain, shown, whole
from tiletune.space.problem import ROUTINGS, Problem

Counts = tuple[int, ...]

_EXPERT = re.compile(r"(?:logical|global|local)?expert(?:s|ids?|idx|index|no|num|number)?")
_COUNT = ("count", "counts", "tokens", "numtokens", "tokencount", "rows", "load")
_RECORD = re.compile(r"(?:moe)?(?:layer|step|batch|iter|iteration)(?:s|ids?|idx|index|name|no)?")
_LABEL = re.compile(rf"{_RECORD.pattern}|ranks?|index|name|total|sum|")
_LISTS = ("logicalcount", "expertcounts", "counts", "tokensperexpert", "data")


class ExpertCounts:
    """A file's records: one for each layer or step."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with located(path):
            source = Source(path)
            found = _from_text(source) if source.json is None else _from_json(source.json)
            self._records = [counts for counts in found if any(counts)]  # dense layers have none
            if not self._records:
                raise TiletuneError("no expert has a count above 0; record them again")

    def fit(self, problems: Sequence[Problem], ranks: int = 1) -> list[Problem]:
        """The problems with these counts. Each of `ranks` holds a consecutive run of experts."""
        sizes = {problem.groups or 1 for problem in problems if _is_routed(problem)}
        with located(self.path):
            if problems and not sizes:
                raise TiletuneError("no problem has experts; leave out --expert-counts")
            chosen = {groups: _typical(list(self._shares(groups, ranks))) for groups in sizes}
        return [
            replace(problem, expert_counts=chosen[problem.groups or 1])
            if _is_routed(problem)
            else problem
            for problem in problems
        ]

    def _shares(self, groups: int, ranks: int) -> Iterator[Counts]:
        for counts in self._records:
            if len(counts) not in (groups, groups * ranks):
                raise TiletuneError(
                    f"a record counts {len(counts)} experts, and there are {groups * ranks}; give "
                    f"a count for each expert of this model, with 0 for an idle one"
                )
            shares = (counts[at : at + groups] for at in range(0, len(counts), groups))
            yield from filter(any, shares)


def _is_routed(problem: Problem) -> bool:
    return problem.has_experts or problem.kind == "moe"


def _typical(records: list[Counts]) -> tuple[Counts, ...]:
    """The middle one of each third, from the most even to the most skewed."""
    if len(records) <= ROUTINGS:
        return tuple(records)
    ranked = sorted(records, key=lambda counts: sum(x * x for x in counts) / sum(counts) ** 2)
    return tuple(ranked[len(ranked) * (2 * at + 1) // (2 * ROUTINGS)] for at in range(ROUTINGS))


def _counts(values: Sequence[Any], mark: str | None = ".") -> Counts:
    return tuple(whole(value, "a count", mark, least=0) for value in values)


def _from_json(value: Any) -> Iterator[Counts]:
    if isinstance(value, dict):
        named = {key(name): inner for name, inner in value.items()}
        if _is_tally(list(named)) and all(isinstance(x, list) for x in named.values()):
            if len({len(column) for column in named.values()}) > 1:
                raise TiletuneError("the lists differ in length; give each a value for each row")
            cells = zip(*named.values(), strict=True)
            yield from _from_json([dict(zip(named, row, strict=True)) for row in cells])
        elif chosen := [named[name] for name in _LISTS if name in named]:
            yield from _from_json(chosen[0])
        elif named and all(name.isdigit() and is_number(x) for name, x in named.items()):
            yield from _tally(
                (f"expert {at}", {"expert": at, "count": x}) for at, x in named.items()
            )
        else:
            for name, inner in named.items():
                if isinstance(inner, dict | list) and not _is_index(name, inner):
                    yield from _from_json(inner)
    elif not isinstance(value, list):
        raise TiletuneError(f"{shown(value)} is not a record; give a list of counts")
    elif value and all(isinstance(row, dict) and _is_tally(list(row)) for row in value):
        rows = ({key(name): x for name, x in row.items()} for row in value)
        yield from _tally((f"entry {at}", row) for at, row in enumerate(rows, 1))
    elif any(isinstance(inner, dict | list) for inner in value):
        for inner in value:
            yield from _from_json(inner)
    else:
        yield _counts(value)


def _is_index(name: str, value: Any) -> bool:
    """Whether a JSON list numbers the layers or the experts, and so holds no counts."""
    if not isinstance(value, list) or not (_LABEL.fullmatch(name) or _EXPERT.fullmatch(name)):
        return False
    return all(isinstance(x, int) for x in value) and all(a < b for a, b in pairwise(value))


def _from_text(source: Source) -> Iterator[Counts]:
    if header := delimited.find_header(source.head, _is_tally):
        names, table = [key(heading) for heading in header.headings], []
        for number, cells in delimited.rows(source.lines, header.separator, header.line):
            delimited.require_width(number, cells, header)
            if not (_is_tally(cells) or delimited.is_summary(cells)):
                table.append((f"line {number}", dict(zip(names, cells, strict=False))))
        yield from _tally(table, "." if header.separator == "," else None)
        return
    last = next(line for line in reversed(source.lines) if line.strip())
    separator = next((each for each in ";\t|," if each in last), " ")
    mark = "." if separator == "," else None
    headings: list[str] = []
    records: list[Counts] = []
    for number, cells in delimited.rows(source.lines, separator, 0):
        if delimited.is_summary(cells) or (headings and headings == list(map(key, cells))):
            continue
        while not cells[-1]:
            cells.pop()
        if not records and not all(map(is_number, cells)):
            names = list(map(key, cells))
            if any(map(_LABEL.fullmatch, names)) or not any(map(is_number, cells)):
                headings = names
                continue
        with located(f"line {number}"):
            records.append(_counts(_under_experts(headings, cells), mark))
    if all(len(counts) == 1 for counts in records):
        yield tuple(counts[0] for counts in records)
    elif len(headings) > 1 and _EXPERT.fullmatch(headings[0]):
        yield from _by_column(records)
    else:
        yield from _without_numbered_headings(records)


def _under_experts(headings: list[str], cells: list[str]) -> list[str]:
    """A row's counts without its labels, in the order of headings such as `e0`, if it has them."""
    numbered = {
        int(found[1]): at
        for at, name in enumerate(headings)
        if (found := re.fullmatch(r"(?:e|exp|expert)?([0-9]{1,6})", name))
    }
    if len(numbered) > 1 and len(cells) <= len(headings) and not _EXPERT.fullmatch(headings[0]):
        return [cells[at] if at < len(cells) else "" for _, at in sorted(numbered.items())]
    labels = {at for at, name in enumerate(headings) if _LABEL.fullmatch(name)}
    return [cell for at, cell in enumerate(cells) if at not in labels]


def _by_column(rows: list[Counts]) -> Iterator[Counts]:
    """A row for each expert, which begins with its number, and a column for each record."""
    if len({len(row) for row in rows}) > 1 or len({row[0] for row in rows}) < len(rows):
        raise TiletuneError("give each expert one row, with a count in every column")
    yield from list(zip(*sorted(rows), strict=True))[1:]


def _without_numbered_headings(records: list[Counts]) -> list[Counts]:
    """Drop the lines `0,1,2,...` or `1,2,3,...` that head a table, as pandas writes them."""
    first, others = records[0], [counts for counts in records if counts != records[0]]
    if not others or first not in (tuple(range(at, at + len(first))) for at in (0, 1)):
        return records
    if all(sum(counts) == sum(first) for counts in others):
        raise TiletuneError(
            "the first line may be counts, or the experts' numbers; put headings such as "
            "e0,e1,... above the counts, in place of any numbers"
        )
    return others


def _is_tally(headings: list[str]) -> bool:
    names = set(map(key, headings))
    return bool(any(map(_EXPERT.fullmatch, names)) and names.intersection(_COUNT))


def _tally(table: Iterable[tuple[str, dict[str, Any]]], mark: str | None = ".") -> Iterator[Counts]:
    """Rows of an expert and its count, which a layer or a step sorts into records."""
    rows = []
    for place, row in table:
        with located(place):
            number = next((x for name, x in row.items() if _EXPERT.fullmatch(name)), None)
            expert = whole(number, "expert", mark, least=0)
            limits.require_within(expert, limits.GROUPS, "experts", "correct the number")
            count = next((row[name] for name in _COUNT if name in row), None)
            labels = {name: _label(name, x) for name, x in row.items()}
            rows.append((expert, whole(count, "count", mark, least=0), labels))
    columns = _record_columns([(expert, row) for expert, _, row in rows])
    records: dict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
    for expert, count, row in rows:
        records[tuple(str(row.get(name)) for name in columns)][expert] = count
    experts = 1 + max((max(counts) for counts in records.values()), default=0)
    limits.require_within(experts * len(records), 10 * limits.ROWS, "counts")
    for counts in records.values():
        yield tuple(counts[expert] for expert in range(experts))


def _label(column: str, cell: Any) -> str:
    """A cell that may name a record, so that `1` and `1.0` are one layer."""
    if _RECORD.fullmatch(column) and (is_missing(cell) or plain(cell).startswith("#")):
        raise TiletuneError(f"{column} is missing; give it in every row")
    return plain(cell).removesuffix(".0")


def _record_columns(rows: list[tuple[int, dict[str, Any]]]) -> list[str]:
    """The columns that tell records apart, so that no record has an expert twice.

    They are those named for a layer or a step, and if that is not enough, one more that has just
    as many values as are needed, whatever its name.
    """
    names = list(dict.fromkeys(name for _, row in rows for name in row if name not in _COUNT))
    named = [name for name in names if _RECORD.fullmatch(name)]

    def repeats(columns: list[str]) -> int:
        places = Counter((expert, *(str(row.get(c)) for c in columns)) for expert, row in rows)
        return max(places.values(), default=1)

    if (needed := repeats(named)) == 1:
        return named
    for name in names:
        if len({str(row.get(name)) for _, row in rows}) == needed and repeats([*named, name]) == 1:
            return [*named, name]
    raise TiletuneError(
        "an expert has several counts, and no column tells them apart; add a layer or step "
        "column, or give one sum for each expert"
    )
