"""Holding a kernel's output against a reference of higher precision."""

import ctypes
import math
from collections.abc import Callable
from functools import partial

from tiletune.runner.driver import Graph, Memory
from tiletune.runner.operands import Operands
from tiletune.runner.placement import Placed
from tiletune.runner.reference.kernels import (
    PART_CODES,
    POISON,
    REFERENCE_TILE,
    REFERENCES_AT_ONCE,
    Compare,
    Factor,
    Reference,
    References,
    Support,
    Tally,
)
from tiletune.runner.reference.tolerance import Tolerance
from tiletune.runner.result import Result, Status
from tiletune.space.dtypes import DTYPES

Launch = Callable[[int], None]
"""Enqueues one launch, on the operands of a turn."""


class Verifier:
    """One reference for each routing, in f64, laid out like the output's buffer and its guards."""

    def __init__(self, operands: Operands, support: Support, memory: Memory) -> None:
        self._operands, self._support = operands, support
        self._output = operands.buffers["d"]
        self._length = self._output.length * self._output.parts
        self._tally = memory.allocate(ctypes.sizeof(Tally))
        self.references: list[int] = []
        for turn in range(len(operands.placement.routings)):
            self.references.append(memory.allocate(8 * self._length))
            support.stream.set_bytes(self.references[-1], POISON, 8 * self._length)
            self._compute([self._reference(placed, turn) for placed in operands.placed(turn)])

    def check(self, launch: Launch, tolerance: Tolerance) -> Result:
        """Run on every routing, from a graph, into a poisoned output."""
        stream, operands = self._support.stream, self._operands
        launch(0)  # libraries set themselves up on a first call, which a capture cannot hold
        worst, type_code = 0.0, self._output.type_code
        for turn, reference in enumerate(self.references):
            output = operands.address("d", turn)
            assert output is not None
            stream.set_bytes(output, POISON, self._output.length * self._output.size)
            stream.set_bytes(self._tally, 0, ctypes.sizeof(Tally))
            graph = Graph(stream, partial(launch, turn))
            graph.replay()
            limits = (tolerance.relative, tolerance.absolute)
            job = Compare(output, reference, self._tally, self._length, *limits, type_code)
            self._support.run("compare", job, self._support.blocks_for(self._length))
            tally = Tally.from_buffer_copy(stream.download(self._tally, ctypes.sizeof(Tally)))
            result = self._judge(tally, tolerance)
            if not result.ok:
                return result
            worst = max(worst, result.error or 0.0)
        return Result(Status.OK, error=worst)

    def _judge(self, tally: Tally, tolerance: Tolerance) -> Result:
        error = math.sqrt(tally.error_squares / (tally.reference_squares or 1))
        if tally.stray:
            return Result(
                Status.OUT_OF_BOUNDS, f"wrote {tally.stray:,} elements outside its output"
            )
        if tally.unwritten == tally.outputs:
            return Result(Status.NO_OUTPUT, f"wrote none of its {tally.outputs:,} outputs")
        if tally.wrong:
            unwritten = f" ({tally.unwritten:,} never written)" if tally.unwritten else ""
            message = (
                f"{tally.wrong:,} of {tally.outputs:,} outputs are wrong{unwritten}, "
                f"the last at {self._position(tally.last_bad // self._output.parts)}"
            )
            return Result(Status.WRONG_RESULT, message, error=error)
        if not tolerance.allows(tally.error_squares, tally.reference_squares, tally.outputs):
            message = f"the overall error is {error:.2e}, and the limit {tolerance.overall:.2e}"
            return Result(Status.WRONG_RESULT, message, error=error)
        return Result(Status.OK, error=error)

    def _position(self, index: int) -> str:
        wholes = self._operands.placement.wholes
        group = max(number for number, whole in enumerate(wholes) if whole.d <= index)
        row, column = divmod(index - wholes[group].d, wholes[group].n)
        return f"row {row}, column {column}" + (f" of group {group}" if len(wholes) > 1 else "")

    def _compute(self, jobs: list[Reference]) -> None:
        compensated = DTYPES[self._operands.problem.dtype].real == "f64"
        name = "reference_compensated" if compensated else "reference"
        for first in range(0, len(jobs), REFERENCES_AT_ONCE):
            some = tuple(jobs[first : first + REFERENCES_AT_ONCE])
            self._support.run(name, References(some), max(job.blocks for job in some), len(some))

    def _reference(self, placed: Placed, turn: int) -> Reference:
        operands, problem = self._operands, self._operands.problem
        p = operands.product(placed, turn)
        left_layout, right_layout = problem.factor_layouts
        left = Factor(p.a, *((p.lda, 1) if left_layout == "r" else (1, p.lda)), p.m * p.k)
        right = Factor(p.b, *((1, p.ldb) if right_layout == "r" else (p.ldb, 1)), p.k * p.n)
        if problem.side == "left":
            left.part, left.unit = PART_CODES[problem.fill], problem.diag == "unit"
        elif problem.side == "right":  # seen as [n, k], it is the other triangle
            right.part = PART_CODES["upper" if problem.fill == "lower" else "lower"]
            right.unit = problem.diag == "unit"
        parts = self._output.parts
        left.k_doubled = right.k_doubled = right.outer_doubled = parts > 1
        (right if problem.side == "right" else left).conjugate = problem.conj
        n, k = p.n * parts, p.k * parts
        bias, left.scales, right.scales = operands.vectors(placed, turn)
        return Reference(
            *(left, right, p.c, bias),
            *(self.references[turn] + 8 * parts * placed.d, problem.alpha, problem.beta),
            *(p.m, n, k, *(operands.buffers[name].type_code for name in "ad")),
            problem.scales == "row",
            problem.batch * -(-p.m // REFERENCE_TILE) * -(-n // REFERENCE_TILE),
        )
