"""Computing a product's reference on the GPU, in f64."""

from collections.abc import Sequence

from tiletune.runner.operands import Operands
from tiletune.runner.placement import Placed
from tiletune.runner.support.kernels import (
    CODE_KINDS,
    PART_CODES,
    REFERENCE_TILE,
    REFERENCES_AT_ONCE,
    Factor,
    Reference,
    References,
    Support,
)
from tiletune.space.problem import MAX_EXTENT


def compute_reference(operands: Operands, iteration: int, into: int, border: bool = False) -> None:
    """Write what a launch should give to `into`, which is laid out like the output's buffer.

    Args:
        border: Compute only the first product's first row and first column of tiles.
    """
    products = operands.placed(iteration)[: 1 if border else None]
    jobs = [_job(operands, placed, iteration, into) for placed in products]
    jobs[0].border_only = border
    run_products(operands.support, jobs, operands.problem.numerics.multiply.real == "f64")


def run_products(support: Support, jobs: Sequence[Reference], compensated: bool = False) -> None:
    """With `compensated`, sums carry their rounding errors along, as f64 operands need."""
    name = "reference_compensated" if compensated else "reference"
    for first in range(0, len(jobs), REFERENCES_AT_ONCE):
        some = tuple(jobs[first : first + REFERENCES_AT_ONCE])
        support.run(name, References(some), max(job.blocks for job in some), len(some))


def tiles(m: int, n: int) -> int:
    """The blocks that the reference kernel needs for one output matrix."""
    return -(-m // REFERENCE_TILE) * -(-n // REFERENCE_TILE)


def factor(operands: Operands, name: str, placed: Placed, iteration: int) -> Factor:
    """One product's part of a tensor and of its scales, seen as a matrix [outer, k]."""
    tensor, is_left = operands.tensors[name], name == "a"
    size = placed.size if operands.problem.sizes else operands.placement.wholes[0].size
    strides = tensor.strides(size)[:: 1 if is_left else -1]
    found = Factor(operands.locate(name, placed, iteration), *strides, tensor.elements(size))
    found.type = operands.buffers[name].type_code
    if scales := operands.tensors.get(f"scale_{name}"):
        found.scales = operands.locate(f"scale_{name}", placed, iteration)
        found.scale_type = operands.buffers[f"scale_{name}"].type_code
        found.scale_outer_stride, found.scale_k_stride = scales.strides(size)
        found.outer_block = scales.rows.block if scales.rows.side else MAX_EXTENT
        found.k_block = scales.columns.block if scales.columns.side else MAX_EXTENT
    if not is_left and (packed := operands.problem.numerics.b.packed):
        named = f"group_scales_{name}"
        found.scales = operands.locate(named, placed, iteration)
        found.zeros = operands.locate(f"zeros_{name}", placed, iteration)
        found.scale_type, found.codes = operands.buffers[named].type_code, CODE_KINDS[packed.codes]
        found.scale_k_stride, found.scale_outer_stride = operands.tensors[named].strides(size)
        found.outer_block, found.k_block = 1, packed.group
    return found


def _job(operands: Operands, placed: Placed, iteration: int, into: int) -> Reference:
    problem, output = operands.problem, operands.buffers["d"]
    left, right = (factor(operands, name, placed, iteration) for name in "ab")
    if problem.side == "left":
        left.part, left.unit = PART_CODES[problem.fill], problem.diag == "unit"
    elif problem.side == "right":  # seen as [n, k], it is the other triangle
        right.part = PART_CODES["upper" if problem.fill == "lower" else "lower"]
        right.unit = problem.diag == "unit"
    left.k_doubled = right.k_doubled = right.outer_doubled = output.parts > 1
    (right if problem.side == "right" else left).conjugate = problem.conj
    n, k = placed.n * output.parts, placed.k * output.parts
    return Reference(
        *(left, right, *(operands.locate(name, placed, iteration) for name in ("c", "bias"))),
        *(into + 8 * output.parts * placed.d, problem.alpha, problem.beta, placed.m, n, k),
        *(output.type_code, problem.batch * tiles(placed.m, n)),
    )
