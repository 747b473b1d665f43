"""A run's tables, read back and vetted, since their text goes on to generated code."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import ENVIRONMENT_KEY, TRIALS_FILE, read_table, read_winners
from tiletune.serving.library import flags
from tiletune.serving.table import lookup_key
from tiletune.space.config import Config
from tiletune.space.families import config_from_key, find_family
from tiletune.space.problem import Problem
from tiletune.space.rules import broken_rules
from tiletune.space.target import TARGETS, Hardware, Target, find_target, nearest_target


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
    def purpose(self) -> Hashable:
        """Equal for the kernels of one family that compute the same thing."""
        problem, given = self.problem.row_major, tuple(self.config.values("given").items())
        return self.config.family, given, flags(problem), problem.has_experts, problem.batch > 1


@dataclass(frozen=True)
class Tuned:
    """What a run found.

    Attributes:
        timings: The winners, and each other kernel's fastest trial of each problem.
        failed: The kernels that failed a trial. They are trusted nowhere but where they won.
        folder: Of the run; None once its kernels have been narrowed down.
        timed_on: The compute capability of the GPU that timed them.
    """

    best: pa.Table
    environment: Mapping[str, str]
    target: Target
    timed_on: int
    hardware: Hardware
    winners: tuple[Timing, ...]
    timings: tuple[Timing, ...]
    failed: frozenset[str]
    folder: Path | None

    def allows(self, config: Config, problem: Problem) -> bool:
        """Whether a configuration that suits the target is legal for this problem too."""
        rules = (rule for rule in find_family(config.family).rules if rule.needs_problem)
        return not any(rule.check(config, problem.row_major) for rule in rules)

    def alike(self, winner: Timing) -> Mapping[str, list[Timing]]:
        """The timings, by kernel, of all kernels that compute what this winner's does."""
        return self._by_purpose[winner.purpose]

    def keeping(self, winners: Iterable[Timing]) -> "Tuned":
        """With these winners, and with no kernels but theirs."""
        winners = tuple(winners)
        kernels = {winner.kernel for winner in winners}
        timings = tuple(timing for timing in self.timings if timing.kernel in kernels)
        return replace(self, winners=winners, timings=timings, folder=None)

    @cached_property
    def by_product(self) -> list[list[Timing]]:
        """The winners that differ only in m, by m; at one m, recorded routings come first."""
        found: dict[Hashable, list[Timing]] = defaultdict(list)
        for winner in sorted(
            self.winners, key=lambda w: (w.problem.m, not w.problem.expert_counts)
        ):
            found[lookup_key(winner.problem)].append(winner)
        return list(found.values())

    @cached_property
    def _by_purpose(self) -> dict[Hashable, dict[str, list[Timing]]]:
        found: dict[Hashable, dict[str, list[Timing]]] = defaultdict(dict)
        for timing in self.timings:
            if timing.kernel not in self.failed:
                found[timing.purpose].setdefault(timing.kernel, []).append(timing)
        return found


def read_tuned(file: Path) -> Tuned:
    """From a `best.parquet`, and from the `trials.parquet` beside it if there is one."""
    best = read_winners(file)
    rows = best.to_pylist()
    if not rows:
        raise TiletuneError(f"{file} has no working kernel; `tune show --trials` says why")
    if not all(row["device"] for row in rows):
        raise TiletuneError(
            f"{file} holds the cost model's guesses, which were never run or verified; "
            f"tune on a GPU"
        )
    trials = file.with_name(TRIALS_FILE)
    trial_rows = read_table(trials).to_pylist() if trials.is_file() else []
    try:
        environment = json.loads(best.schema.metadata[ENVIRONMENT_KEY.encode()])
        target = find_target(rows[0]["arch"])
        timed_on = int(environment.get("capability", target.capability))
        hardware = (nearest_target(timed_on) or TARGETS[target.arch]).typical
        hardware = replace(hardware, sms=max(1, int(environment.get("sms", hardware.sms))))
        winners = tuple(_timing(Problem.from_row(row), row, target) for row in rows)
        timings = (*winners, *_runners_up(winners, trial_rows, target))
        failed = frozenset(row["kernel"] for row in trial_rows if not row["measured"])
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise TiletuneError(
            f"the tables of {file.parent} are damaged ({error}); `tune replay` rebuilds them"
        ) from None
    return Tuned(
        best, environment, target, timed_on, hardware, winners, timings, failed, file.parent
    )


def _timing(
    problem: Problem, row: Mapping[str, Any], target: Target, slowdown: float = 1
) -> Timing:
    config = config_from_key(row["config"])
    if config.kernel_name != row["kernel"] or not config.kernel_name.isidentifier():
        raise ValueError(f"{row['kernel']!r} is not the name of its configuration")
    for reason in broken_rules(find_family(config.family).rules, config, target, problem.row_major):
        raise ValueError(f"{config.kernel_name} breaks {reason.rule}: {reason.message}")
    return Timing(problem, config, row, slowdown)


def _runners_up(
    winners: tuple[Timing, ...], rows: list[dict[str, Any]], target: Target
) -> list[Timing]:
    """Trials were only screened, so they are held against the fastest screening, not the final."""

    def score_us(row: Mapping[str, Any]) -> float:
        return float(row["time_us"] / (row["drift"] or 1))

    fastest: dict[Problem, dict[str, dict[str, Any]]] = defaultdict(dict)
    for row in sorted((row for row in rows if row["measured"]), key=score_us):
        fastest[Problem.from_row(row)].setdefault(row["kernel"], row)
    found = []
    for winner in winners:
        trials = fastest[winner.problem]
        least_us = min(map(score_us, trials.values()), default=0.0)
        for kernel, row in trials.items():
            if kernel != winner.kernel:
                found.append(_timing(winner.problem, row, target, score_us(row) / least_us))
    return found
