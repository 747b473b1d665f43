"""The template arguments of a CUTLASS 2.x kernel, and what follows from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tiletune.space.config import Config, axis, launch_axis
from tiletune.space.elements import ELEMENTS, FP8
from tiletune.space.problem import Size

DP4A = (1, 1, 4)  # SIMT's dot product of four bytes
# The kinds of arithmetic, and how the name of each one's operator ends.
MATHS = {"plain": "", "3xtf32": "FastF32", "fast_accum": "FastAccum"}


class Operand(NamedTuple):
    """An input, as the kernel's main loop sees it.

    Attributes:
        name: What the user calls it, A or B.
        along: The side of the tile that it spans, m or n.
        size: An element's bytes in shared memory.
        k_major: Whether k is contiguous in memory. CUTLASS says crosswise, or else congruous.
    """

    name: str
    along: str
    size: int
    align: int
    k_major: bool
    tile: int
    warp: int

    @property
    def vector(self) -> int:
        """The elements that a tensor-core thread copies at once: 16 bytes, or one wide one."""
        return 1 if self.size >= 8 else 16 // self.size

    def extents(self, tile_k: int) -> tuple[int, int]:
        """The tile's contiguous side, and its strided side."""
        return (tile_k, self.tile) if self.k_major else (self.tile, tile_k)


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
    conj: bool
    has_scales: bool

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
        shrink = 2 if self.rounds_to_f16 else 1
        # Complex kernels ignore the alignments, and move one element at a time.
        align_a, align_b = (1, 1) if self.is_complex else (self.align_a, self.align_b)
        inputs = [
            ("A", ELEMENTS[self.dtype_a].size // shrink, align_a, self.layout_a),
            ("B", ELEMENTS[self.dtype_b].size // shrink, align_b, self.layout_b),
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
    def is_complex(self) -> bool:
        return ELEMENTS[self.dtype_a].is_complex

    @cached_property
    def core(self) -> str:
        """Which of gemm/threadblock/default_mma_core_*.h builds the main loop.

        It is `simt`, `wmma`, `volta` for Sm70's tensor cores, or `mma` for all later ones.
        """
        if self.op_class != "tensorop":
            return self.op_class
        return "volta" if self.arch_tag == "sm70" else "mma"

    @property
    def multistage(self) -> bool:
        """Whether the main loop copies with cp.async, and not through registers."""
        if self.is_complex and self.arch_tag != "sm50":  # gemm/kernel/default_gemm_complex.h
            return True
        return self.problem == "trmm" or self.stages > 2

    @property
    def rounds_to_f16(self) -> bool:
        """Whether f32 operands become f16 on their way to shared memory (default_mma.h)."""
        if self.dtype_a != "f32" or self.core != "mma" or self.problem == "trmm":
            return False
        return self.stages == 2

    @property
    def stage_bytes(self) -> int:
        return sum(operand.tile * operand.size for operand in self.operands) * self.tile_k

    @property
    def simt_lanes(self) -> tuple[int, int]:
        """A SIMT warp's threads along m and along n. Sm80's cores have one arrangement."""
        return (8, 4) if self.warp_m > self.warp_n and not self.multistage else (4, 8)

    def simt_load(self, operand: Operand) -> int:
        """The neighbouring elements that a SIMT thread reads from shared memory at once."""
        lanes = self.simt_lanes[operand.along == "n"]
        widest = 4 if self.instruction == DP4A else 16 // operand.size
        return max(1, min(widest, operand.warp // lanes))

    def simt_padding(self, operand: Operand) -> int:
        """The elements added to each row of an operand that SIMT transposes as it copies."""
        if not operand.k_major:
            return 0
        return self.tile_k // 32 if self.multistage else 32 // self.tile_k * 4 // operand.size

    @property
    def smem_bytes(self) -> int:
        """`sizeof(SharedStorage)`: the main loop's stages, or the epilogue's rows if larger."""
        visitor = 16 if self.problem == "grouped" else 0
        return -(-max(self._main_loop_bytes, self._epilogue_bytes) // 16) * 16 + visitor

    @property
    def _main_loop_bytes(self) -> int:
        """gemm/threadblock/mma_base.h, with each core's padding."""
        depth, padding = self.stages * self.tile_k, 0
        if self.core == "simt":
            padding = sum(self.simt_padding(op) * op.size * depth for op in self.operands)
        elif self.core == "wmma":
            padding = sum(16 * (op.tile if op.k_major else depth) for op in self.operands)
        return self.stages * self.stage_bytes + padding

    @property
    def _epilogue_bytes(self) -> int:
        """epilogue/threadblock/epilogue_base.h: a few padded rows of sums from each warp."""
        warps_m, _, warps_k = self.warp_counts
        size = ELEMENTS[self.dtype_acc].size
        if self.core == "simt":
            rows, padding = self.simt_lanes[0], 4 * self.simt_load(self.operands[1]) + 1
        elif self.core == "wmma":
            rows, padding = self.instruction_m, 8
        elif self.core == "volta":
            rows, padding = 16, 8 // size
        else:
            paired = (self.dtype_c, self.dtype_acc, self.align_c) == ("f32", "f32", 4)
            rows = 16 if (paired or self.permutes_halves) and warps_k == 1 else 8
            padding = 0 if self.is_complex else 32 // size
        return rows * warps_m * warps_k * (self.tile_n + padding) * size

    @property
    def permutes_halves(self) -> bool:
        """Whether the epilogue permutes 32-bit sums on their way to 8 outputs of 16 bits."""
        pairs = (("f16", "f32"), ("f16", "s32"), ("bf16", "s32"))
        return self.align_c == 8 and (self.dtype_c, self.dtype_acc) in pairs

    @cached_property
    def registers(self) -> int:
        """An estimate of what a thread wants; beyond 255 the compiler spills."""
        sums = self.warp_m * self.warp_n * ELEMENTS[self.dtype_acc].size // 128
        # Two fragments of each operand are in flight; 3xTF32 splits each in two.
        fragments = 2 * sum(op.warp * op.size for op in self.operands) * self.instruction_k // 128
        if self.core == "simt":  # a row or column of lanes all hold the same elements
            rows = zip(self.operands, self.simt_lanes, strict=True)
            fragments = sum(op.warp * op.size // lanes for op, lanes in rows) // 2
            if self.dtype_a == "s8":  # each byte is widened to a register, or four share one
                fragments *= 4
        elif self.core != "mma":  # these instructions want each element in several threads
            fragments *= 4 if self.core == "volta" else 2
        elif (
            self.dtype_a in FP8 and self.math == "plain"
        ):  # a step's sums are kept apart, and then added
            sums *= 2
        if self.math == "3xtf32":
            sums, fragments = 2 * sums, 2 * fragments
        # An access that passes through registers fills at least one.
        staged = sum(op.tile * max(op.size, 4 // op.align) for op in self.operands) * self.tile_k
        staged = 0 if self.multistage else staged // (4 * self.threads)
        pointers = self.stage_bytes // (16 * self.threads)
        epilogue = 40 * (self.exchange and self.has_scales)  # its scales and single stores
        return sums + fragments + staged + pointers + epilogue + 44

    @property
    def operator(self) -> str:
        """The tag, in `cutlass::arch`, of the arithmetic."""
        if self.is_complex:
            return "OpMultiplyAddComplex" + MATHS[self.math]
        if self.dtype_a == "s8" and self.op_class == "tensorop":
            return "OpMultiplyAddSaturate"
        return "OpMultiplyAdd" + MATHS[self.math]

    @property
    def cpp_types(self) -> dict[str, str]:
        """The C++ types of `a`, `b`, `c`, the sums (`acc`), and alpha and beta (`scalar`)."""
        names = {key: getattr(self, f"dtype_{key}") for key in ("a", "b", "c", "acc")}
        scaled = self.dtype_acc == "s32" and self.dtype_c != "s32"
        names["scalar"] = "f32" if scaled else self.dtype_acc
        return {key: ELEMENTS[name].cpp for key, name in names.items()}


@dataclass(frozen=True, kw_only=True)
class WrittenConfig(Cutlass2xConfig):
    """A configuration with what else a user may have written beside it.

    Attributes:
        written_operator: The arithmetic's tag; `default` if it is left to CUTLASS, and `auto` if
            to tiletune.
        epilogue_c, epilogue_acc: The epilogue functor's output and accumulator types; `auto` if
            they follow the kernel's.
        m, n, k: The problem's sizes, or 0.
    """

    written_operator: str
    epilogue_c: str
    epilogue_acc: str
    m: int
    n: int
    k: int
