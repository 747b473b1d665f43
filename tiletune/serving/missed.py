"""Counts the calls that had no kernel, in buckets of sizes, as problems for the next run."""

import math
import warnings
from dataclasses import dataclass, replace

from tiletune import limits
from tiletune.space.problem import Problem
from tiletune.space.workload import alignments

EXACT_UP_TO = 16
_LARGEST_BUCKET = 1 << 30
_WIDEST_ALIGNMENT = 16


@dataclass(slots=True)
class Miss:
    """The calls of one bucket.

    Attributes:
        problem: What to tune for them: their own problem while they all have the same one.
    """

    problem: Problem
    calls: int = 0


class Misses:
    """Holds as many buckets as one run takes problems, at most."""

    def __init__(self) -> None:
        self._buckets: dict[Problem, Miss] = {}
        self._unlisted = Miss(Problem.gemm(1, 1, 1))

    def counter(self, problem: Problem) -> Miss:
        """Returns the counter for a problem. Callers keep it, so that a repeat only adds 1."""
        problem = replace(problem, alpha=1, name=None)  # a kernel serves any alpha
        bucket = _bucket(problem)
        if bucket not in self._buckets and len(self._buckets) >= limits.PROBLEMS:
            return self._unlisted
        miss = self._buckets.setdefault(bucket, Miss(problem))
        if miss.problem != problem:
            miss.problem = bucket
        return miss

    def problems(self) -> list[Problem]:
        """Returns a problem for each bucket, weighted by its calls, the most frequent first."""
        if self._unlisted.calls:
            warnings.warn(
                f"only the first {limits.PROBLEMS:,} missed problems are listed, and "
                f"{self._unlisted.calls:,} calls are left out; tune these, and collect again",
                stacklevel=3,
            )
        misses = sorted(self._buckets.values(), key=lambda miss: -miss.calls)
        return [replace(miss.problem, weight=miss.calls) for miss in misses if miss.calls]


def _bucket(problem: Problem) -> Problem:
    """Rounds m, and a TRMM's n too, to the nearest power of two.

    If that would widen the alignment of a row, the size keeps its lowest bit: 67 becomes 65. A
    kernel for 64 would not take these calls.
    """
    for side in () if problem.sizes else "mn" if problem.kind == "trmm" else "m":
        if (size := getattr(problem, side)) > EXACT_UP_TO:
            power = min(1 << round(math.log2(size)), _LARGEST_BUCKET)
            rounded = _with_size(problem, side, power)
            if alignments(rounded.row_major) != alignments(problem.row_major):
                rounded = _with_size(problem, side, power + (size & -size) % _WIDEST_ALIGNMENT)
            problem = rounded
    return problem


def _with_size(problem: Problem, side: str, size: int) -> Problem:
    m, n = (size, problem.n) if side == "m" else (problem.m, size)
    return replace(problem, m=m, n=n, k={"left": m, "right": n}.get(str(problem.side), problem.k))
