"""The 16-bit twin of a problem with 4-bit weights, which cuBLAS can compute."""

import itertools
from dataclasses import replace

from tiletune.formats.abi import Product
from tiletune.runner.driver import Memory
from tiletune.runner.operands import Operands
from tiletune.runner.placement import Placed
from tiletune.runner.reference.product import factor
from tiletune.runner.support.kernels import Widen


class WidenedOperands(Operands):
    """The same operands, but for the weights, which are widened once, here, and not in a launch.

    The weights rotate through fewer sets. So only the launches that are verified, which are the
    first of each routing, have the weights of the 4-bit launch with the same number.
    """

    def __init__(self, packed: Operands, memory: Memory) -> None:
        vars(self).update(vars(packed))
        problem, whole = packed.problem, packed.placement.wholes[0]
        self.problem = replace(problem, weight_format=None)
        self._experts, count = problem.groups or 1, problem.n * problem.k
        self._start = memory.allocate(2 * self.placement.widened_sets * self._experts * count)
        words, element = self.tensors["b"].elements(whole.size), self.buffers["a"].type_code
        for iteration, expert in itertools.product(
            range(self.placement.widened_sets), range(self._experts)
        ):
            placed = replace(whole, b=whole.b + expert * words, expert=expert)
            codes, weights = (
                factor(packed, "b", placed, iteration),
                self._weights(placed, iteration),
            )
            job = Widen(codes, weights, problem.n, problem.k, element)
            self.support.run("widen", job, self.support.blocks_for(count))

    def product(self, placed: Placed, iteration: int) -> Product:
        product = super().product(placed, iteration)
        product.b, product.ldb = self._weights(placed, iteration), placed.k
        return product

    def _weights(self, placed: Placed, iteration: int) -> int:
        matrix = iteration % self.placement.widened_sets * self._experts + placed.expert
        return self._start + 2 * matrix * placed.n * placed.k
