"""Infinities, NaN and the largest numbers, planted in the operands as attention masks hold them."""

from collections.abc import Iterator
from contextlib import contextmanager

from tiletune.runner.operands import Operands
from tiletune.runner.reference.product import compute_reference
from tiletune.space.dtypes import DTYPES

# The bits of +infinity, -infinity, the lowest number, NaN and the largest number. tf32 takes its
# own extremes, since f32's round to infinity. Sums of fp8's extremes are nowhere near overflow.
_BITS = {
    "f16": (0x7C00, 0xFC00, 0xFBFF, 0x7E00, 0x7BFF),
    "bf16": (0x7F80, 0xFF80, 0xFF7F, 0x7FC0, 0x7F7F),
    "tf32": (0x7F800000, 0xFF800000, 0xFF7FE000, 0x7FC00000, 0x7F7FE000),
    "f32": (0x7F800000, 0xFF800000, 0xFF7FFFFF, 0x7FFFFFFF, 0x7F7FFFFF),
    "f64": (0x7FF << 52, 0xFFF << 52, (0xFFF << 52) - 1, 0x7FF8 << 48, (0x7FF << 52) - 1),
    "e4m3": (0x7F,),
    "e5m2": (0x7C, 0xFC, 0x7F),
}
_LARGE_E8M0 = bytes([129])  # a kernel may take another path for scales above 1


@contextmanager
def special_values(operands: Operands, reference: int) -> Iterator[None]:
    """Put them in the first rows of A and columns of B, in the first launch's first product.

    All lie at the same k, so each output has one such term at most, and its value does not depend
    on the order of the sum. That k is one which every row of a triangle holds. `reference` follows.
    """
    problem, stream = operands.problem, operands.support.stream
    dtype, placed = DTYPES[problem.dtype], operands.placed(0)[0]
    size = dtype.size // dtype.parts
    k = 0 if (problem.side == "left") == (problem.fill == "lower") else placed.k - 1
    left, right = problem.factor_layouts
    factors = {
        "a": (placed.a, placed.m, (placed.lda, 1) if left == "r" else (1, placed.lda)),
        "b": (placed.b, placed.n, (1, placed.ldb) if right == "r" else (placed.ldb, 1)),
    }
    if problem.weight_format:  # no code stands for one
        del factors["b"]
    originals = {}
    for name, (start, extent, (stride, k_stride)) in factors.items():
        # The first row stays ordinary, or a product with one row would have no finite output.
        for index, bits in zip(range(1, extent), _BITS.get(dtype.real, ()), strict=False):
            at = operands.address(name, 0, start + index * stride + k * k_stride)
            if at is not None and name != operands.triangle:
                originals[at] = stream.download(at, size)
                stream.upload(at, bits.to_bytes(size, "little"))
    if problem.weight_format == "mxfp4" and (at := operands.locate("group_scales_b", placed)):
        originals[at] = stream.download(at, 1)
        stream.upload(at, _LARGE_E8M0)
    compute_reference(operands, 0, reference, border=True)
    yield
    for at, original in originals.items():
        stream.upload(at, original)
    compute_reference(operands, 0, reference, border=True)
