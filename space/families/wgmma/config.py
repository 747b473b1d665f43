"""The choices in a `wgmma` kernel, and what follows from them."""

import math
import operator
import struct
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from tiletune.space.config import Config, axis, given, launch_axis
from tiletune.space.dtypes import DTYPES
from tiletune.space.families import packed_stages
from tiletune.space.numerics import SCALE_BLOCK
from tiletune.space.target import KIB, TARGETS
from tiletune.space.weight_formats import RUN_CODES, WEIGHT_FORMATS, WeightFormat

LINE_BYTES = 128  # of TMA's widest swizzle
SCHEDULER_BYTES = 320  # a barrier and a number for each stage, and two more
MOST_STAGES = 20
FEWEST_EARLY_TOKENS = 16  # whose block scales a consumer holds in registers, four to a register
STORE_BUFFER_BYTES = 64 * LINE_BYTES
MOST_SUMMED_SLOTS = 8  # the blocks of the largest portable cluster
SEPARATE_PARTIALS_BYTES = 24 * 1024  # up to this, split-K's sums get memory of their own

# For 1, 2 and 3 consumers: the registers of a thread beside a lone producer warp, and what
# setmaxnreg gives the producer and a consumer when the producer is a whole warpgroup.
_EVEN_REGISTERS = {1: 255, 2: 168, 3: 128}
_SPLIT_REGISTERS = {2: (40, 232), 3: (32, 160)}


class Persistence(IntEnum):
    """The values of the `persistent` axis: how blocks get their tiles."""

    BLOCK_PER_TILE = 0
    ROUND_ROBIN = 1
    DYNAMIC = 2


class L2Hint(IntEnum):
    """The values of the `l2_hint` axis: which weights are marked to leave the L2 first."""

    NONE = 0
    ALL = 1
    READ_ONCE = 2


COST_TRAITS = (
    *("exchange", "tile_m", "tile_n", "tile_k", "consumers", "pingpong", "stage_count"),
    *("cluster_m", "cluster_n", "split_k", "width_step", "staged_store"),
    *("threads", "registers", "smem_bytes", "partials_bytes", "scale_run"),
)
_read_cost_traits = operator.attrgetter(*COST_TRAITS)


