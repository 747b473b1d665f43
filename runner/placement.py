"""Where a problem's matrices lie in memory, and how many copies rotate. No GPU is needed."""

import math
from dataclasses import dataclass

from tiletune.space.dtypes import DTYPES, STORED
from tiletune.space.problem import Problem
from tiletune.space.workload import routings, traffic_bytes

GUARD = 8192  # elements before, between and after the matrices
ROTATION_L2S = 4  # twice would do for an LRU cache; the L2 is not one
MOST_SETS = 510  # a graph holds a launch for each; smaller problems also sweep the L2


@dataclass(frozen=True)
class Placed:
    """One product. `a`, `b` and `d` are offsets in their buffers; C lies as D does.

    An expert's product also has its first `row` and its number, which locate its scales.
    """

    m: int
    n: int
    k: int
    a: int
    b: int
    d: int
    lda: int
    ldb: int
    row: int = 0
    expert: int = 0


@dataclass(frozen=True)
class Placement:
    """The layout of one set of operands. Everything counts elements.

    Attributes:
        wholes: The products whose matrices are filled: one, or one for each listed size.
        copies: How many of each matrix follow one another: batches, or experts' weights.
        routings: The products of a launch, for each routing.
        lengths: Of the buffers `a`, `b` and `d`, guards included.
        sets: The copies of all buffers that launches rotate through.
    """

    wholes: tuple[Placed, ...]
    copies: dict[str, int]
    routings: tuple[tuple[Placed, ...], ...]
    lengths: dict[str, int]
    sets: int

    @property
    def cycle(self) -> int:
        """The launches after which every set and every routing has had its turn."""
        return math.lcm(self.sets, len(self.routings))


def place(problem: Problem, l2_bytes: int) -> Placement:
    """Pack a row-major problem's matrices, with guards around them."""
    left, right = problem.factor_layouts
    weights = problem.groups if problem.has_experts else None
    copies = {"a": problem.batch, "b": weights or problem.batch, "d": problem.batch}
    ends = dict.fromkeys("abd", GUARD)
    wholes = []
    for m, n, k in problem.sizes or ((problem.m, problem.n, problem.k),):
        lda, ldb = k if left == "r" else m, n if right == "r" else k
        wholes.append(Placed(m, n, k, ends["a"], ends["b"], ends["d"], lda, ldb))
        for name, elements in (("a", m * k), ("b", k * n), ("d", m * n)):
            ends[name] += -(-elements * copies[name] // 256) * 256 + GUARD

    every = [tuple(wholes)]
    if problem.has_experts:
        whole, every = wholes[0], []
        for routing in routings(problem):
            products, row = [], 0
            for expert, (m, n, k) in enumerate(routing):
                a = whole.a + row * (k if left == "r" else 1)
                b, d = whole.b + expert * k * n, whole.d + row * n
                products.append(Placed(m, n, k, a, b, d, whole.lda, whole.ldb, row, expert))
                row += m
            every.append(tuple(products))

    sets = min(MOST_SETS, math.ceil(ROTATION_L2S * l2_bytes / traffic_bytes(problem)))
    if sets > 1:
        sets = -(-sets // len(every)) * len(every)
    return Placement(tuple(wholes), copies, tuple(every), ends, sets)


def needs_dense_triangle(problem: Problem) -> bool:
    """Whether a baseline needs the triangle written out: masked, and conjugated if that is asked.

    cuBLAS has a TRMM only at the accuracy of f32 and f64, and conjugates only as it transposes.
    """
    if problem.conj:
        return problem.layout[0] == "r"
    return problem.kind == "trmm" and DTYPES[problem.dtype].real not in ("f32", "f64")


def buffers(problem: Problem, placement: Placement) -> dict[str, tuple[str, int]]:
    """The element type and the length of each buffer in a set."""
    dtype, lengths = DTYPES[problem.dtype], placement.lengths

    def vector(name: str, count: int) -> tuple[str, int]:
        return name, -(-count // 256) * 256 + GUARD

    found = {name: (dtype.storage, lengths[name]) for name in "ab"}
    found["d"] = dtype.output, lengths["d"]
    if problem.beta:
        found["c"] = found["d"]
    if problem.bias:
        found["bias"] = vector(dtype.output, problem.n)
    if problem.scales:
        found["scale_a"] = vector("f32", problem.m)
        found["scale_b"] = vector("f32", problem.n * placement.copies["b"])
    if needs_dense_triangle(problem):
        found["dense"] = found["b" if problem.side == "right" else "a"]
    return found


def footprint_bytes(problem: Problem, l2_bytes: int) -> int:
    """The device memory that tuning a problem takes: operands, and a reference a routing."""
    placement = place(problem, l2_bytes)
    one_set = sum(STORED[t].size * length for t, length in buffers(problem, placement).values())
    reference = 8 * DTYPES[problem.dtype].parts * placement.lengths["d"]
    return one_set * placement.sets + reference * len(placement.routings)
