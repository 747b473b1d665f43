"""What a study remembers. It is plain JSON, and can be read without the kernel's family."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tiletune.codegen.artifact import Artifact, BuildFailure
from tiletune.errors import TiletuneError
from tiletune.runner.result import Comparison, Result
from tiletune.space.config import Config, Value
from tiletune.space.families import FAMILIES, config_from_key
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
    registers: int | None = None
    spill_bytes: int | None = None

    @classmethod
    def of(cls, config: Config, built: Artifact | BuildFailure) -> Self:
        record = cls(
            config.family, config.key, config.values("axis", "launch"), built.name, built.hash
        )
        if isinstance(built, Artifact):
            return replace(record, registers=built.registers, spill_bytes=built.spill_bytes)
        return record

    @property
    def known_config(self) -> Config | None:
        """None for a kernel of a user's own family that has not been added here."""
        return config_from_key(self.config) if self.family in FAMILIES else None


@dataclass(frozen=True)
class TrialRecord:
    number: int
    kernel: KernelRecord
    result: Result

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        kernel, result = KernelRecord(**values["kernel"]), Result.from_json(values["result"])
        return cls(values["number"], kernel, result)


@dataclass(frozen=True)
class Final:
    """The comparison that chose a winner.

    Attributes:
        after: How many trials there were.
        numbers: The finalists' trials, in the comparison's order.
    """

    after: int
    numbers: tuple[int, ...]
    comparison: Comparison

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        comparison = Comparison.from_json(values["comparison"])
        return cls(values["after"], tuple(values["numbers"]), comparison)


@dataclass
class History:
    """One problem's study.

    Attributes:
        environment: The target, device and toolchain that every time in it belongs to.
        target_hashes: For a winner's name, the hash of its build for the target.
        earlier: The problem's studies from before an upgrade or a driver update, the oldest
            first. Their times may steer a search, and are never ranked with this study's.
    """

    problem: Problem
    environment: dict[str, str]
    roofline_us: float
    screened: list[TrialRecord] = field(default_factory=list)
    finals: list[Final] = field(default_factory=list)
    target_hashes: dict[str, str] = field(default_factory=dict)
    earlier: list["History"] = field(default_factory=list)

    @property
    def hardware(self) -> Hardware:
        """The GPU that took the times."""
        try:
            return Hardware(**json.loads(self.environment["hardware"]))
        except (KeyError, TypeError, ValueError):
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
