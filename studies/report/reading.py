"""A run's tables, gathered by problem. No family needs to be installed."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from tiletune.errors import TiletuneError
from tiletune.formats.fleet import require_one_gpu
from tiletune.formats.run_folder import BEST_FILE, ENVIRONMENT_KEY, TRIALS_FILE, axis_columns
from tiletune.formats.table_reading import read_table
from tiletune.space.config import Value
from tiletune.space.problem import Problem

_NUMBERS = ("time_us", "time_low_us", "time_high_us", "roofline_share", "baseline_us")


@dataclass(frozen=True)
class Entry:
    """A row of either table. Every number of a row that was not measured is None."""

    family: str
    kernel: str
    config: str
    axes: dict[str, Value]
    registers: int | None
    spill_bytes: int | None
    trial: int | None
    status: str | None
    message: str | None
    throttle: str | None
    baseline: str | None
    error: float | None
    time_us: float | None
    time_low_us: float | None
    time_high_us: float | None
    roofline_share: float | None
    baseline_us: float | None
    outdated: bool = False

    @property
    def speedup(self) -> float | None:
        return self.baseline_us / self.time_us if self.baseline_us and self.time_us else None

    @property
    def margin(self) -> float | None:
        """The farther end of the time's 95% interval, as a share of the time."""
        if not (self.time_us and self.time_low_us and self.time_high_us):
            return None
        return max(self.time_us - self.time_low_us, self.time_high_us - self.time_us) / self.time_us

    @property
    def failed(self) -> bool:
        return self.status not in (None, "ok")


@dataclass(frozen=True, eq=False)
class Case:
    """One problem, with its winner, if it has one, and its trials in order."""

    anchor: str
    problem: Problem
    winner: Entry | None
    trials: tuple[Entry, ...]

    @property
    def label(self) -> str:
        return f"{self.problem.name}: " * bool(self.problem.name) + str(self.problem)

    @property
    def speedup(self) -> float | None:
        return self.winner.speedup if self.winner else None

    @property
    def winner_words(self) -> list[str]:
        """The words of the winner's name, without the kind of problem and the hash."""
        if self.winner is None:
            return []
        label = self.winner.kernel.removeprefix(f"{self.winner.family}_{self.problem.kind}_")
        return [self.winner.family, *(label.rpartition("_")[0] or label).split("_")]

    @property
    def fastest_us(self) -> float | None:
        """The best screening time. The winner's own time is from the final comparison."""
        return min((trial.time_us for trial in self.trials if trial.time_us), default=None)

    @property
    def families(self) -> dict[str, list[Entry]]:
        """What was tried from each family; with no trials, what was chosen."""
        found = defaultdict(list)
        for entry in self.trials or filter(None, [self.winner]):
            found[entry.family].append(entry)
        return dict(found)


@dataclass(frozen=True)
class Run:
    """Everything that a report shows. `name` is that of the run's folder.

    `id_prefix` sets its links apart from those of other runs on the same page.
    """

    name: str
    environment: dict[str, str]
    cases: tuple[Case, ...]
    id_prefix: str = ""

    @property
    def trials(self) -> list[Entry]:
        return [trial for case in self.cases for trial in case.trials]

    @property
    def predicted(self) -> bool:
        """Whether no kernel ever ran."""
        return not any(case.trials or (case.winner and case.winner.time_us) for case in self.cases)


def read_run(path: Path, id_prefix: str = "") -> Run:
    """The run whose table of winners is `path`. Only a `best.parquet` has trials beside it."""
    best = read_table(path)
    if "status" in best.column_names:
        raise TiletuneError(f"{path} is a table of trials; give the folder that holds it")
    environment, rows = _contents(best, path)
    require_one_gpu(best.to_pylist(), path)
    winners = dict(rows)
    trials: dict[Problem, list[Entry]] = defaultdict(list)
    if path.name == BEST_FILE and (beside := path.with_name(TRIALS_FILE)).is_file():
        theirs, rows = _contents(read_table(beside), beside)
        if theirs != environment:
            raise TiletuneError(
                f"{beside} and {path} are from different runs; "
                f"`tune replay {path.parent}` rebuilds both"
            )
        for problem, entry in rows:
            trials[problem].append(entry)
    if not winners and not trials:
        raise TiletuneError(f"{path} holds no problem; run `tune run` again")
    cases = (
        Case(
            f"{id_prefix}problem-{number}",
            problem,
            winners.get(problem),
            _in_order(trials.get(problem, ())),
        )
        for number, problem in enumerate(dict.fromkeys([*trials, *winners]), start=1)
    )
    return Run(path.resolve().parent.name, environment, tuple(cases), id_prefix)


def _in_order(trials: Iterable[Entry]) -> tuple[Entry, ...]:
    return tuple(sorted(trials, key=lambda trial: trial.trial or 0))


def _contents(table: pa.Table, path: Path) -> tuple[dict[str, str], list[tuple[Problem, Entry]]]:
    try:
        described = json.loads(table.schema.metadata[ENVIRONMENT_KEY.encode()])
        environment = {key: str(value) for key, value in dict(described).items()}
        rows = [(Problem.from_row(row), row) for row in table.to_pylist()]
        return environment, [(problem, _entry(row)) for problem, row in rows]
    except (KeyError, TypeError, ValueError, TiletuneError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise TiletuneError(
            f"{path} is not as tiletune writes it ({cause}); "
            f"`tune replay` on its run's folder rebuilds it"
        ) from None


def _entry(row: Mapping[str, Any]) -> Entry:
    """A row as the report needs it. The columns of other families' axes are null."""
    axes, config = axis_columns(list(row)), dict(json.loads(row["config"]))
    measured = row if row["measured"] else {}
    numbers = {name: measured.get(name) for name in _NUMBERS}
    for name, value in numbers.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}")
    if measured and not numbers["time_us"]:
        raise ValueError("a measured row has no time_us")
    return Entry(
        family=str(row["family"]),
        kernel=str(row["kernel"]),
        config=row["config"],
        axes={n: config.get(n, row[n]) for n in axes if n in config or row[n] is not None},
        **{key: row.get(key) for key in ("registers", "spill_bytes", "trial", "status", "message")},
        **{key: measured.get(key) for key in ("throttle", "baseline", "error")},
        **numbers,
        outdated=bool(row.get("outdated")),
    )
