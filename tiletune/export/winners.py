"""Reads a run for export, and checks it, since its text goes on to generated code."""

import json
import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from tiletune.errors import TiletuneError
from tiletune.formats.fleet import require_one_gpu
from tiletune.formats.run_folder import ENVIRONMENT_KEY, JOURNAL_FILE, TRIALS_FILE
from tiletune.formats.table_reading import read_table, read_winners
from tiletune.space.config import Config
from tiletune.space.families import config_from_key, find_family, legal_spaces
from tiletune.space.problem import Problem
from tiletune.space.rules import broken_rules
from tiletune.space.target import TARGETS, Hardware, Target, find_target, nearest_target
from tiletune.studies.records import GapTrial
from tiletune.studies.search.sizes import kernel_signature, resized
from tiletune.studies.storage.store import read_histories


@dataclass(frozen=True, eq=False)
class Timing:
    """A configuration that was verified and timed on a problem, with its row of a table."""

    problem: Problem
    config: Config
    row: Mapping[str, Any]
    slowdown: float = 1.0  # its time over the winner's

    @property
    def kernel(self) -> str:
        return self.config.kernel_name

    @cached_property
    def signature(self) -> Hashable:
        """A key that is equal for the kernels of one family that compute the same thing."""
        given = tuple(self.config.values("given").items())
        return self.config.family, given, kernel_signature(self.problem)


@dataclass(frozen=True)
class Tuned:
    """What a run found.

    Attributes:
        timings: The winners, and each other kernel's fastest trial at each size, tuned or not.
        failed: The kernels that failed a trial. They are trusted nowhere but where they won.
        file: The table of winners that was read.
        timed_on: The compute capability of the GPU that timed them.
        other_launches: The trials that `timings` leaves out for a faster launch of their kernel.
    """

    best: pa.Table
    environment: Mapping[str, str]
    target: Target
    timed_on: int
    hardware: Hardware
    winners: tuple[Timing, ...]
    timings: tuple[Timing, ...]
    failed: frozenset[str]
    file: Path
    other_launches: tuple[Timing, ...] = ()

    @property
    def remedy(self) -> str:
        """A sentence with the command that makes the run exportable after an upgrade."""
        families = {winner.problem: winner.config.family for winner in self.winners}
        return _remedy(self.file, self.target, families)

    def allows(self, config: Config, problem: Problem) -> bool:
        """Return whether a configuration that suits the target is legal for this problem too."""
        rules = (rule for rule in find_family(config.family).rules if rule.needs_problem)
        return not any(rule.check(config, problem.row_major) for rule in rules)

    def alike(self, winner: Timing) -> Mapping[str, list[Timing]]:
        """Return the timings, by kernel, of all kernels that compute what this winner's does."""
        return self._by_signature[winner.signature]

    def keeping(self, winners: Iterable[Timing]) -> "Tuned":
        """Return the run with these winners, and with no kernels but theirs."""
        winners = tuple(winners)
        kernels = {winner.kernel for winner in winners}
        timings = tuple(timing for timing in self.timings if timing.kernel in kernels)
        return replace(self, winners=winners, timings=timings)

    @cached_property
    def by_product(self) -> list[list[Timing]]:
        """The winners, in lists that differ only in m, sorted by it; recorded routings first."""
        found: dict[Hashable, list[Timing]] = defaultdict(list)
        for winner in sorted(
            self.winners, key=lambda w: (w.problem.m, not w.problem.expert_counts)
        ):
            found[winner.problem.series].append(winner)
        return list(found.values())

    @cached_property
    def _by_signature(self) -> dict[Hashable, dict[str, list[Timing]]]:
        found: dict[Hashable, dict[str, list[Timing]]] = defaultdict(dict)
        for timing in self.timings:
            if timing.kernel not in self.failed:
                found[timing.signature].setdefault(timing.kernel, []).append(timing)
        return found


