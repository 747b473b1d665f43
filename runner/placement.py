"""Where a problem's matrices lie in memory, and how many copies rotate. No GPU is needed."""

import math
from dataclasses import dataclass

from tiletune.space.dtypes import DTYPES
from tiletune.space.problem import Problem
from tiletune.space.tensors import Size, Tensor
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

    @property
    def size(self) -> Size:
        return self.m, self.n, self.k


@dataclass(frozen=True)
class Placement:
    """The layout of one set of operands. Everything counts elements.

    Attributes:
        wholes: The products whose matrices are filled: one, or one for each listed size.
        routings: The products of a launch, for each routing.
        lengths: Of each tensor's buffer, guards included.
        sets: The copies of all buffers that launches rotate through.
    """

    wholes: tuple[Placed, ...]
    routings: tuple[tuple[Placed, ...], ...]
    lengths: dict[str, int]
    sets: int

    @property
    def cycle(self) -> int:
        """The launches after which every set and every routing has had its turn."""
        return math.lcm(self.sets, len(self.routings))

    @property
    def widened_sets(self) -> int:
        """The copies of 4-bit weights that a baseline needs in 16 bits, each 4 times the size."""
        routings = len(self.routings)
        return min(self.sets, -(-self.sets // (4 * routings)) * routings)


def place(problem: Problem, l2_bytes: int) -> Placement:
    """Pack a row-major problem's matrices, with guards around them."""
    tensors = buffers(problem)
    ends = dict.fromkeys(tensors, GUARD)
    wholes = []
    for size in problem.sizes or ((problem.m, problem.n, problem.k),):
        lds = (tensors[name].contiguous.of(size) for name in "ab")
        wholes.append(Placed(*size, ends["a"], ends["b"], ends["d"], *lds))
        for name, tensor in tensors.items():
            ends[name] += -(-tensor.elements(size) * tensor.copies // 256) * 256 + GUARD

    every = [tuple(wholes)] * len(routings(problem))  # a whole layer is one product to us
    if problem.has_experts:
        whole, every = wholes[0], []
        for routing in routings(problem):
            products, row = [], 0
            for expert, (m, n, k) in enumerate(routing):
                a = whole.a + row * tensors["a"].strides(whole.size)[0]
                b, d = whole.b + expert * tensors["b"].elements(whole.size), whole.d + row * n
                products.append(Placed(m, n, k, a, b, d, whole.lda, whole.ldb, row, expert))
                row += m
            every.append(tuple(products))

    sets = min(MOST_SETS, math.ceil(ROTATION_L2S * l2_bytes / traffic_bytes(problem)))
    if sets > 1:
        sets = -(-sets // len(every)) * len(every)
    return Placement(tuple(wholes), tuple(every), ends, sets)


def needs_dense_triangle(problem: Problem) -> bool:
    """Whether a baseline needs the triangle written out: masked, and conjugated if that is asked.

    cuBLAS has a TRMM only at the accuracy of f32 and f64, and conjugates only as it transposes.
    """
    if problem.conj:
        return problem.layout[0] == "r"
    return problem.kind == "trmm" and DTYPES[problem.dtype].real not in ("f32", "f64")


def buffers(problem: Problem) -> dict[str, Tensor]:
    """A set's tensors: all but the routing, and the triangle in full if a baseline needs it."""
    tensors = {name: t for name, t in problem.tensors.items() if t.content != "routing"}
    if needs_dense_triangle(problem):
        tensors["dense"] = tensors["b" if problem.side == "right" else "a"]
    return tensors


def footprint_bytes(problem: Problem, l2_bytes: int) -> int:
    """The device memory that tuning a problem takes: operands, and a reference a routing."""
    placement = place(problem, l2_bytes)
    one_set = sum(t.element.size * placement.lengths[name] for name, t in buffers(problem).items())
    reference = 8 * DTYPES[problem.dtype].parts * placement.lengths["d"]
    stages = 8 * problem.m * (problem.top_k or 0) * (problem.k + 3 * problem.n)  # of a layer's
    total = one_set * placement.sets + reference * len(placement.routings) + stages
    if problem.weight_format and problem.kind != "moe":
        total += 2 * placement.widened_sets * (problem.groups or 1) * problem.n * problem.k
    return total
