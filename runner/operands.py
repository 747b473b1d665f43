"""A problem's random operands on the device, in several sets that launches rotate through."""

import itertools
import struct

from tiletune.runner.driver import Memory
from tiletune.runner.launch import Arguments, Product
from tiletune.runner.placement import GUARD, Placed, needs_dense_triangle, place
from tiletune.runner.support import PART_CODES, POISON, TYPE_CODES, Fill, Support
from tiletune.space.dtypes import DTYPES
from tiletune.space.problem import Problem


class Operands:
    """Everything outside the matrices is poison, and so is the triangle that must not be read.

    Launch number `turn` uses set `turn % sets` and routing `turn % routings`.
    """

    def __init__(self, problem: Problem, support: Support, memory: Memory) -> None:
        self.problem = problem
        self.placement = place(problem, support.device.hardware.l2_bytes)
        self.size = DTYPES[problem.dtype].size
        self.type_code = TYPE_CODES[DTYPES[problem.dtype].storage]
        self.triangle = {"left": "a", "right": "b", None: None}[problem.side]
        self._support, self._memory = support, memory

        self.lengths = dict(self.placement.lengths)
        if problem.beta:
            self.lengths["c"] = self.lengths["d"]
        if problem.bias:
            self.lengths["bias"] = -(-problem.n // 256) * 256 + GUARD
        if self.triangle and needs_dense_triangle(problem):
            self.lengths["dense"] = self.lengths[self.triangle]
        self._buffers = {}
        for name, length in self.lengths.items():
            size_bytes = length * self.size * self.placement.sets
            self._buffers[name] = memory.allocate(size_bytes)
            support.stream.set_bytes(self._buffers[name], POISON, size_bytes)
        self._fill_all()
        self._tables = self._upload_tables()

    def address(self, name: str, turn: int = 0, offset: int = 0) -> int | None:
        """Of an element in a buffer, or None if the problem has no such operand."""
        if name not in self._buffers:
            return None
        first = turn % self.placement.sets * self.lengths[name]
        return self._buffers[name] + (first + offset) * self.size

    def product(self, placed: Placed, turn: int) -> Product:
        offsets = {"a": placed.a, "b": placed.b, "c": placed.d, "d": placed.d}
        pointers = [self.address(name, turn, offset) for name, offset in offsets.items()]
        strides = (placed.lda, placed.ldb, placed.n, placed.n)
        return Product(placed.m, placed.n, placed.k, *pointers, *strides)

    def products(self, turn: int) -> list[Product]:
        """The non-empty products of a launch."""
        routing = self.placement.routings[turn % len(self.placement.routings)]
        return [self.product(placed, turn) for placed in routing if placed.m]

    def arguments(self, turn: int) -> Arguments:
        problem = self.problem
        m, n, k = problem.m, problem.n, problem.k
        table = self._tables[turn % len(self._tables)] if self._tables else None
        return Arguments(
            product=self.product(self.placement.wholes[0], turn),
            batch=problem.batch,
            groups=problem.groups or 0,
            stride_a=m * k,
            stride_b=k * n,
            stride_c=m * n,
            stride_d=m * n,
            alpha=problem.alpha,
            beta=problem.beta,
            bias=self.address("bias", turn),
            offsets=table if problem.has_experts else None,
            products=table if problem.sizes else None,
        )

    def _fill_all(self) -> None:
        copies = self.placement.copies
        for whole in self.placement.wholes:
            factors = {
                "a": (whole.a, whole.m * whole.k * copies["a"]),
                "b": (whole.b, whole.k * whole.n * copies["b"]),
            }
            for seed, (name, (offset, count)) in enumerate(factors.items()):
                self._fill(name, offset, count, seed, triangle=name == self.triangle)
                if name == self.triangle:
                    self._fill("dense", offset, count, seed, triangle=True)
            self._fill("c", whole.d, whole.m * whole.n * copies["d"], seed=2)
        self._fill("bias", 0, self.problem.n, seed=3)

    def _fill(self, name: str, offset: int, count: int, seed: int, triangle: bool = False) -> None:
        if name not in self._buffers:
            return
        problem = self.problem
        fill = Fill(self.address(name, 0, offset), count, self.lengths[name], seed + 4 * offset)
        fill.type = self.type_code
        if triangle:
            lower = (problem.fill == "lower") == (problem.layout[0] == "r")
            fill.order, fill.part = problem.k, PART_CODES["lower" if lower else "upper"]
            fill.unit, fill.dense = problem.diag == "unit", name == "dense"
        self._support.run("fill", fill, self._support.blocks_for(count), self.placement.sets)

    def _upload_tables(self) -> list[int]:
        """Experts' offsets for each routing, or the list of products for each set."""
        placement, tables = self.placement, []
        if self.problem.has_experts:
            for routing in placement.routings:
                ends = itertools.accumulate(placed.m for placed in routing)
                tables.append(struct.pack(f"{len(routing)}i", *ends))
        elif self.problem.sizes:
            for turn in range(placement.sets):
                tables.append(b"".join(bytes(self.product(p, turn)) for p in placement.wholes))
        if not tables:
            return []
        first = self._memory.allocate(sum(map(len, tables)))
        self._support.stream.upload(first, b"".join(tables))
        return [first + index * len(tables[0]) for index in range(len(tables))]
