"""Says which kernels may serve other sizes than they were timed on, and divides m into buckets."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tiletune.space.problem import MAX_EXTENT, Problem

_COUNT = re.compile(r"(?<=_)\d+(?=experts|sizes)|(?<=_batch)\d+")


def resized(problem: Problem, m: int) -> Problem:
    """Return the same problem with another m."""
    return replace(problem, m=m, k=m if problem.side == "left" else problem.k)


def kernel_signature(problem: Problem) -> str:
    """Return what decides whether problems can share a kernel: the signature without its counts."""
    return _COUNT.sub("", problem.row_major.signature)


def bucket_ends(tuned: Sequence[Problem], per_octave: int) -> list[int]:
    """Return 0 and the last m of each bucket, for problems that differ only in m, sorted by it.

    Each tuned m ends a bucket. None is narrower than 8, since tiles are multiples of that. Experts
    get two buckets an octave, since their rows are uneven, and no tile just divides them.
    """
    edges, finely_up_to = [0], 2 * tuned[-1].m
    per_octave = 2 if tuned[0].groups else per_octave
    while edges[-1] < MAX_EXTENT:
        octave = 1 << edges[-1].bit_length() >> 1
        step = octave if edges[-1] >= finely_up_to else max(8, octave // per_octave)
        edges.append(min(edges[-1] + step, MAX_EXTENT))
    return sorted({*edges, *(problem.m for problem in tuned)})
