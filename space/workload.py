"""The work in a problem: the routings that experts are tuned over, and the bytes that must move."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

from tiletune.space.problem import ROUTINGS, Problem
from tiletune.space.tensors import Size, Tensor

_HOT_INTENSITY = 100  # FLOPs a byte
_DRAWS = 1 << 16  # beyond this many rows the draw is scaled up, which keeps it quick


@lru_cache(maxsize=256)
def routings(problem: Problem) -> tuple[tuple[Size, ...], ...]:
    """The (m, n, k) of each group, for each routing. Only experts have more than one routing.

    Without recorded counts, an expert's popularity falls as 1/sqrt(rank), and each routing ranks
    the experts anew. A record of m rows is a routing as it stands. From any other, m rows are
    drawn: scaling it down would spread a small batch more evenly than a router does. The draw is
    seeded by the sizes alone, so every run sees the same routings.
    """
    if problem.kind == "moe":
        return tuple(tuple((m, problem.n, problem.k) for m in rows) for rows in _loads(problem))
    if not problem.has_experts:
        return (problem.sizes or ((problem.m, problem.n, problem.k),),)
    groups = problem.groups or 1
    rng = random.Random(f"{problem.m}/{groups}")
    found = [
        counts if sum(counts) == problem.m else _draw(problem.m, counts, rng)
        for counts in problem.expert_counts
    ]
    found = found or [_draw(problem.m, each, rng) for each in _usual_popularities(groups, rng)]
    return tuple(tuple((m, problem.n, problem.k) for m in rows) for rows in found)


def _loads(problem: Problem) -> Iterator[list[int]]:
    """The tokens of each expert of a whole layer. A token goes to an expert once at most."""
    groups, top_k = problem.groups or 1, problem.fusion.top_k
    rng = random.Random(f"{problem.m * top_k}/{groups}")
    for popularity in problem.expert_counts or _usual_popularities(groups, rng):
        slots, rows = problem.m * min(top_k, sum(map(bool, popularity))), [0] * groups
        if sum(popularity) == slots:
            rows = [min(problem.m, int(count)) for count in popularity]
        while left := slots - sum(rows):
            room = [share * (had < problem.m) for share, had in zip(popularity, rows, strict=True)]
            drawn = zip(rows, _draw(left, room, rng), strict=True)
            rows = [min(problem.m, had + more) for had, more in drawn]
        yield rows


@lru_cache(maxsize=16)
def expert_ids(problem: Problem) -> tuple[tuple[int, ...], ...]:
    """For each routing of a whole layer, the `top_k` experts of each token, in one row.

    Where fewer experts are in use than `top_k`, the other ids are -1, as under expert parallelism.
    """
    tokens, top_k, rng = problem.m, problem.fusion.top_k, random.Random(0)
    found = []
    for routing in routings(problem):
        in_order = [expert for expert, (rows, _, _) in enumerate(routing) for _ in range(rows)]
        in_order += [-1] * (tokens * top_k - len(in_order))
        columns = (in_order[tokens * slot : tokens * (slot + 1)] for slot in range(top_k))
        shuffled = [rng.sample(column, tokens) for column in columns]
        found.append(tuple(itertools.chain.from_iterable(zip(*shuffled, strict=True))))
    return tuple(found)


@lru_cache(maxsize=256)
def layer_products(problem: Problem) -> tuple[Problem, Problem]:
    """A whole layer's two grouped products, on its routings: gate and up together, then down."""
    counts = tuple(tuple(size[0] for size in routing) for routing in routings(problem))
    rows, groups = sum(counts[0]), problem.groups or 1
    formats = ("dtype", "scales", "fast_accum", "out_dtype", "weight_format")
    shared = {key: getattr(problem, key) for key in formats}
    return (
        Problem.experts(rows, 2 * problem.n, problem.k, groups, expert_counts=counts, **shared),
        Problem.experts(rows, problem.k, problem.n, groups, expert_counts=counts, **shared),
    )


def _usual_popularities(experts: int, rng: random.Random) -> Iterator[Sequence[float]]:
    popularity = [rank**-0.5 for rank in range(1, experts + 1)]
    for _ in range(ROUTINGS):
        rng.shuffle(popularity)
        yield popularity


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
    one, total = problem.row_major, 0.0
    for name, tensor in one.tensors.items():
        if not tensor.is_matrix:
            continue
        # A layer reads and writes each token once, however many experts it goes to.
        once = one.kind == "moe" and tensor.rows.side == "m"
        for size, count in [((one.m, one.n, one.k), 1.0)] if once else size_counts(one):
            unread = size[2] * (size[2] - 1) / 2 if one.kind == "trmm" and name == "a" else 0
            total += count * (tensor.elements(size) - unread) * tensor.element.size
    return total


def reaches_power_cap(problem: Problem) -> bool:
    """Whether it has so much arithmetic that a GPU lowers its clock when it runs on and on."""
    return problem.flops > _HOT_INTENSITY * traffic_bytes(problem)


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
