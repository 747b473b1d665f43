"""The work in a problem: the routings that experts are tuned over, and the bytes that must move."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from tiletune.space.problem import ROUTINGS, Problem
from tiletune.space.tensors import Size, Tensor

_DRAWS = 1 << 16  # beyond this many rows the draw is scaled up, which keeps it quick


@lru_cache(maxsize=256)
def routings(problem: Problem) -> tuple[tuple[Size, ...], ...]:
    """The (m, n, k) of each group, for each routing. Only experts have more than one routing.

    Without recorded counts, an expert's popularity falls as 1/sqrt(rank), and each routing ranks
    the experts anew. A record of m rows is a routing as it stands. From any other, m rows are
    drawn: scaling it down would spread a small batch more evenly than a router does. The draw is
    seeded by the sizes alone, so every run sees the same routings.
    """
    if not problem.has_experts:
        return (problem.sizes or ((problem.m, problem.n, problem.k),),)
    groups = problem.groups or 1
    rng = random.Random(f"{problem.m}/{groups}")
    found = [
        counts if sum(counts) == problem.m else _draw(problem.m, counts, rng)
        for counts in problem.expert_counts
    ]
    if not found:
        popularity = [rank**-0.5 for rank in range(1, groups + 1)]
        for _ in range(ROUTINGS):
            rng.shuffle(popularity)
            found.append(_draw(problem.m, popularity, rng))
    return tuple(tuple((m, problem.n, problem.k) for m in rows) for rows in found)


def _draw(m: int, popularity: Sequence[float], rng: random.Random) -> tuple[int, ...]:
    experts, draws = range(len(popularity)), min(m, _DRAWS)
    drawn = Counter(rng.choices(experts, popularity, k=draws))
    rows = [drawn[expert] * m // draws for expert in experts]
    rows[rows.index(max(rows))] += m - sum(rows)
    return tuple(rows)


@lru_cache(maxsize=256)
def size_counts(problem: Problem) -> tuple[tuple[Size, float], ...]:
    """Each distinct non-empty product, and how many of it an average launch computes."""
    every = routings(problem)
    counts = Counter(size for routing in every for size in routing if size[0])
    return tuple((size, problem.batch * count / len(every)) for size, count in counts.items())


@lru_cache(maxsize=256)
def row_range(problem: Problem) -> tuple[int, int]:
    """The fewest and the most rows of a non-empty product."""
    rows = [m for (m, _, _), _ in size_counts(problem)]
    return min(rows), max(rows)


@lru_cache(maxsize=256)
def traffic_bytes(problem: Problem) -> float:
    """Bytes that an average launch must move: each input read once, the output written once."""
    matrices = [tensor for tensor in problem.tensors.values() if tensor.is_matrix]
    total = 0.0
    for size, count in size_counts(problem.row_major):
        unread = size[2] * (size[2] - 1) / 2 if problem.kind == "trmm" else 0
        stored = sum(tensor.elements(size) * tensor.element.size for tensor in matrices)
        total += count * (stored - unread * problem.numerics.a.element.size)
    return total


@lru_cache(maxsize=256)
def alignments(problem: Problem) -> tuple[int, int, int]:
    """The widest access, in elements and of 16 bytes at most, to each factor and to the output."""

    def widest(tensor: Tensor) -> int:
        sizes = problem.sizes or ((problem.m, problem.n, problem.k),)
        if problem.has_experts:  # an expert may start at any row
            sizes = ((1, problem.n, problem.k),)
        extents = filter(None, map(tensor.contiguous.of, sizes))
        return min([16 // tensor.element.size, *(extent & -extent for extent in extents)])

    left, right, output = (widest(problem.tensors[name]) for name in "abd")
    return left, right, output
