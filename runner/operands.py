"""A problem's random operands on the device, in several sets that launches rotate through."""

import itertools
import struct
from collections.abc import Callable
from typing import NamedTuple

from tiletune.runner.driver import Memory
from tiletune.runner.launch import Arguments, Product
from tiletune.runner.placement import Placed, buffers, place
from tiletune.runner.reference.kernels import PART_CODES, POISON, TYPE_CODES, Fill, Support
from tiletune.space.dtypes import STORED
from tiletune.space.problem import Problem

Launch = Callable[[int], None]
"""Enqueues one launch, on the operands of the iteration that it is given."""


class Buffer(NamedTuple):
    """One operand in all sets. `length` is the elements of one set, each of `parts` reals."""

    start: int
    length: int
    size: int
    type_code: int
    parts: int


class Vectors(NamedTuple):
    """The addresses of a product's bias and scales, where it has them."""

    bias: int | None
    scale_a: int | None
    scale_b: int | None


class Operands:
    """Everything outside the matrices is poison, and so is the triangle that must not be read.

    Launch number `iteration` uses set `iteration % sets` and routing `iteration % routings`.
    """

    def __init__(
        self, problem: Problem, support: Support, memory: Memory, rotate: bool = True
    ) -> None:
        self.problem = problem
        self.placement = place(problem, support.device.hardware.l2_bytes if rotate else 1)
        self.triangle = {"left": "a", "right": "b", None: None}[problem.side]
        self.support, self._memory = support, memory
        self.buffers: dict[str, Buffer] = {}
        for name, (dtype, length) in buffers(problem, self.placement).items():
            stored = STORED[dtype]
            size, code = stored.size, TYPE_CODES[stored.real]
            start = memory.allocate(length * size * self.placement.sets)
            support.stream.set_bytes(start, POISON, length * size * self.placement.sets)
            self.buffers[name] = Buffer(start, length, size, code, stored.parts)
        self._fill_all()
        self._tables = self._upload_tables()

    def address(self, name: str, iteration: int = 0, offset: int = 0) -> int | None:
        """Of an element in a buffer, or None if the problem has no such operand."""
        if (buffer := self.buffers.get(name)) is None:
            return None
        return (
            buffer.start + (iteration % self.placement.sets * buffer.length + offset) * buffer.size
        )

    def vectors(self, placed: Placed, iteration: int) -> Vectors:
        per_row = self.problem.scales == "row"
        return Vectors(
            self.address("bias", iteration),
            self.address("scale_a", iteration, placed.row * per_row),
            self.address("scale_b", iteration, placed.expert * (placed.n if per_row else 1)),
        )

    def product(self, placed: Placed, iteration: int) -> Product:
        offsets = {"a": placed.a, "b": placed.b, "c": placed.d, "d": placed.d}
        pointers = [self.address(name, iteration, offset) for name, offset in offsets.items()]
        strides = (placed.lda, placed.ldb, placed.n, placed.n)
        return Product(placed.m, placed.n, placed.k, *pointers, *strides)

    def placed(self, iteration: int) -> list[Placed]:
        """The non-empty products of a launch."""
        routing = self.placement.routings[iteration % len(self.placement.routings)]
        return [placed for placed in routing if placed.m]

    def products(self, iteration: int) -> list[Product]:
        return [self.product(placed, iteration) for placed in self.placed(iteration)]

    def arguments(self, iteration: int) -> Arguments:
        problem = self.problem
        m, n, k = problem.m, problem.n, problem.k
        table = self._tables[iteration % len(self._tables)] if self._tables else None
        return Arguments(
            product=self.product(self.placement.wholes[0], iteration),
            batch=problem.batch,
            groups=problem.groups or 0,
            stride_a=m * k,
            stride_b=k * n,
            stride_c=m * n,
            stride_d=m * n,
            alpha=problem.alpha,
            beta=problem.beta,
            **self.vectors(self.placement.wholes[0], iteration)._asdict(),
            scale_step=problem.scales == "row",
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
        self._fill("scale_a", 0, self.problem.m, seed=4)
        self._fill("scale_b", 0, self.problem.n * copies["b"], seed=5)

    def _fill(self, name: str, offset: int, count: int, seed: int, triangle: bool = False) -> None:
        if (buffer := self.buffers.get(name)) is None:
            return
        problem, count = self.problem, count * buffer.parts
        start, stride = self.address(name, 0, offset), buffer.length * buffer.parts
        fill = Fill(start, count, stride, seed + 8 * offset, complex=buffer.parts > 1)
        fill.type, fill.scales = buffer.type_code, name.startswith("scale")
        if triangle:
            lower = (problem.fill == "lower") == (problem.layout[0] == "r")
            fill.order, fill.part = problem.k, PART_CODES["lower" if lower else "upper"]
            fill.unit, fill.dense = problem.diag == "unit", name == "dense"
            fill.conjugate = problem.conj and name == "dense"
        self.support.run("fill", fill, self.support.blocks_for(count), self.placement.sets)

    def _upload_tables(self) -> list[int]:
        """Experts' offsets for each routing, or the list of products for each set."""
        placement, tables = self.placement, []
        if self.problem.has_experts:
            for routing in placement.routings:
                ends = itertools.accumulate(placed.m for placed in routing)
                tables.append(struct.pack(f"{len(routing)}i", *ends))
        elif self.problem.sizes:
            for iteration in range(placement.sets):
                tables.append(b"".join(bytes(self.product(p, iteration)) for p in placement.wholes))
        if not tables:
            return []
        first = self._memory.allocate(sum(map(len, tables)))
        self.support.stream.upload(first, b"".join(tables))
        return [first + index * len(tables[0]) for index in range(len(tables))]
