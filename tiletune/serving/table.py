"""Looking up the winner for a problem."""

import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.serving.format import find_table, read_table
from tiletune.space.problem import Problem, apart_from_m
from tiletune.space.workload import alignments

Row = Mapping[str, Any]


class Table:
    """A run's winners. `load` makes one."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows: dict[Hashable, list[tuple[Problem, Row]]] = defaultdict(list)
        for row in rows:
            tuned = Problem.from_row(row)
            self._rows[_lookup_key(tuned)].append((tuned, MappingProxyType(dict(row))))

    def __len__(self) -> int:
        return sum(map(len, self._rows.values()))

    def lookup(self, problem: Problem) -> Row | None:
        """The row, by column name, that was tuned for the nearest m; or None.

        Nearness is by ratio, and a tie goes to the larger m. The rest of the problem must be the
        same, apart from the values of alpha and of a beta other than 0. A row whose kernel may
        need a wider alignment than this m gives is passed over. Experts match whatever routing they
        were tuned on; at one m, the problem's own counts come first, then any recorded ones.
        """
        have = alignments(problem.row_major)
        usable = [
            (
                abs(math.log(tuned.m / problem.m)),
                -tuned.m,
                _routing_rank(tuned, problem),
                index,
                row,
            )
            for index, (tuned, row) in enumerate(self._rows.get(_lookup_key(problem), ()))
            if all(need <= got for need, got in zip(alignments(tuned.row_major), have, strict=True))
        ]
        return min(usable)[-1] if usable else None


def _routing_rank(tuned: Problem, asked: Problem) -> tuple[bool, bool]:
    return not tuned.expert_counts, tuned.expert_counts != asked.expert_counts


def _lookup_key(problem: Problem) -> Hashable:
    return apart_from_m(problem, alpha=None, beta=problem.beta != 0)


def load(path: str | os.PathLike[str], *, allow_predicted: bool = False) -> Table:
    """Open a `best.parquet`, or the one in a run's folder.

    Args:
        allow_predicted: Accept the table of a run without a GPU, whose kernels never ran.

    Raises:
        TiletuneError: The table is missing, damaged, too new, or not measured.
    """
    file = find_table(Path(path))
    table = read_table(file)
    if "baseline" not in table.column_names:
        raise TiletuneError(f"{file} is a table of trials; load the best.parquet beside it")
    rows = table.to_pylist()
    if not allow_predicted and not all(row["measured"] for row in rows):
        raise TiletuneError(
            f"{file} holds the cost model's guesses, which were never run or verified; tune on "
            f"a GPU, or pass allow_predicted=True"
        )
    return Table(rows)
