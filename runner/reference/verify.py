"""Holding a kernel's output against a reference of higher precision."""

import ctypes
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from tiletune.runner.driver import Graph, Memory
from tiletune.runner.operands import Launch, Operands
from tiletune.runner.reference.layer import compute_layer, poisoned_token
from tiletune.runner.reference.product import compute_reference
from tiletune.runner.reference.special_values import special_values
from tiletune.runner.reference.tolerance import Tolerance, layer_tolerance
from tiletune.runner.result import Result, Status
from tiletune.runner.support.kernels import (
    POISON,
    TYPE_CODES,
    Compare,
    ErrorStats,
    Support,
)

# The limit on one output of a layer stays this many times the unfused layer's worst error.
WIDENING, MOST_WIDENINGS = 1.5, 4


class Verifier:
    """One reference for each routing, in f64, laid out like the output's buffer and its guards."""

    def __init__(self, operands: Operands, support: Support, memory: Memory) -> None:
        self._operands, self._support = operands, support
        self._output = operands.buffers["d"]
        self._length = self._output.length * self._output.parts
        self._stats = memory.allocate(ctypes.sizeof(ErrorStats))
        self._is_layer = operands.problem.kind == "moe"
        compute = compute_layer if self._is_layer else compute_reference
        self.references: list[int] = []
        for iteration in range(len(operands.placement.routings)):
            self.references.append(memory.allocate(8 * self._length))
            support.stream.set_bytes(self.references[-1], POISON, 8 * self._length)
            compute(operands, iteration, self.references[-1])

    def check(self, launch: Launch, tolerance: Tolerance) -> Result:
        """Run on every routing, from a graph, into a poisoned output."""
        launch(0)  # libraries set themselves up on a first call, which a capture cannot hold
        worst = 0.0
        for iteration in range(len(self.references)):
            result = self._judge(self._compare(launch, iteration, tolerance), tolerance)
            if not result.ok:
                return result
            worst = max(worst, result.error or 0.0)
        return Result(Status.OK, error=worst)

    def check_special_values(
        self, launches: Sequence[Launch], tolerance: Tolerance
    ) -> list[Result]:
        """Run each on operands that hold infinities, NaN and the largest numbers."""
        plant = poisoned_token if self._is_layer else special_values
        limits = tolerance.for_special_values(self._operands.problem)
        with plant(self._operands, self.references[0]):
            found = [self._compare(launch, 0, limits) for launch in launches]
        cause = "with infinities, NaN and the largest numbers in its operands"
        return [
            Result(Status.WRONG_RESULT, f"{cause}, {self._wrong(stats)}")
            if stats.wrong
            else Result(Status.OK)
            for stats in found
        ]

    def unfused_layer_tolerance(self) -> Tolerance:
        """A whole layer's limits, from the error of its steps when each is rounded by itself."""
        every = []  # at a few tokens, each routing has an error of its own
        with closing(Memory()) as memory:
            unfused = memory.allocate(8 * self._length)
            for iteration in range(len(self.references)):
                self._support.stream.set_bytes(unfused, POISON, 8 * self._length)
                compute_layer(self._operands, iteration, unfused, rounded=True)
                compare = partial(self._stats_of, unfused, TYPE_CODES["f64"], iteration)
                limits = self._usual_limits(compare(Tolerance(0, 0, 0, 0)))
                # A clamped activation gives a few outputs many times the usual error.
                for _ in range(MOST_WIDENINGS):
                    if not compare(replace(limits, absolute=limits.absolute / WIDENING)).wrong:
                        break
                    limits = replace(limits, absolute=limits.absolute * WIDENING)
                every.append(limits)
        widest = max(every, key=lambda limits: limits.overall)
        return replace(widest, absolute=max(limits.absolute for limits in every))

    def _usual_limits(self, unfused: ErrorStats) -> Tolerance:
        error = math.sqrt(unfused.error_squares / unfused.reference_squares)
        magnitude = math.sqrt(unfused.reference_squares / unfused.outputs)
        return layer_tolerance(self._operands.problem, error, magnitude)

    def _compare(self, launch: Launch, iteration: int, tolerance: Tolerance) -> ErrorStats:
        stream, output = self._support.stream, self._operands.address("d", iteration)
        assert output is not None
        stream.set_bytes(output, POISON, self._output.length * self._output.size)
        graph = Graph(stream, partial(launch, iteration))
        graph.replay()
        return self._stats_of(output, self._output.type_code, iteration, tolerance)

    def _stats_of(
        self, output: int, type_code: int, iteration: int, tolerance: Tolerance
    ) -> ErrorStats:
        stream = self._support.stream
        stream.set_bytes(self._stats, 0, ctypes.sizeof(ErrorStats))
        job = Compare(
            *(output, self.references[iteration], self._stats, self._length),
            *(tolerance.relative, tolerance.absolute, tolerance.overflow),
            *(type_code, self._output.parts > 1),
        )
        self._support.run("compare", job, self._support.blocks_for(self._length))
        return ErrorStats.from_buffer_copy(stream.download(self._stats, ctypes.sizeof(ErrorStats)))

    def _judge(self, stats: ErrorStats, tolerance: Tolerance) -> Result:
        error = math.sqrt(stats.error_squares / (stats.reference_squares or 1))
        if stats.stray:
            return Result(
                Status.OUT_OF_BOUNDS, f"wrote {stats.stray:,} elements outside its output"
            )
        if stats.unwritten == stats.outputs:
            return Result(Status.NO_OUTPUT, f"wrote none of its {stats.outputs:,} outputs")
        if stats.wrong:
            return Result(Status.WRONG_RESULT, self._wrong(stats), error=error)
        if not tolerance.allows(stats.error_squares, stats.reference_squares, stats.outputs):
            message = f"the overall error is {error:.2e}, and the limit {tolerance.overall:.2e}"
            return Result(Status.WRONG_RESULT, message, error=error)
        return Result(Status.OK, error=error)

    def _wrong(self, stats: ErrorStats) -> str:
        unwritten = f" ({stats.unwritten:,} never written)" if stats.unwritten else ""
        return (
            f"{stats.wrong:,} of {stats.outputs:,} outputs are wrong{unwritten}, "
            f"the last at {self._position(stats.last_bad // self._output.parts)}"
        )

    def _position(self, index: int) -> str:
        wholes = self._operands.placement.wholes
        group = max(number for number, whole in enumerate(wholes) if whole.d <= index)
        width = self._operands.tensors["d"].columns.of(wholes[group].size)
        row, column = divmod(index - wholes[group].d, width)
        return f"row {row}, column {column}" + (f" of group {group}" if len(wholes) > 1 else "")
