"""The records of a study. They are stored as JSON, and can be read without the kernel's family.

A field that is added needs a default, which is what records stored before it mean.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import msgspec

from tiletune.codegen.artifact import Artifact, BuildFailure
from tiletune.errors import TiletuneError
from tiletune.runner.result import Comparison, Count, Result
from tiletune.space.config import Config, Value
from tiletune.space.families import config_from_key
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware

TIE = 1.002  # finalists within this of the fastest are equals


@dataclass(frozen=True)
class KernelRecord:
    """A configuration, and what the compiler made of it."""

    family: str
    config: str
    axes: dict[str, Value]
    kernel: str
    kernel_hash: str
    registers: Count | None = None
    spill_bytes: Count | None = None

    @classmethod
    def of(cls, config: Config, built: Artifact | BuildFailure) -> Self:
        """The record of a configuration and its build."""
        record = cls(
            config.family, config.key, config.values("axis", "launch"), built.name, built.hash
        )
        if isinstance(built, Artifact):
            return replace(record, registers=built.registers, spill_bytes=built.spill_bytes)
        return record

    @property
    def known_config(self) -> Config | None:
        """The configuration; None if its family was not added here, or has other axes now."""
        try:
            return config_from_key(self.config)
        except TiletuneError:
            return None


@dataclass(frozen=True)
class TrialRecord:
    """One configuration, verified and screened on a study's problem."""

    number: int
    kernel: KernelRecord
    result: Result


@dataclass(frozen=True)
class GapTrial:
    """A kernel timed at an m between this problem's and the next smaller tuned one."""

    m: Count
    kernel: KernelRecord
    result: Result


@dataclass(frozen=True)
class Final:
    """The comparison that chose a winner.

    Attributes:
        after: How many trials there were.
        numbers: The finalists' trials, in the comparison's order.
        converged: Whether the search had stopped by itself, so that a resume adds no trial.
    """

    after: int
    numbers: tuple[int, ...]
    comparison: Comparison
    converged: bool = False


@dataclass
class History:
    """One problem's study.

    Attributes:
        environment: The target, device and toolchain that every time in it belongs to.
        screened: The trials, with the results of their screening.
        target_hashes: For a winner's name, the hash of its build for the target.
        earlier: The problem's studies from before an upgrade or a driver update, the oldest
            first. Their times may steer a search, and are never ranked with this study's.
        outdated: Whether these times are from before an upgrade, and none has been taken since.
    """

    problem: Problem
    environment: dict[str, str]
    roofline_us: float
    screened: list[TrialRecord] = field(default_factory=list)
    finals: list[Final] = field(default_factory=list)
    target_hashes: dict[str, str] = field(default_factory=dict)
    gap_trials: list[GapTrial] = field(default_factory=list)
    earlier: list["History"] = field(default_factory=list)
    outdated: bool = False

    @property
    def hardware(self) -> Hardware:
        """The GPU that took the times."""
        try:
            return msgspec.json.decode(self.environment["hardware"], type=Hardware)
        except (KeyError, msgspec.DecodeError):
            raise TiletuneError(
                f"the study of {self.problem} does not describe its GPU; restore it, or tune again"
            ) from None

    @property
    def trials(self) -> list[TrialRecord]:
        """Every trial. One that passed its screening and failed as a finalist has failed."""
        late = {
            number: result
            for final in self.finals
            for number, result in zip(final.numbers, final.comparison.finalists, strict=True)
            if not result.ok
        }
        return [replace(t, result=late[t.number]) if t.number in late else t for t in self.screened]

    @property
    def ranked(self) -> list[TrialRecord]:
        """The working trials, the fastest first."""
        working = (trial for trial in self.trials if trial.result.ok)
        return sorted(working, key=lambda trial: trial.result.score_us)

    @property
    def final(self) -> Final | None:
        """The last comparison that a finalist came through."""
        passed = (f for f in self.finals if any(result.ok for result in f.comparison.finalists))
        return next(reversed(list(passed)), None)

    @property
    def settled(self) -> bool:
        """Whether no trial has come since the winner was chosen."""
        return self.final is not None and self.final.after == len(self.screened)

    @property
    def winner(self) -> TrialRecord | None:
        """The fastest finalist with its final time; before any final, the fastest trial.

        Among equals the first configuration in alphabetical order wins, so noise does not choose.
        """
        if (final := self.final) is None:
            return next(iter(self.ranked), None)
        timed = dict(zip(final.numbers, final.comparison.finalists, strict=True))
        passed = [
            replace(trial, result=timed[trial.number])
            for trial in self.screened
            if trial.number in timed and timed[trial.number].ok
        ]
        best_us = min(trial.result.score_us for trial in passed)
        equals = (trial for trial in passed if trial.result.score_us <= TIE * best_us)
        return min(equals, key=lambda trial: trial.kernel.config)


def keeping_labels(new: Problem, stored: Problem) -> Problem:
    """The problem as a later run gives it, with the stored name and weight where it has none.

    A weight of 1 counts as given only beside a name: a bare `--shape` has that weight too.
    """
    if new.name is not None:
        return new
    return replace(new, name=stored.name, weight=stored.weight if new.weight == 1 else new.weight)
