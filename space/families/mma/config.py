"""The choices in an `mma` kernel, and the sizes that follow from them."""

from dataclasses import dataclass
from functools import cached_property

from tiletune.space.config import Config, axis, launch_axis
from tiletune.space.cost import ceil_div
from tiletune.space.families import packed_stages
from tiletune.space.target import REGISTERS_PER_SM
from tiletune.space.weight_formats import WEIGHT_FORMATS, WeightFormat

CHUNK_BYTES = 16  # of one copy, and of a row for ldmatrix
STAGE_ALIGNMENT = 128  # bytes: once round the banks
MANY_PRODUCTS = 32  # of a warp in one step
OTHER_REGISTERS = 44  # for addresses, counters and the scheduler
SCALE_REGISTERS, SPLIT_REGISTERS, SPREAD_REGISTERS = 24, 14, 3  # more, so that nothing is spilled


@dataclass(frozen=True, kw_only=True)
class MmaConfig(Config):
    """m and n are the instruction's sides. An expert layer's two products share all choices.

    docs/space.md explains the axes.
    """

    family = "mma"

    dtype: str
    weight_format: str | None
    has_bias: bool
    has_source: bool
    activation: str | None

    exchange: bool = axis()
    scale_sums: bool = axis()
    warps: int = axis()
    warps_n: int = axis()
    warps_k: int = axis()
    tile_m: int = axis()
    tile_n: int = axis()
    tile_k: int = axis()
    stages: int = axis()
    split_k: int = axis()

    raster: int = launch_axis()
    persistent: int = launch_axis()
    sort: int = launch_axis()

    @property
    def label(self) -> str:
        notes = {
            "exchange": self.exchange,
            "scale_sums": self.scale_sums,
            f"split{self.split_k}": self.split_k > 1,
        }
        return "_".join(
            [
                *filter(None, (self.dtype, self.weight_format)),
                f"{self.tile_m}x{self.tile_n}x{self.tile_k}",
                f"w{self.warps_m}x{self.warps_n}x{self.warps_k}_s{self.stages}",
                *(note for note, applies in notes.items() if applies),
            ]
        )

    @property
    def packed(self) -> WeightFormat | None:
        return WEIGHT_FORMATS[self.weight_format] if self.weight_format else None

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def warps_m(self) -> int:
        """The warps along m: all that are not side by side along n or k."""
        return max(1, self.warps // (self.warps_n * self.warps_k))

    @property
    def blocks(self) -> int:
        """The blocks of 16 rows that a warp multiplies."""
        return self.tile_m // (16 * self.warps_m)

    @property
    def warp_n(self) -> int:
        return self.tile_n // self.warps_n

    @property
    def warp_k(self) -> int:
        return self.tile_k // self.warps_k

    @property
    def output_tile(self) -> tuple[int, int]:
        """The rows and columns of D in a tile."""
        return (self.tile_n, self.tile_m) if self.exchange else (self.tile_m, self.tile_n)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """Of mma_a and of mma_b, in one stage."""
        return self.tile_k // 2 if self.packed else 2 * self.tile_k, 2 * self.tile_k

    @property
    def packed_stage(self) -> packed_stages.PackedStage | None:
        if self.packed is None:
            return None
        return packed_stages.PackedStage(self.packed, self.dtype, self.tile_m, self.tile_k)

    @cached_property
    def stage_offsets(self) -> tuple[int, int, int]:
        """Where in a stage mma_b and the scales begin, and where it ends."""
        mma_b = self.tile_m * self.row_bytes[0]
        scales = mma_b + self.tile_n * self.row_bytes[1]
        end = scales + (self.packed_stage.size_bytes if self.packed_stage else 0)
        return mma_b, scales, ceil_div(end, STAGE_ALIGNMENT) * STAGE_ALIGNMENT

    @property
    def stage_bytes(self) -> int:
        return self.stage_offsets[-1]

    @property
    def smem_bytes(self) -> int:
        """The stages, whose memory then holds the sums of the warps that split k."""
        sums = 4 * self.tile_m * self.tile_n * (self.warps_k - 1)
        return max(self.stages * self.stage_bytes, sums)

    @property
    def copies(self) -> int:
        """The chunks of the two operands that a thread copies for each stage."""
        sides = zip((self.tile_m, self.tile_n), self.row_bytes, strict=True)
        return sum(ceil_div(rows * size, CHUNK_BYTES * self.threads) for rows, size in sides)

    @property
    def load_parts(self) -> int:
        """The steps over which a stage's copies are spread.

        The tensor cores idle while all warps start their copies at once. Spreading them gains up to
        3% where a warp has 64x64 outputs and all of k, and loses up to 4% on other tiles.
        With `scale_sums`, or with no registers to spare, ptxas would spill.
        """
        has_room = not self.scale_sums and self.registers + SPREAD_REGISTERS <= self.register_limit
        is_busy = self.blocks * self.warp_n // 8 >= MANY_PRODUCTS and self.warps_k == 1
        return self.warp_k // 16 if is_busy and has_room else 1

    @cached_property
    def registers(self) -> int:
        """An estimate for one thread: its sums, two steps' operands, and where its rows start."""
        sums = self.blocks * self.warp_n // 2 * (1 + self.scale_sums)
        mma_a = 4 + 2 * self.packed.has_zeros if self.packed else 4
        operands = 2 * (self.blocks * mma_a + self.warp_n // 4)
        others = (
            OTHER_REGISTERS + self.has_bias * 2 * self.blocks + self.scale_sums * SCALE_REGISTERS
        )
        return sums + operands + self.copies + others + SPLIT_REGISTERS * (self.split_k > 1)

    @property
    def register_limit(self) -> int:
        return min(255, REGISTERS_PER_SM // self.threads)

    def traits(self, gated: bool) -> dict[str, int | bool]:
        """The constants that the shared scheduler and epilogue read."""
        return {
            **{"kTileM": self.tile_m, "kTileN": self.tile_n, "kTileK": self.tile_k},
            **{"kClusterM": 1, "kClusterN": 1, "kSplitK": self.split_k},
            **{"kWidths": 1, "kWidthStep": self.tile_n, "kBlocks": self.blocks},
            **{"kTriangular": False, "kKeepsLowK": False, "kHasScales": False},
            "kExchange": self.exchange,
            "kGrouped": self.problem != "gemm",
            "kHasBias": self.has_bias,
            "kHasSource": self.has_source,
            "kGated": gated,
            "kGathers": gated,
            "kInterleaved": gated and self.activation == "swiglu_oai",
        }

    @property
    def constants(self) -> dict[str, int | bool]:
        """The kernel's other constants."""
        mma_b_at, scales_at, stage_bytes = self.stage_offsets
        return {
            **{"kThreads": self.threads, "kWarpN": self.warp_n, "kWarpK": self.warp_k},
            **{"kWarpsM": self.warps_m, "kWarpsN": self.warps_n, "kWarpsK": self.warps_k},
            **{"kStages": self.stages, "kStageBytes": stage_bytes, "kMmaBAt": mma_b_at},
            "kLoadParts": self.load_parts,
            **{"kScalesAt": scales_at, "kMmaABits": 4 if self.packed else 16},
            **(self.packed_stage.constants(self.scale_sums) if self.packed_stage else {}),
        }

    @property
    def kernel_info(self) -> tuple[int | bool, ...]:
        """The members of `KernelInfo` in templates/mma/parameters.h."""
        group, has_zeros = (self.packed.group, self.packed.has_zeros) if self.packed else (0, False)
        return (
            *(self.threads, self.threads // self.warps_k, self.smem_bytes),
            *(self.tile_m, self.tile_n, self.split_k, group),
            *(self.exchange, self.problem != "gemm", self.problem == "moe"),
            *(self.has_bias, self.has_source, has_zeros),
        )

    @property
    def shared_parts(self) -> list[str]:
        """The files that do not depend on the configuration's constants, in order."""
        groups = "groups_dense.cuh" if self.problem == "gemm" else "groups_experts.cuh"
        common = ("base.cuh", "arguments.h", "convert.cuh", "scheduler.cuh", groups, "epilogue.cuh")
        layer = ("parameters.h", "route.cuh", "combine.cuh") if self.problem == "moe" else ()
        return [
            *(f"common/{name}" for name in common),
            *(f"moe/{name}" for name in layer),
            *("common/stage_rows.cuh", "mma/parameters.h", "mma/instructions.cuh"),
        ]

    def parts(self, gated: bool) -> list[str]:
        """The files that follow a product's constants, in order."""
        mma_a = packed_stages.PARTS if self.packed else ("mma/plain_operand.cuh",)
        direct = ("common/store/direct.cuh", "mma/wide_store.cuh")
        return [
            "mma/warps.cuh",
            "mma/load.cuh",
            *mma_a,
            "mma/mainloop.cuh",
            "mma/reduce.cuh",
            *(["common/store/gated.cuh"] if gated else direct),
        ]
