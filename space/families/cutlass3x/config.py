"""The arguments of a CUTLASS 3.x `CollectiveBuilder`, and what follows from them."""

from dataclasses import dataclass

from tiletune.space.config import Config, axis
from tiletune.space.elements import ELEMENTS

SCHEDULES = {
    "sm90": ("auto", "tma", "pingpong", "cooperative", "cpasync"),
    "sm100": ("auto", "1sm", "2sm"),
    "sm120": ("auto", "pingpong", "cooperative"),
}
BARRIER_BYTES = 16  # a stage's full and empty barriers


@dataclass(frozen=True, kw_only=True)
class Cutlass3xConfig(Config):
    """A main loop as a user would ask the builder for it; docs/check.md explains the fields."""

    family = "cutlass3x"

    arch_tag: str
    op_class: str
    dtype_a: str
    dtype_b: str
    dtype_c: str
    dtype_acc: str
    layout_a: str
    layout_b: str
    layout_c: str
    m: int
    n: int
    k: int

    schedule: str = axis()
    tile_m: int = axis()
    tile_n: int = axis()
    tile_k: int = axis()
    cluster_m: int = axis()
    cluster_n: int = axis()
    cluster_k: int = axis()
    stages: int = axis()
    align_a: int = axis()
    align_b: int = axis()
    align_c: int = axis()

    @property
    def size(self) -> int:
        """The bytes of an element of A or B."""
        return ELEMENTS[self.dtype_a].size

    @property
    def k_major(self) -> bool:
        """Whether k is contiguous in both operands, which CUTLASS calls TN."""
        return (self.layout_a, self.layout_b) == ("row", "col")

    @property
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

    @property
    def smem_bytes(self) -> int:
        """The main loop's stages, of which an automatic count needs two. The epilogue adds more."""
        blocks = 2 if self.main_loop == "2sm" else 1
        stage = (self.tile_m + self.tile_n) * self.tile_k * self.size // blocks
        return (self.stages or 2) * (stage + BARRIER_BYTES)