def read_tuned(file: Path) -> Tuned:
    """Read a `best.parquet`, and the trials and the journal beside it if they are there."""
    best = read_winners(file)
    rows = best.to_pylist()
    if not rows:
        raise TiletuneError(f"{file} has no working kernel; `tune show --trials` says why")
    if not all(row["device"] for row in rows):
        raise TiletuneError(
            f"{file} holds the cost model's guesses, which were never run or verified; "
            f"tune on a GPU"
        )
    require_one_gpu(rows, file)
    trials = file.with_name(TRIALS_FILE)
    trial_rows = read_table(trials).to_pylist() if trials.is_file() else []
    gaps = _read_gaps(file.parent)
    try:
        environment = json.loads(best.schema.metadata[ENVIRONMENT_KEY.encode()])
        target = find_target(rows[0]["arch"])
        timed_on = int(environment.get("capability", target.capability))
        hardware = (nearest_target(timed_on) or TARGETS[target.arch]).typical
        if "hardware" in environment:
            hardware = Hardware(**json.loads(environment["hardware"]))
        winners = tuple(_timing(Problem.from_row(row), row) for row in rows)
        others = [*_runners_up(winners, trial_rows), *_gap_timings(gaps)]
        legal = (timing for timing in others if not _broken_rule(timing, target))
        timings = (*winners, *legal)
        timed = {timing.row["config"] for timing in timings}
        slower = {row["config"]: row for row in trial_rows if row["measured"]}
        launches = tuple(
            _timing(Problem.from_row(row), row) for key, row in slower.items() if key not in timed
        )
        failed = {row["kernel"] for row in trial_rows if not row["measured"]}
        failed |= {t.kernel.kernel for trials in gaps.values() for t in trials if not t.result.ok}
        stale = next(filter(None, (_staleness(winner, target) for winner in winners)), None)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise TiletuneError(
            f"the tables of {file.parent} are damaged ({error}); `tune replay` rebuilds them"
        ) from None
    tuned = Tuned(
        best,
        environment,
        target,
        timed_on,
        hardware,
        winners,
        timings,
        frozenset(failed),
        file,
        launches,
    )
    if stale:
        raise TiletuneError(f"{stale}. {tuned.remedy}")
    return tuned


def _timing(problem: Problem, row: Mapping[str, Any], slowdown: float = 1) -> Timing:
    config = config_from_key(row["config"])
    if config.kernel_name != row["kernel"] or not config.kernel_name.isidentifier():
        raise ValueError(f"{row['kernel']!r} is not the name of its configuration")
    return Timing(problem, config, row, slowdown)


def _broken_rule(timing: Timing, target: Target) -> str | None:
    """Return a rule that a timed kernel breaks, which a later version may have added."""
    rules = find_family(timing.config.family).rules
    broken = broken_rules(rules, timing.config, target, timing.problem.row_major)
    return next((f"{reason.rule}: {reason.message}" for reason in broken), None)


def _staleness(winner: Timing, target: Target) -> str | None:
    """Return why a winner must be chosen again, if it must."""
    if winner.row.get("outdated"):
        return f"the winner of {winner.problem} was timed before an upgrade"
    broken = _broken_rule(winner, target)
    return broken and f"the winner {winner.kernel} breaks {broken}"


def _remedy(file: Path, target: Target, families: Mapping[Problem, str]) -> str:
    words = ["tune", "run", "--shapes", str(file), "--arch", target.arch]
    with suppress(TiletuneError):
        if not all(_resumes_unnamed(p, target, won) for p, won in families.items()):
            words += [word for won in sorted({*families.values()}) for word in ("--family", won)]
    return (
        f"To verify and time the winners again in the same folder, repeat the command that tuned "
        f"them, or, if that had no --space or --op-class, run "
        f"`{shlex.join([*words, '--out', str(file.parent)])}`"
    )


def _resumes_unnamed(problem: Problem, target: Target, family: str) -> bool:
    """Return whether a study in this family goes on in it without `--family`."""
    return any(
        legal_spaces(problem, target, leaders_first=first)[0].family.name == family
        for first in (True, False)
    )


def _runners_up(winners: Sequence[Timing], rows: Sequence[Mapping[str, Any]]) -> Iterator[Timing]:
    """Yield each other kernel's fastest trial of each problem.

    Trials were only screened, so they are held against the fastest screening, not the final.
    """

    def score_us(row: Mapping[str, Any]) -> float:
        return float(row["time_us"] / (row["drift"] or 1))

    fastest: dict[Problem, dict[str, Mapping[str, Any]]] = defaultdict(dict)
    for row in sorted((row for row in rows if row["measured"]), key=score_us):
        fastest[Problem.from_row(row)].setdefault(row["kernel"], row)
    for winner in winners:
        trials = fastest[winner.problem]
        least_us = min(map(score_us, trials.values()), default=0.0)
        for kernel, row in trials.items():
            if kernel != winner.kernel:
                yield _timing(winner.problem, row, score_us(row) / least_us)


def _read_gaps(folder: Path) -> dict[Problem, list[GapTrial]]:
    """Read the trials at sizes between the tuned ones, which only the journal has."""
    gaps: dict[Problem, list[GapTrial]] = defaultdict(list)
    for history in read_histories(folder) if (folder / JOURNAL_FILE).is_file() else ():
        for trial in history.gap_trials:
            gaps[resized(history.problem, trial.m)].append(trial)
    return gaps


def _gap_timings(gaps: Mapping[Problem, Sequence[GapTrial]]) -> Iterator[Timing]:
    """Yield each kernel's fastest trial at each of those sizes."""
    for problem, trials in gaps.items():
        working = sorted((t for t in trials if t.result.ok), key=lambda t: t.result.score_us)
        for trial in {t.kernel.kernel: t for t in reversed(working)}.values():
            slowdown = trial.result.score_us / working[0].result.score_us
            yield _timing(problem, asdict(trial.kernel), slowdown)
