"""A problem's random operands on the device, in several sets that launches rotate through."""

import itertools
import struct
from collections.abc import Callable
from typing import NamedTuple

from tiletune.formats.abi import SCALE_STEPS, Arguments, Layer, Product, Strides
from tiletune.runner.driver import Memory
from tiletune.runner.placement import GUARD, Placed, buffers, place
from tiletune.runner.support.kernels import PART_CODES, POISON, TYPE_CODES, Fill, Support
from tiletune.space.problem import Problem
from tiletune.space.workload import expert_ids

# The root mean square of random 4-bit codes, by which their scales are divided.
CODE_SIZES = {"int4": 4.6, "uint4": 6.5, "e2m1": 2.9}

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
        self.tensors = buffers(problem)
        for name, tensor in self.tensors.items():
            stored, length = tensor.element, self.placement.lengths[name]
            size, code = stored.size, TYPE_CODES[stored.real]
            start = memory.allocate(length * size * self.placement.sets)
            support.stream.set_bytes(start, POISON, length * size * self.placement.sets)
            self.buffers[name] = Buffer(start, length, size, code, stored.parts)
        for whole, name in itertools.product(self.placement.wholes, self.tensors):
            self._fill(name, whole)
        self._tables = self._upload_tables()

    def address(self, name: str, iteration: int = 0, offset: int = 0) -> int | None:
        """Of an element in a buffer, or None if the problem has no such operand."""
        if (buffer := self.buffers.get(name)) is None:
            return None
        return (
            buffer.start + (iteration % self.placement.sets * buffer.length + offset) * buffer.size
        )

    def locate(self, name: str, placed: Placed, iteration: int = 0) -> int | None:
        """The address of one product's part of a tensor, or None if there is no such tensor."""
        if (tensor := self.tensors.get(name)) is None:
            return None
        matrix = {"c": "d", "dense": self.triangle}.get(name) or name
        if matrix in ("a", "b", "d"):
            return self.address(name, iteration, getattr(placed, matrix))
        whole = self.placement.wholes[0].size
        rows = placed.row * tensor.strides(whole)[0] * (tensor.rows.side == "m")
        copies = placed.expert * tensor.elements(whole) * (tensor.copies > 1)
        return self.address(name, iteration, GUARD + rows + copies)

    def strides(self, name: str) -> Strides:
        """Of a tensor of scales; all 0 if there is none."""
        if (tensor := self.tensors.get(name)) is None:
            return Strides()
        whole = self.placement.wholes[0].size
        return Strides(*tensor.strides(whole), tensor.elements(whole) * (tensor.copies > 1))

    def vectors(self, placed: Placed, iteration: int) -> Vectors:
        return Vectors(*(self.locate(name, placed, iteration) for name in Vectors._fields))

    def product(self, placed: Placed, iteration: int) -> Product:
        pointers = [self.locate(name, placed, iteration) for name in "abcd"]
        ldd = self.tensors["d"].contiguous.of(placed.size)
        return Product(*placed.size, *pointers, placed.lda, placed.ldb, ldd, ldd)

    def placed(self, iteration: int) -> list[Placed]:
        """The non-empty products of a launch."""
        routing = self.placement.routings[iteration % len(self.placement.routings)]
        return [placed for placed in routing if placed.m]

    def products(self, iteration: int) -> list[Product]:
        return [self.product(placed, iteration) for placed in self.placed(iteration)]

    def arguments(self, iteration: int) -> Arguments:
        """All of a launch but its workspace and options."""
        problem, whole = self.problem, self.placement.wholes[0]
        size = problem.m, problem.n, problem.k
        stride_a, stride_b, stride_d = (self.tensors[name].elements(size) for name in "abd")
        table = self._tables[iteration % len(self._tables)] if self._tables else None
        return Arguments(
            product=self.product(whole, iteration),
            batch=problem.batch,
            groups=problem.groups or 0,
            stride_a=stride_a,
            stride_b=stride_b,
            stride_c=stride_d,
            stride_d=stride_d,
            alpha=problem.alpha,
            beta=problem.beta,
            **self.vectors(whole, iteration)._asdict(),
            group_scales_b=self.locate("group_scales_b", whole, iteration),
            zeros_b=self.locate("zeros_b", whole, iteration),
            scale_step=SCALE_STEPS.get(str(problem.scales), 0),
            scale_a_strides=self.strides("scale_a"),
            scale_b_strides=self.strides("scale_b"),
            offsets=table if problem.has_experts else None,
            products=table if problem.sizes else None,
            layer=self._layer(table, iteration) if problem.kind == "moe" else Layer(),
        )

    def _layer(self, ids: int | None, iteration: int) -> Layer:
        whole, down = self.placement.wholes[0], self.tensors["down"]
        names = ["routing_weights", "down", "bias_down", "scale_down"]
        names += ["group_scales_down", "zeros_down"]
        return Layer(
            **{name: self.locate(name, whole, iteration) for name in names},
            expert_ids=ids,
            id_bytes=4,
            top_k=self.problem.top_k,
            ld_down=down.contiguous.of(whole.size),
            stride_down=down.elements(whole.size),
            scale_down_strides=self.strides("scale_down"),
        )

    def _fill(self, name: str, whole: Placed) -> None:
        """Write random numbers into one product's part of a tensor, in every set."""
        problem, tensor, buffer = self.problem, self.tensors[name], self.buffers[name]
        if tensor.content == "output":
            return
        original = self.triangle if name == "dense" else name  # the two get the same numbers
        seed = list(self.tensors).index(str(original)) + len(self.tensors) * whole.d
        count = tensor.elements(whole.size) * tensor.copies * buffer.parts
        fill = Fill(self.locate(name, whole), count, buffer.length * buffer.parts, seed)
        fill.type, fill.complex = buffer.type_code, buffer.parts > 1
        fill.scales = tensor.content == "scales"
        fill.gain = tensor.fan_in.of(whole.size) ** -0.5
        if name.startswith("group_scales") and (packed := problem.numerics.b.packed):
            fill.gain /= CODE_SIZES[packed.codes]
        if original == self.triangle:
            lower = (problem.fill == "lower") == (problem.layout[0] == "r")
            fill.order, fill.part = problem.k, PART_CODES["lower" if lower else "upper"]
            fill.unit, fill.dense = problem.diag == "unit", name == "dense"
            fill.conjugate = problem.conj and name == "dense"
        self.support.run("fill", fill, self.support.blocks_for(count), self.placement.sets)

    def _upload_tables(self) -> list[int]:
        """Experts' offsets or ids for each routing, or the list of products for each set."""
        placement, tables = self.placement, []
        if self.problem.has_experts:
            for routing in placement.routings:
                ends = itertools.accumulate(placed.m for placed in routing)
                tables.append(struct.pack(f"{len(routing)}i", *ends))
        elif self.problem.kind == "moe":
            tables = [struct.pack(f"{len(ids)}i", *ids) for ids in expert_ids(self.problem)]
        elif self.problem.sizes:
            for iteration in range(placement.sets):
                tables.append(b"".join(bytes(self.product(p, iteration)) for p in placement.wholes))
        if not tables:
            return []
        first = self._memory.allocate(sum(map(len, tables)))
        self.support.stream.upload(first, b"".join(tables))
        return [first + index * len(tables[0]) for index in range(len(tables))]