@dataclass(frozen=True, kw_only=True)
class WgmmaConfig(Config):
    """m and n are the instruction's sides, which are D's columns and rows under `exchange`.

    The layouts are those of the left and the right factor. docs/space.md explains the axes.
    """

    family = "wgmma"
    pipeline_barrier_bytes = 384

    dtype: str
    layout_a: str
    layout_b: str
    side: str | None
    fill: str | None
    diag: str | None
    has_bias: bool
    has_source: bool
    has_scales: bool
    fast_accum: bool
    block_scales: bool = given(absent=False)
    out_dtype: str | None = given(absent=None)
    weight_format: str | None = given(absent=None)

    # For the two products of a whole expert layer, which the `moe` family describes.
    in_layer: bool = given(absent=False)
    activation: str | None = given(absent=None)
    gathers: bool = given(absent=False)
    quantizes: bool = given(absent=False)
    combines: bool = given(absent=False)

    exchange: bool = axis()
    tile_m: int = axis()
    tile_n: int = axis()
    tile_k: int = axis()
    consumers: int = axis()
    pingpong: bool = axis()
    stages: int = axis()
    cluster_m: int = axis()
    cluster_n: int = axis()
    split_k: int = axis()
    width_step: int = axis()
    staged_store: bool = axis()

    raster: int = launch_axis()
    l2_hint: int = launch_axis()
    persistent: int = launch_axis()
    dependent_launch: int = launch_axis()

    @property
    def label(self) -> str:
        notes = {
            "exchange": self.exchange,
            "pingpong": self.pingpong,
            f"cluster{self.cluster_m}x{self.cluster_n}": self.sharers > 1,
            f"split{self.split_k}": self.split_k > 1,
            f"step{self.width_step}": self.width_step,
            "staged": self.staged_store,
        }
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        shown = [note for note, applies in notes.items() if applies]
        types = filter(None, (self.dtype, self.weight_format))
        return "_".join([*types, tile, f"c{self.consumers}", f"s{self.stage_count}", *shown])

    @property
    def size(self) -> int:
        return DTYPES[self.dtype].size

    @property
    def output(self) -> str:
        return self.out_dtype or DTYPES[self.dtype].output

    @property
    def packed(self) -> WeightFormat | None:
        return WEIGHT_FORMATS[self.weight_format] if self.weight_format else None

    @property
    def packed_stage(self) -> packed_stages.PackedStage | None:
        if self.packed is None:
            return None
        return packed_stages.PackedStage(self.packed, self.dtype, self.tile_m, self.tile_k)

    @property
    def slice_k(self) -> int:
        """The k of 4-bit weights that a consumer widens at once. A stage has two such or more."""
        return RUN_CODES * (2 if self.blocks == 1 and self.tile_k >= 4 * RUN_CODES else 1)

    @property
    def line(self) -> int:
        """The elements in a line of shared memory."""
        return LINE_BYTES // self.size

    @property
    def k_major(self) -> tuple[bool, bool]:
        """Whether k is contiguous in the operand on the m side, and in that on the n side."""
        a, b = self.layout_a == "row", self.layout_b == "col"
        return (b, a) if self.exchange else (a, b)

    @property
    def keeps_low_k(self) -> bool:
        """Whether a row of the triangle, seen as [tile side, k], has its values at low k."""
        return (self.side == "left") == (self.fill == "lower")

    @property
    def output_tile(self) -> tuple[int, int]:
        """The rows and columns of D that a cluster computes."""
        m, n = self.tile_m * self.cluster_m, self.tile_n * self.cluster_n
        return (n, m) if self.exchange else (m, n)

    @property
    def sharers(self) -> int:
        """The blocks that share an operand by multicast."""
        return self.cluster_m * self.cluster_n

    @property
    def blocks(self) -> int:
        """The blocks of 64 rows that one consumer multiplies."""
        return max(1, self.tile_m // (64 if self.pingpong else 64 * self.consumers))

    @property
    def widths(self) -> range:
        """The instruction widths that a tile can choose from at run time."""
        step = self.width_step or self.tile_n
        return range(step, self.tile_n + 1, step)

    @property
    def promotes(self) -> bool:
        """Whether each step's sum is added to the total outside the tensor cores."""
        return self.dtype == "f32" or (self.size == 1 and not self.fast_accum)

    @property
    def parts_n(self) -> int:
        """The tiles of the n side's operand in a stage: 3xTF32 has a big and a small one."""
        return 2 if self.dtype == "f32" else 1

    @property
    def stage_bytes(self) -> int:
        rows_m = self.tile_m // 4 if self.weight_format else self.tile_m  # in rows of 16 bits
        return (rows_m + self.parts_n * self.tile_n) * self.tile_k * self.size

    @property
    def copies_async(self) -> bool:
        """Whether the producer's threads load with cp.async, beside TMA."""
        return self.block_scales or self.gathers or self.weight_format is not None

    @property
    def skips_blocks(self) -> bool:
        """Whether a consumer leaves out its blocks of 64 rows that lie beyond an expert's end."""
        return self.block_scales and self.problem == "grouped" and not self.exchange

    @property
    def runs_ahead(self) -> bool:
        """Whether the block-scaled loop prepares each product while the one before it runs.

        With three consumers, or with two and a width of 192, that was 2 to 10% slower.
        """
        if not self.block_scales or self.exchange or self.pingpong or self.split_k > 1:
            return False
        one_scale = self.tile_k == SCALE_BLOCK and 2 * SCALE_BLOCK % self.tile_n == 0  # a product
        return one_scale and self.consumers < 3

    @property
    def halves(self) -> int:
        """The products that cover the tile's width. One of 256 would need too many registers."""
        return 2 if self.runs_ahead and self.tile_n == 256 else 1

    @property
    def scale_run(self) -> int:
        """The rows of a tile's weights that always lie within one block of scales."""
        return 64 if self.exchange else math.gcd(self.tile_n, SCALE_BLOCK)

    @property
    def stage_scale_bytes(self) -> int:
        """One stage's scales: of groups, or of blocks as `StageScales` in the kernel has them."""
        if self.packed_stage:
            return self.packed_stage.size_bytes
        if not self.block_scales:
            return 0
        tokens, weights = (
            (self.tile_n, self.tile_m) if self.exchange else (self.tile_m, self.tile_n)
        )
        runs = weights // self.scale_run * (2 if self.activation else 1)
        return self.tile_k // SCALE_BLOCK * (tokens + runs + runs % 2) * 4

    @property
    def partials_bytes(self) -> int:
        """What a block receives from the others under split-K."""
        owned_octets = -(-self.tile_n // (8 * self.split_k))
        return (self.split_k - 1) * owned_octets * 8 * self.tile_m * 4

    @property
    def partials_in_stages(self) -> bool:
        return self.partials_bytes > SEPARATE_PARTIALS_BYTES

    @property
    def scratch_bytes(self) -> int:
        if self.staged_store:
            return 2 * self.consumers * STORE_BUFFER_BYTES
        if self.combines:
            return (MOST_SUMMED_SLOTS - 1) * self.tile_m * 2
        if self.quantizes:  # see moe/store_quantized.cuh
            teams, warps = (2, 4) if self.pingpong else (1, 4 * self.consumers)
            maxima = (warps + 2 * (self.tile_m < 2 * SCALE_BLOCK)) * -(-self.tile_n // 64) * 128
            return teams * (self.tile_n * (self.tile_m // 2 + 16) + maxima)
        return 0 if self.partials_in_stages else self.partials_bytes

    @property
    def barrier_bytes(self) -> int:
        return self.pipeline_barrier_bytes + (SCHEDULER_BYTES if self.problem == "grouped" else 0)

    @cached_property
    def most_stages(self) -> int:
        room = TARGETS["sm90"].smem_bytes
        if self.combines:  # large clusters fill the GPU only with two blocks on a multiprocessor
            room = (room - KIB) // 2
        room -= self.scratch_bytes + self.barrier_bytes
        return max(2, min(MOST_STAGES, room // (self.stage_bytes + self.stage_scale_bytes)))

    @property
    def stage_count(self) -> int:
        return self.stages or self.most_stages

    @property
    def smem_bytes(self) -> int:
        stages = self.stage_count * (self.stage_bytes + self.stage_scale_bytes)
        return stages + self.scratch_bytes + self.barrier_bytes

    @cached_property
    def registers(self) -> int:
        """An estimate of what a consumer thread needs."""
        block = self.tile_n // 2 * (2 if self.dtype == "f64" else 1)
        factors = (self.has_scales + self.has_bias) * (self.tile_n // 32 + 2 * self.blocks)
        if self.block_scales:
            early = min(self.tile_n, FEWEST_EARLY_TOKENS) // 4
            factors += early if self.exchange else 2 + self.tile_n // self.scale_run
        fragments = {"f32": self.tile_k + 12, "f64": 24 + 8 * self.blocks}.get(self.dtype, 0)
        if stage := self.packed_stage:  # a stage's codes and scales, and two widened slices
            held = self.tile_k // 16 + stage.groups * (2 + 2 * stage.format.has_zeros)
            fragments = self.blocks * (held + self.slice_k // 2) + 8
        scheduler = 26 if self.runs_ahead else 36 if self.problem == "grouped" else 28
        partial = block // self.halves * self.promotes
        return block * self.blocks + partial + factors + fragments + scheduler

    @property
    def register_split(self) -> tuple[int, int] | None:
        """The producer's and a consumer's registers, if an even share is too little."""
        enough = self.registers + 8 <= _EVEN_REGISTERS[self.consumers]
        return None if enough else _SPLIT_REGISTERS.get(self.consumers)

    @property
    def early_tokens(self) -> int:
        """The tokens whose block scales a consumer reads ahead, into its spare registers."""
        limit = self.register_limit if self.register_split else _EVEN_REGISTERS[self.consumers]
        return FEWEST_EARLY_TOKENS + max(0, limit - self.registers - 4) // 2 * 8

    @property
    def register_limit(self) -> int:
        return _SPLIT_REGISTERS.get(self.consumers, (0, 255))[1]

    @property
    def threads(self) -> int:
        return 128 * self.consumers + (128 if self.register_split or self.gathers else 32)

    @cached_property
    def cost_traits(self) -> bytes:
        """`COST_TRAITS` as doubles. Thousands of these join into an array in a millisecond."""
        return struct.pack(f"{len(COST_TRAITS)}d", *_read_cost_traits(self))

    @property
    def instruction_suffix(self) -> str:
        operand = "tf32" if self.dtype == "f32" else self.dtype
        return f"k{32 // self.size}.f32.{operand}.{operand}"

    @property
    def transpose_operands(self) -> str:
        """wgmma's last two operands, which only its 16-bit forms have."""
        sides = self.k_major[1:] if self.weight_format else self.k_major  # registers have none
        return "".join(f", {int(not major)}" for major in sides) if self.size == 2 else ""

    @property
    def traits(self) -> dict[str, int]:
        """The C++ constants that the shared scheduler and epilogue read."""
        return {
            "kTileM": self.tile_m,
            "kTileN": self.tile_n,
            "kTileK": self.tile_k,
            "kWidthStep": self.widths[0],
            "kWidths": len(self.widths),
            "kBlocks": self.blocks,
            "kClusterM": self.cluster_m,
            "kClusterN": self.cluster_n,
            "kSplitK": self.split_k,
            "kExchange": self.exchange,
            "kGrouped": self.problem == "grouped",
            "kTriangular": self.problem == "trmm",
            "kKeepsLowK": self.keeps_low_k,
            "kHasBias": self.has_bias,
            "kHasSource": self.has_source,
            "kHasScales": self.has_scales,
            "kGated": self.activation is not None,
            "kInterleaved": self.activation == "swiglu_oai",
            "kGathers": self.gathers,
        }

    @property
    def constants(self) -> dict[str, int]:
        """The C++ constants that only this family's own parts read."""
        packed = {}
        if stage := self.packed_stage:
            packed = {"kWarpK": self.tile_k, "kSliceK": self.slice_k, **stage.constants(False)}
            packed["kStageScaleBytes"] = stage.size_bytes
        return {
            **packed,
            "kSize": self.size,
            "kStages": self.stage_count,
            "kConsumers": self.consumers,
            "kThreads": self.threads,
            "kPartsB": self.parts_n,
            "kMmaAKMajor": self.k_major[0],
            "kMmaBKMajor": self.k_major[1] or self.dtype == "f32",
            "kPingPong": self.pingpong,
            "kPromotes": self.promotes,
            "kPartialsInStages": self.partials_in_stages,
            "kUnitDiagonal": self.diag == "unit",
            "kBlockScales": self.block_scales,
            "kCopiesAsync": self.copies_async,
            "kSkipsBlocks": self.skips_blocks,
            "kRunsAhead": self.runs_ahead,
            "kHalves": self.halves,
            "kScaleRun": self.scale_run,
            "kEarlyTokens": self.early_tokens,
            "kProducers": 4 if self.gathers else 1,
            "kInLayer": self.in_layer,
            "kCombines": self.combines,
        }

    @property
    def shared_parts(self) -> list[str]:
        """The files that do not depend on the configuration's constants, in order."""
        groups = "experts" if self.problem == "grouped" else "dense"
        common = ["base.cuh", "arguments.h", "convert.cuh", "scheduler.cuh", f"groups_{groups}.cuh"]
        common += ["epilogue.cuh", *["quantize.cuh"] * (self.block_scales or self.in_layer)]
        common += ["stage_rows.cuh"] * (self.weight_format is not None)
        return [*(f"common/{name}" for name in common), "wgmma/parameters.h"]

    @property
    def parts(self) -> list[str]:
        """The files that follow the constants, in order."""
        loop = {
            "f32": ["wgmma", "mainloop/tf32x3"],
            "f64": ["mainloop/f64"],
        }.get(self.dtype, ["wgmma", "mainloop/slice", "mainloop/smem", "mainloop/widths"])
        if self.block_scales:
            loop = ["wgmma", "mainloop/slice", "mainloop/read_scales"]
            loop += [] if self.runs_ahead else ["mainloop/block_scaled", "mainloop/widths"]
        if self.weight_format:
            loop = ["wgmma", "mainloop/packed", "mainloop/widths"]
        stores = {
            "moe/sum_slots": self.combines,
            "moe/store_quantized": self.quantizes,
            "common/store/gated": self.activation,
            "wgmma/store/staged": self.staged_store,
        }
        store = next((name for name, applies in stores.items() if applies), "common/store/direct")
        names = [
            *("barriers", "load/tma", "dynamic_scheduler", "pipeline"),
            *["load/gated"] * (self.activation is not None),
            "consumer",
        ]
        later = [
            *["load/cp_async"] * self.copies_async,
            *("producer", "triangle", *loop),
            *["split_k"] * (self.split_k > 1),
        ]
        return [
            *["moe/slot_scheduler.cuh"] * self.combines,
            *(f"wgmma/{name}.cuh" for name in names),
            *(packed_stages.PARTS if self.weight_format else ()),
            *(f"wgmma/{name}.cuh" for name in later),
            f"{store}.cuh",
            *["wgmma/mainloop/block_scaled_ahead.cuh"] * self.runs_ahead,
        ]
