"""The template arguments of a CUTLASS 2.x kernel, and what follows from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tiletune.space.config import Config, axis, launch_axis
from tiletune.space.dtypes import DTYPES
from tiletune.space.problem import Size
from tiletune.space.target import Target


def arch_tag(target: Target) -> str:
    """The ArchTag for a target. Sm80's kernels are the ones that every later GPU runs."""
    return "sm80" if target.capability >= 80 else target.arch


class Operand(NamedTuple):
    """An input, as the kernel's main loop sees it.

    Attributes:
        name: What the user calls it, A or B.
        along: The side of the tile that it spans, m or n.
        k_major: Whether k is contiguous in memory. CUTLASS says crosswise, or else congruous.
    """

    name: str
    along: str
    size: int
    align: int
    k_major: bool
    tile: int
    warp: int


@dataclass(frozen=True, kw_only=True)
class Cutlass2xConfig(Config):
    """A device-level template as a user would write it; docs/space.md explains the fields."""

    family = "cutlass2x"

    dtype_a: str
    dtype_b: str
    dtype_c: str
    dtype_acc: str
    math: str
    layout_a: str
    layout_b: str
    layout_c: str
    side: str | None
    fill: str | None
    diag: str | None

    op_class: str = axis()
    arch_tag: str = axis()
    tile_m: int = axis()
    tile_n: int = axis()
    tile_k: int = axis()
    warp_m: int = axis()
    warp_n: int = axis()
    warp_k: int = axis()
    instruction_m: int = axis()
    instruction_n: int = axis()
    instruction_k: int = axis()
    stages: int = axis()
    align_a: int = axis()
    align_b: int = axis()
    align_c: int = axis()
    exchange: bool = axis()
    stream_k: bool = axis()

    swizzle: int = launch_axis()
    split_k: int = launch_axis()
    grid_waves: int = launch_axis()

    @property
    def label(self) -> str:
        return (
            f"{self.dtype_a}_{self.tile_m}x{self.tile_n}x{self.tile_k}"
            f"_w{self.warp_m}x{self.warp_n}x{self.warp_k}_s{self.stages}"
            + "_exchange" * self.exchange
            + "_streamk" * self.stream_k
        )

    @property
    def instruction(self) -> Size:
        return self.instruction_m, self.instruction_n, self.instruction_k

    @property
    def transposed(self) -> bool:
        """Whether the kernel computes the transposed product, with B on the tile's m side."""
        return self.layout_c == "col" or self.exchange

    @property
    def output_tile(self) -> tuple[int, int]:
        """The rows and columns of D that a block computes."""
        return (self.tile_n, self.tile_m) if self.transposed else (self.tile_m, self.tile_n)

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """The inputs on the tile's m side and on its n side."""
        inputs = [
            ("A", DTYPES[self.dtype_a].size, self.align_a, self.layout_a),
            ("B", DTYPES[self.dtype_b].size, self.align_b, self.layout_b),
        ]
        if self.side == "right":
            inputs.reverse()
        factors = [
            (name, size, align, layout == k_contiguous)
            for (name, size, align, layout), k_contiguous in zip(
                inputs, ("row", "col"), strict=True
            )
        ]
        if self.transposed:
            factors.reverse()
        first, second = factors
        return (
            Operand(first[0], "m", *first[1:], self.tile_m, self.warp_m),
            Operand(second[0], "n", *second[1:], self.tile_n, self.warp_n),
        )

    @cached_property
    def warp_counts(self) -> Size:
        """Warps along m, n and k; at least one each, so that rules can divide by them."""
        return (
            max(1, self.tile_m // self.warp_m),
            max(1, self.tile_n // self.warp_n),
            max(1, self.tile_k // self.warp_k),
        )

    @property
    def warps(self) -> int:
        m, n, k = self.warp_counts
        return m * n * k

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def multistage(self) -> bool:
        """Whether the main loop copies with cp.async, and not through registers."""
        return self.problem == "trmm" or self.stages > 2

    @property
    def stage_bytes(self) -> int:
        return sum(operand.tile * operand.size for operand in self.operands) * self.tile_k

    @property
    def smem_bytes(self) -> int:
        """`sizeof(SharedStorage)`: the main loop's stages, or the epilogue's rows if larger."""
        warps_m, _, warps_k = self.warp_counts
        accumulator = DTYPES[self.dtype_acc].size
        paired = (self.dtype_c, self.dtype_acc, self.align_c) in (
            ("f32", "f32", 4),
            ("f16", "f32", 8),
        )
        rows = 8 * warps_m * warps_k * (2 if paired and warps_k == 1 else 1)
        epilogue = rows * (self.tile_n * accumulator + 32)
        visitor = 16 if self.problem == "grouped" else 0
        return max(self.stages * self.stage_bytes, epilogue) + visitor

    @cached_property
    def registers(self) -> int:
        """An estimate of what a thread wants; beyond 255 the compiler spills."""
        sums = self.warp_m * self.warp_n * DTYPES[self.dtype_acc].size // 128
        # Two fragments of each operand are in flight; 3xTF32 splits each in two.
        fragments = 2 * sum(op.warp * op.size for op in self.operands) * self.instruction_k // 128
        if self.math == "3xtf32":
            sums, fragments = 2 * sums, 2 * fragments
        staged = 0 if self.multistage else self.stage_bytes // (4 * self.threads)
        pointers = self.stage_bytes // (16 * self.threads)
        return sums + fragments + staged + pointers + 44
