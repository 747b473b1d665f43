"""The instructions that CUTLASS wraps (arch/mma_sm*.h and arch/wmma_sm*.h)."""

from functools import cache

from tiletune.space.elements import FP8
from tiletune.space.problem import Size

NEWEST = 1000  # a compute capability that has every instruction
_WMMA = ((8, 32, 16), (32, 8, 16), (16, 16, 16))

# Core, operand types, shapes, and the first compute capability that has them.
_INSTRUCTIONS: tuple[tuple[str, tuple[str, ...], tuple[Size, ...], int], ...] = (
    ("simt", ("f16", "bf16", "f32", "f64", "s8", "cf32", "cf64"), ((1, 1, 1),), 50),
    ("simt", ("s8",), ((1, 1, 4),), 61),
    ("wmma", ("f16",), _WMMA, 70),
    ("wmma", ("s8",), _WMMA, 72),
    ("volta", ("f16",), ((8, 8, 4),), 70),
    ("mma", ("f16",), ((16, 8, 8),), 75),
    ("mma", ("f16",), ((16, 8, 16),), 80),
    ("mma", ("bf16",), ((16, 8, 8), (16, 8, 16)), 80),
    ("mma", ("tf32",), ((16, 8, 4), (16, 8, 8)), 80),
    ("mma", ("f32", "cf32"), ((16, 8, 8),), 80),  # converted to tf32 in registers
    ("mma", ("f64", "cf64"), ((8, 8, 4),), 80),
    # Hopper also has 16x8x8 and 16x8x16, whose fragments CUTLASS's iterators fill in another order.
    ("mma", ("f64", "cf64"), ((16, 8, 4),), 90),
    ("mma", ("s8",), ((8, 8, 16),), 75),
    ("mma", ("s8",), ((16, 8, 16), (16, 8, 32)), 80),
    ("mma", FP8, ((16, 8, 32),), 89),
)


@cache
def instructions(core: str, dtype: str, capability: int = NEWEST) -> dict[Size, int]:
    """The shapes in which an architecture multiplies `dtype`, and where each first appeared."""
    return {
        shape: first
        for name, dtypes, shapes, first in _INSTRUCTIONS
        if name == core and dtype in dtypes and first <= capability
        for shape in shapes
    }
