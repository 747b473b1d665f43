"""Sets the winners of two runs side by side. Only times from one GPU model are compared."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.formats.fleet import Gpu
from tiletune.formats.table_reading import read_winners
from tiletune.serving.bundle import check_bundle, is_bundle
from tiletune.space.problem import Problem
from tiletune.studies.storage.recovery import current_tables

MOST_SLOWDOWN = 0.05

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Pair:
    """A problem's winner in run A and in run B. One of the two may be missing."""

    a: Row | None
    b: Row | None

    @property
    def problem(self) -> Problem:
        return Problem.from_row(self.b or self.a or {})

    @property
    def change(self) -> float | None:
        """B's time over A's, less 1; None unless both were measured, and on one GPU model."""
        a_us, b_us = measured_us(self.a), measured_us(self.b)
        if self.a and self.b and a_us and b_us and self.a["device"] == self.b["device"]:
            return round(b_us / a_us - 1, 12)  # so that exactly 5% is not over 5%
        return None

    @property
    def verdict(self) -> str:
        """docs/fleet.md explains each value."""
        if not (self.a and self.b):
            return "only_in_a" if self.a else "only_in_b"
        if (change := self.change) is None:
            return "other_gpu" if measured_us(self.a) and measured_us(self.b) else "not_measured"
        if abs(change) <= MOST_SLOWDOWN:
            return "same"
        return "slower" if change > 0 else "faster"

    def to_row(self) -> dict[str, Any]:
        row = self.problem.to_row()
        for suffix, side in (("a", self.a), ("b", self.b)):
            for column in ("device", "arch", "kernel", "config"):
                row[f"{column}_{suffix}"] = side[column] if side else None
            row[f"time_us_{suffix}"] = measured_us(side)
        return row | {"change": self.change, "verdict": self.verdict}


def measured_us(row: Row | None) -> float | None:
    """The row's time, if a GPU took it."""
    return row["time_us"] if row and row["measured"] and row["device"] else None


def read_winner_rows(path: Path) -> list[Row]:
    """The winners of a run's folder, a table or a bundle. None of a bundle's code is run."""
    if is_bundle(path):
        check_bundle(path)
    rows = [row for table in current_tables(path) for row in read_winners(table).to_pylist()]
    for time_us in (row["time_us"] for row in rows if row["measured"]):
        if not (isinstance(time_us, float) and 0 < time_us < inf):
            raise TiletuneError(
                f"{path} is damaged (a time is {time_us!r}); `tune replay` on its run's folder "
                f"rebuilds it"
            )
    return rows


def pair_winners(a: Sequence[Row], b: Sequence[Row]) -> list[Pair]:
    """Pair rows by problem, GPU model and target; then what is left, by problem and model.

    Two runs of one GPU each are paired by problem alone, though their times may not compare.
    """
    keys: list[Callable[[Row], Hashable]] = [Gpu.of, lambda row: row["device"]]
    if all(len(set(map(Gpu.of, rows))) == 1 for rows in (a, b)):
        keys.append(lambda row: None)
    partners: dict[int, Row] = {}
    unpaired = dict(enumerate(b))
    for key in keys:
        offered = {(Problem.from_row(row), key(row)): place for place, row in unpaired.items()}
        for place, row in enumerate(a):
            if place not in partners and (wanted := (Problem.from_row(row), key(row))) in offered:
                partners[place] = unpaired.pop(offered.pop(wanted))
    pairs = [Pair(row, partners.get(place)) for place, row in enumerate(a)]
    return pairs + [Pair(None, row) for row in unpaired.values()]
