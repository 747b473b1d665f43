"""Recorded counts of the rows that each expert received, and fitting them to a problem."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs import delimited
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import is_number, key, shown, whole
from tiletune.space.problem import ROUTINGS, Problem

Counts = tuple[int, ...]

_EXPERT = ("expert", "expertid", "expertidx", "expertindex")
_COUNT = ("count", "counts", "tokens", "numtokens", "tokencount", "rows", "load")
_RECORD = ("layer", "layerid", "layeridx", "step", "batch", "iteration", "rank")
_LISTS = ("logicalcount", "expertcounts", "counts", "tokensperexpert")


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
        sizes = {problem.groups or 1 for problem in problems if problem.has_experts}
        with located(self.path):
            if problems and not sizes:
                raise TiletuneError("no problem has experts; leave out --expert-counts")
            chosen = {groups: _typical(list(self._shares(groups, ranks))) for groups in sizes}
        return [
            replace(problem, expert_counts=chosen[problem.groups or 1])
            if problem.has_experts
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
        if chosen := [named[name] for name in _LISTS if name in named]:
            yield from _from_json(chosen[0])
        elif named and all(name.isdigit() and is_number(x) for name, x in named.items()):
            yield from _tally(
                (f"expert {at}", {"expert": at, "count": x}) for at, x in named.items()
            )
        else:
            for inner in value.values():
                yield from _from_json(inner) if isinstance(inner, dict | list) else ()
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
    labels: set[int] = set()
    records: list[Counts] = []
    for number, cells in delimited.rows(source.lines, separator, 0):
        if delimited.is_summary(cells):
            continue
        while not cells[-1]:
            cells.pop()
        if not records and not all(map(is_number, cells)):  # a heading
            labels = {at for at, cell in enumerate(cells) if not cell or key(cell) in _RECORD}
            if labels or not any(map(is_number, cells)):
                continue
        with located(f"line {number}"):
            records.append(_counts([x for at, x in enumerate(cells) if at not in labels], mark))
    one_column = all(len(counts) == 1 for counts in records)
    yield from [tuple(counts[0] for counts in records)] if one_column else records


def _is_tally(headings: list[str]) -> bool:
    names = set(map(key, headings))
    return bool(names.intersection(_EXPERT) and names.intersection(_COUNT))


def _tally(table: Iterable[tuple[str, dict[str, Any]]], mark: str | None = ".") -> Iterator[Counts]:
    """Rows of an expert and its count, which a layer or a step sorts into records."""
    records: dict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
    for place, row in table:
        with located(place):
            expert, count = (
                whole(
                    next((row[name] for name in names if name in row), None),
                    names[0],
                    mark,
                    least=0,
                )
                for names in (_EXPERT, _COUNT)
            )
            limits.require_within(expert, limits.GROUPS, "experts", "correct the number")
        records[tuple(str(row.get(name)) for name in _RECORD)][expert] += count
    experts = 1 + max((max(counts) for counts in records.values()), default=0)
    limits.require_within(experts * len(records), 10 * limits.ROWS, "counts")
    for counts in records.values():
        yield tuple(counts[expert] for expert in range(experts))
