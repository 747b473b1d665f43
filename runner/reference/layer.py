"""Computing a whole expert layer's reference on the GPU, step by step, in f64."""

import array
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from tiletune.runner.driver import Memory
from tiletune.runner.operands import Operands
from tiletune.runner.reference.product import factor, run_products, tiles
from tiletune.runner.support.kernels import (
    TYPE_CODES,
    Activate,
    Combine,
    Factor,
    PrepareRows,
    Reference,
)
from tiletune.space.numerics import SCALE_BLOCK
from tiletune.space.tensors import ACTIVATIONS
from tiletune.space.workload import expert_ids, routings

_F64 = TYPE_CODES["f64"]


def compute_layer(operands: Operands, iteration: int, into: int, rounded: bool = False) -> None:
    """Write what a launch should give to `into`, which is laid out like the output's buffer.

    Args:
        rounded: Round and quantize after each step, as an unfused layer does. Otherwise only the
            weights are as coarse as their format.
    """
    problem, support, whole = operands.problem, operands.support, operands.placement.wholes[0]
    (tokens, width, hidden), top_k = whole.size, problem.fusion.top_k
    ids = expert_ids(problem)[iteration]
    slots = sorted((slot for slot, expert in enumerate(ids) if expert >= 0), key=ids.__getitem__)
    row_of = {slot: row for row, slot in enumerate(slots)}
    stored = operands.buffers["d"].type_code
    rounded_to, scaling = (stored, problem.numerics.a.scaling) if rounded else (_F64, None)

    with closing(Memory()) as memory:

        def uploaded(numbers: Sequence[int]) -> int:
            address = memory.allocate(4 * len(numbers))
            support.stream.upload(address, array.array("i", numbers).tobytes())
            return address

        def prepare(
            source: int | None, sources: int | None, kind: int, to: int, count: int
        ) -> None:
            group = (scaling.k or count) if scaling else SCALE_BLOCK
            sizes = len(slots), count, group
            job = PrepareRows(source, sources, to, *sizes, kind, rounded_to, scaling is not None)
            support.run("prepare_rows", job, support.blocks_for(len(slots) * count))

        rows, both, activated = (
            memory.allocate(8 * len(slots) * count) for count in (hidden, 2 * width, width)
        )
        sources = uploaded([slot // top_k for slot in slots])
        prepare(operands.locate("a", whole, iteration), sources, stored, rows, hidden)
        _multiply(operands, iteration, ("b", "bias"), rows, both)
        activation = ACTIVATIONS.index(str(problem.activation))
        gating = Activate(both, activated, len(slots), width, activation, rounded_to)
        support.run("activate", gating, support.blocks_for(len(slots) * width))
        prepare(activated, None, _F64, activated, width)
        _multiply(operands, iteration, ("down", "bias_down"), activated, rows)
        summing = Combine(
            *(rows, uploaded([row_of.get(slot, -1) for slot in range(len(ids))])),
            *(operands.locate("routing_weights", whole, iteration), into + 8 * whole.d),
            *(tokens, hidden, top_k, rounded_to),
        )
        support.run("combine", summing, support.blocks_for(tokens * hidden))
        support.stream.synchronize()


@contextmanager
def poisoned_token(operands: Operands, reference: int) -> Iterator[None]:
    """Put a NaN in the last token, as padding may hold. It must reach that token's output alone."""
    stream, whole = operands.support.stream, operands.placement.wholes[0]
    last_row = (whole.m - 1) * whole.k
    planted = {
        operands.address("a", 0, whole.a + last_row) or 0: struct.pack("H", 0x7FFF),
        reference + 8 * (whole.d + last_row): struct.pack("d", math.nan) * whole.k,
    }
    originals = {at: stream.download(at, len(content)) for at, content in planted.items()}
    for at, content in planted.items():
        stream.upload(at, content)
    yield
    for at, content in originals.items():
        stream.upload(at, content)


def _multiply(
    operands: Operands, iteration: int, names: tuple[str, str], left: int, into: int
) -> None:
    """Each expert's sorted rows by its weights, plus its bias."""
    whole, weights = operands.placement.wholes[0], operands.tensors[names[0]]
    k, n = weights.rows._replace(block=1).of(whole.size), weights.columns.of(whole.size)
    jobs, row = [], 0
    for expert, (m, _, _) in enumerate(routings(operands.problem)[iteration]):
        placed = replace(whole, b=whole.b + expert * weights.elements(whole.size), expert=expert)
        rows = Factor(left + 8 * row * k, k, 1, type=_F64)
        factors = rows, factor(operands, names[0], placed, iteration)
        bias, output_type = operands.locate(names[1], placed, iteration), operands.buffers["d"]
        sizes = m, n, k, output_type.type_code, tiles(m, n)
        jobs += [Reference(*factors, None, bias, into + 8 * row * n, 1, 0, *sizes)] * (m > 0)
        row += m
    run_products(operands.support, jobs)
