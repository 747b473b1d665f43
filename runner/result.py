"""The outcome of verifying and timing kernels."""

import math
import statistics
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Generic, TypeVar

import msgspec

K = TypeVar("K")
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]  # checked when a stored record is decoded


class Status(StrEnum):
    """How a trial ended. docs/tables.md explains each value."""

    OK = "ok"
    COMPILE_FAILED = "compile_failed"
    LAUNCH_FAILED = "launch_failed"
    NO_OUTPUT = "no_output"
    WRONG_RESULT = "wrong_result"
    OUT_OF_BOUNDS = "out_of_bounds"
    FAULT = "fault"
    TIMEOUT = "timeout"


@dataclass(frozen=True)
class Result:
    """One configuration on one problem. Only an `OK` result has samples.

    Attributes:
        message: The reason for a failure.
        samples_us: The time of one launch, averaged within each replay of a graph.
        error: The norm of the difference from the reference, over the reference's norm.
        drift: How much longer than usual the kernels timed beside it took: the control kernel in
            screening, and the other contenders in a final.
        cost_s: What verifying and timing it took.
    """

    status: Status
    message: str | None = None
    samples_us: tuple[float, ...] = ()
    error: float | None = None
    clock_mhz: Count | None = None
    throttle: str | None = None
    cost_s: float = 0.0
    drift: float = 1.0

    @property
    def ok(self) -> bool:
        return self.status is Status.OK

    @property
    def time_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def score_us(self) -> float:
        """The time without the clock's drift. It ranks trials, and is never shown as measured."""
        return self.time_us / self.drift

    @property
    def interval_us(self) -> tuple[float, float]:
        """A distribution-free 95% interval of the median; with under 9 samples, their range."""
        ordered, count = sorted(self.samples_us), len(self.samples_us)
        skipped, tail = 0, 1
        while (tail := tail + math.comb(count, skipped + 1)) <= 0.025 * 2**count:
            skipped += 1
        return ordered[skipped], ordered[-1 - skipped]


@dataclass(frozen=True)
class Control(Generic[K]):
    """The kernel that is timed beside each trial, so that the drift of the clock cancels out.

    Attributes:
        kernel: The study's first working kernel.
        kernel_us: The time of its own trial.
        best_us: The best score so far.
    """

    kernel: K
    kernel_us: float
    best_us: float


@dataclass(frozen=True)
class Comparison:
    """Finalists and the vendor's fastest routine, timed alternately on the same data."""

    finalists: tuple[Result, ...]
    baseline_name: str | None = None
    baseline: Result | None = None

    def speedup(self, finalist: Result) -> float | None:
        """The baseline's time over a finalist's, if both were timed."""
        return self.baseline.time_us / finalist.time_us if self.baseline and finalist.ok else None
