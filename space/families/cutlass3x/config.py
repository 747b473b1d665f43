"""The arguments of CUTLASS 3.x's two `CollectiveBuilder`s, and what follows from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tiletune.space.config import Config, axis, launch_axis
from tiletune.space.elements import ELEMENTS, FP8
from tiletune.space.families.cutlass3x.epilogue import Epilogue
from tiletune.space.target import TARGETS

SCHEDULES = {
    "sm90": ("auto", "tma", "pingpong", "cooperative", "cpasync"),
    "sm100": ("auto", "1sm", "2sm"),
    "sm120": ("auto", "pingpong", "cooperative"),
}
EPILOGUES = ("auto", "tma", "nosmem")
TILE_SCHEDULERS = ("default", "stream_k")
RASTER_ORDERS = ("heuristic", "along m", "along n")  # by the value of `raster_order`
BARRIER_BYTES = 16  # a stage's full and empty barriers
# A bound on the rest of a kernel's SharedStorage: barriers, tensor maps, and padding to swizzles.
BOOKKEEPING_BYTES = {"grouped": 3072, "gemm": 2560, "trmm": 2560}


class Operand(NamedTuple):
    """An input, as the builder receives it. `name` is what the user calls it, A or B."""

    name: str
    dtype: str
    align: int
    k_major: bool


@dataclass(frozen=True, kw_only=True)
class Cutlass3xConfig(Config):
    """A kernel as a user would ask the builders for it; docs/space.md explains the fields."""

    family = "cutlass3x"

    dtype_a: str
    dtype_b: str
    dtype_c: str
    dtype_acc: str
    layout_a: str
    layout_b: str
    layout_c: str
    has_bias: bool
    has_source: bool
    has_scales: bool
    fast_accum: bool

    arch_tag: str = axis()
    align_a: int = axis()
    align_b: int = axis()
    align_c: int = axis()
    exchange: bool = axis()
    schedule: str = axis()
    epilogue: str = axis()
    tile_scheduler: str = axis()
    tile_m: int = axis()
    tile_n: int = axis()
    tile_k: int = axis()
    cluster_m: int = axis()
    cluster_n: int = axis()
    cluster_k: int = axis()
    stages: int = axis()

    raster_order: int = launch_axis()
    swizzle: int = launch_axis()
    split_k: int = launch_axis()

    @property
    def label(self) -> str:
        return (
            f"{self.dtype_a}_{self.tile_m}x{self.tile_n}x{self.tile_k}"
            f"_c{self.cluster_m}x{self.cluster_n}_{self.main_loop}"
            + "_exchange" * self.exchange
            + "_streamk" * (self.tile_scheduler == "stream_k")
        )

    @property
    def size(self) -> int:
        """The bytes of an element of A or B."""
        return ELEMENTS[self.dtype_a].size

    @cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """The builder's A and B."""
        a = Operand("A", self.dtype_a, self.align_a, self.layout_a == "row")
        b = Operand("B", self.dtype_b, self.align_b, self.layout_b == "col")
        return (b, a) if self.exchange else (a, b)

    @property
    def k_major(self) -> bool:
        """Whether k is contiguous in both operands, which CUTLASS calls TN."""
        return (self.layout_a, self.layout_b) == ("row", "col")

    @property
    def m_major_output(self) -> bool:
        """Whether the builder's C and D are column-major."""
        return (self.layout_c == "col") != self.exchange

    @property
    def through_registers(self) -> bool:
        """wgmma transposes only 16-bit operands in shared memory (`is_use_rmem_A`)."""
        return self.arch_tag == "sm90" and self.size != 2 and not self.k_major

    @property
    def swaps_itself(self) -> bool:
        """Whether the main loop exchanges its operands, since only the first can use registers."""
        return self.through_registers and self.operands[0].k_major

    @property
    def transposed(self) -> bool:
        """Whether the tile's m side runs along the problem's n."""
        return self.exchange != self.swaps_itself

    @property
    def output_tile(self) -> tuple[int, int]:
        """The rows and columns of D in a tile."""
        return (self.tile_n, self.tile_m) if self.transposed else (self.tile_m, self.tile_n)

    @cached_property
    def main_loop(self) -> str:
        """The schedule, with `auto` resolved as the builder does."""
        if self.schedule != "auto":
            return self.schedule
        if self.arch_tag == "sm100":
            return "2sm" if self.cluster_m % 2 == 0 and self.tile_m % 128 == 0 else "1sm"
        if self.arch_tag == "sm90":
            if (self.align_a * self.size) % 16 or (self.align_b * self.size) % 16:
                return "cpasync"
            if self.tile_m == 64:
                return "pingpong"
        return "cooperative"

    @cached_property
    def store(self) -> str:
        """The epilogue. `auto` is TMA wherever that builds and fits, or nothing else can serve."""
        if self.epilogue != "auto":
            return self.epilogue
        if self.arch_tag == "sm120" or (self.fuses and self.arch_tag == "sm90"):
            return "tma"
        needed = (self.stages or 2) * self.stage_bytes + self.output.staging_bytes()
        return "tma" if needed <= self._room_bytes and not self.output.tma_obstacle() else "nosmem"

    @cached_property
    def output(self) -> Epilogue:
        """The values that the epilogue depends on."""
        return Epilogue(*(getattr(self, name) for name in Epilogue._fields))

    @property
    def fuses(self) -> bool:
        """Whether the epilogue does more than a `LinearCombination`."""
        return self.has_bias or self.has_scales

    @property
    def promotes(self) -> bool:
        """Whether fp8 sums leave the tensor cores every few steps, for a second set of sums."""
        by_tma = self.arch_tag == "sm90" and self.k_major and self.main_loop != "cpasync"
        return by_tma and self.dtype_a in FP8 and not self.fast_accum

    @property
    def promotion_interval(self) -> int:
        """In instructions: whole stages, and as near to CUTLASS's 4 as they allow."""
        per_stage = max(1, self.tile_k // 32)
        return max(1, 4 // per_stage) * per_stage

    @property
    def blocks_per_tile(self) -> int:
        return 2 if self.main_loop == "2sm" else 1

    @property
    def block_m(self) -> int:
        """The rows of a tile that one block holds."""
        return max(1, self.tile_m // self.blocks_per_tile)

    @property
    def threads(self) -> int:
        if self.main_loop == "cpasync":
            return 256 if self.through_registers else 384
        return 384 if self.main_loop in ("pingpong", "cooperative") else 256

    @property
    def copy_threads(self) -> int:
        """The threads that load A and B in a cp.async main loop."""
        return self.threads - 128

    @property
    def allows_stream_k(self) -> bool:
        return self.main_loop in ("cooperative", "1sm", "2sm")

    @property
    def stage_bytes(self) -> int:
        operands = (self.tile_m + self.tile_n) * self.tile_k * self.size
        return operands // self.blocks_per_tile + BARRIER_BYTES

    @cached_property
    def automatic_stages(self) -> int:
        """What the builder makes of `stages=0`, give or take one. It needs two."""
        return max(2, (self._room_bytes - self._epilogue_bytes) // self.stage_bytes)

    @property
    def stage_count(self) -> int:
        return self.stages or self.automatic_stages

    @property
    def smem_bytes(self) -> int:
        """`sizeof(SharedStorage)` with `stage_count` stages, too high by up to 4 KiB."""
        parts = self.stage_count * self.stage_bytes, self._epilogue_bytes
        one_tile = self.main_loop in ("tma", "cpasync")  # so the epilogue can reuse the stages
        return (max(parts) if one_tile else sum(parts)) + BOOKKEEPING_BYTES[self.problem]

    @property
    def smem_limit_bytes(self) -> int:
        return TARGETS[self.arch_tag].smem_bytes

    @property
    def _epilogue_bytes(self) -> int:
        return self.output.staging_bytes() if self.store == "tma" else self.output.nosmem_bytes()

    @property
    def _room_bytes(self) -> int:
        return self.smem_limit_bytes - BOOKKEEPING_BYTES[self.problem]

    @property
    def cpp_types(self) -> dict[str, str]:
        """The C++ types of the builder's `a` and `b`, of `c`, `acc`, and of alpha (`scalar`)."""
        whole = self.dtype_acc == self.dtype_c == "s32" and not self.has_scales
        names = {"a": self.operands[0].dtype, "b": self.operands[1].dtype, "c": self.dtype_c}
        names |= {"acc": self.dtype_acc, "scalar": "s32" if whole else "f32"}
        return {key: ELEMENTS[name].cpp for key, name in names.items()}


@dataclass(frozen=True, kw_only=True)
class WrittenConfig(Cutlass3xConfig):
    """A configuration with what else a user may have written.

    Attributes:
        written_schedule, written_epilogue: CUTLASS's name if the user gave one, or else our word.
        carveout: The bytes that an automatic stage count leaves free; `auto` is the epilogue's.
        has_fusion: Whether the epilogue does more than a `LinearCombination`, apart from vectors.
        m, n, k: The problem's sizes, or 0.
    """

    op_class: str
    written_schedule: str
    written_epilogue: str
    carveout: int | str
    has_fusion: bool
    m: int
    n: int
    k: int

    @property
    def fuses(self) -> bool:
        return super().fuses or self.has_fusion

    @property
    def copy_threads(self) -> int:
        persistent = self.written_schedule.endswith(("Pingpong", "Cooperative"))
        return 128 if persistent else super().copy_threads

    @property
    def allows_stream_k(self) -> bool:
        return super().allows_stream_k or self.written_schedule.endswith("Cooperative")
