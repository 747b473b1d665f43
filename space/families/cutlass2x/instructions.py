"""The `mma.sync` instructions that CUTLASS wraps (arch/mma_sm75.h to mma_sm90.h)."""

from tiletune.space.problem import Size

# Operand type, shape, and the first compute capability that has it.
_INSTRUCTIONS: tuple[tuple[str, Size, int], ...] = (
    ("f16", (16, 8, 8), 75),
    ("f16", (16, 8, 16), 80),
    ("bf16", (16, 8, 8), 80),
    ("bf16", (16, 8, 16), 80),
    ("tf32", (16, 8, 4), 80),
    ("tf32", (16, 8, 8), 80),
    ("f32", (16, 8, 8), 80),  # converted to tf32 in registers
    ("f64", (8, 8, 4), 80),
)


def instructions(dtype: str, capability: int) -> list[Size]:
    """The shapes in which an architecture's tensor cores multiply `dtype`."""
    return [shape for name, shape, first in _INSTRUCTIONS if name == dtype and first <= capability]


def first_capability(dtype: str) -> int | None:
    """The oldest architecture on which this family multiplies `dtype`."""
    return min((first for name, _, first in _INSTRUCTIONS if name == dtype), default=None)
