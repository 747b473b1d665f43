"""The choices in a whole expert layer, and the two `wgmma` products that follow from them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from tiletune.space.config import Config, Value, axis, given, launch_axis
from tiletune.space.dtypes import DTYPES
from tiletune.space.families.wgmma.config import LINE_BYTES, WgmmaConfig
from tiletune.space.numerics import SCALE_BLOCK

# For each way in which consumers share a product's tiles: their number, and whether in ping-pong.
SCHEDULES = {
    "single": (1, False),
    "pingpong": (2, True),
    "cooperative": (2, False),
    "triple": (3, False),
}
TOKEN_TILES = (8, 16, 32, 48, 64, 96, 112, 128, 160, 176, 192, 256)
WIDTH_STEP = 16
ROWS_OF_A_SCALE = 2 * SCALE_BLOCK  # of gate and up weights, for one block of activations
MOST_DEEP_STAGE_BYTES = 48 * 1024  # deeper stages stream faster, while four stages fit


@dataclass(frozen=True, kw_only=True)
class MoeConfig(Config):
    """Both products have the weights on the instruction's m side, and the tokens on its n side.

    docs/space.md explains the axes.
    """

    family = "moe"

    dtype: str
    out_dtype: str | None
    has_bias: bool
    has_scales: bool
    block_scales: bool
    fast_accum: bool
    activation: str
    weight_format: str | None = given(absent=None)

    gather: bool = axis()
    tile_n: int = axis()
    cluster_m: int = axis()
    up_tile_m: int = axis()
    up_schedule: str = axis()
    down_tile_m: int = axis()
    down_schedule: str = axis()
    staged_store: bool = axis()
    fused_quantize: bool = axis(absent=False)
    fused_combine: bool = axis(absent=False)

    raster: int = launch_axis()
    l2_hint: int = launch_axis()
    persistent: int = launch_axis()
    dependent_launch: int = launch_axis()
    sort: int = launch_axis()

    @property
    def label(self) -> str:
        notes = {
            "gather": self.gather,
            "cluster": self.cluster_m > 1,
            "staged": self.staged_store,
            "quantize": self.fused_quantize,
            "combine": self.fused_combine,
        }
        return "_".join(
            [
                *filter(None, (self.dtype, self.weight_format)),
                f"n{self.tile_n}",
                f"up{self.up_tile_m}_{self.up_schedule}",
                f"down{self.down_tile_m}_{self.down_schedule}",
                *(note for note, applies in notes.items() if applies),
            ]
        )

    @property
    def quantizes(self) -> bool:
        return DTYPES[self.dtype].is_fp8

    @property
    def sorts(self) -> bool:
        return bool(self.sort) and not self.fused_combine

    @cached_property
    def up(self) -> WgmmaConfig:
        """The gate and up product. Gathered tokens cannot be multicast."""
        cluster_m = 1 if self.gather else self.cluster_m
        if self.fused_quantize and self.up_tile_m < ROWS_OF_A_SCALE:
            cluster_m = 2
        own = self.up_tile_m, self.up_schedule, cluster_m, False, self.activation, self.gather
        return _product(self._types, self.tile_n, *own, quantizes=self.fused_quantize)

    @cached_property
    def down(self) -> WgmmaConfig:
        own = self.down_tile_m, self.down_schedule, self.cluster_m, self.staged_store, None, False
        tile_n = TOKEN_TILES[0] if self.fused_combine else self.tile_n
        return _product(self._types, tile_n, *own, combines=self.fused_combine)

    @property
    def parts(self) -> list[str]:
        """The files that come before the two products, in order."""
        return [*self.up.shared_parts, "moe/parameters.h", "moe/route.cuh", "moe/combine.cuh"]

    @cached_property
    def _types(self) -> tuple[tuple[str, Value], ...]:
        names = ("dtype", "out_dtype", "has_bias", "has_scales", "block_scales", "fast_accum")
        return tuple((name, getattr(self, name)) for name in (*names, "weight_format"))


@lru_cache(maxsize=8192)
def _product(
    types: tuple[tuple[str, Any], ...],
    tile_n: int,
    tile_m: int,
    schedule: str,
    cluster_m: int,
    staged_store: bool,
    activation: str | None,
    gathers: bool,
    quantizes: bool = False,
    combines: bool = False,
) -> WgmmaConfig:
    """Its launch axes are placeholders: a layer's own apply to both products."""
    fields = dict(types)
    consumers, pingpong = SCHEDULES[schedule]
    rows, depths = (tile_m // 4, (4, 2)) if fields["weight_format"] else (tile_m, (2,))
    most_lines = MOST_DEEP_STAGE_BYTES // ((rows + tile_n) * LINE_BYTES)
    lines = next((each for each in depths if each <= most_lines), 1)
    return WgmmaConfig(
        **fields,
        problem="grouped",
        layout_a="row",
        layout_b="col",
        side=None,
        fill=None,
        diag=None,
        has_source=False,
        in_layer=True,
        activation=activation,
        gathers=gathers,
        quantizes=quantizes,
        combines=combines,
        exchange=True,
        tile_m=tile_m,
        tile_n=tile_n,
        tile_k=lines * LINE_BYTES // DTYPES[fields["dtype"]].size,
        consumers=consumers,
        pingpong=pingpong,
        stages=0,
        cluster_m=cluster_m,
        cluster_n=1,
        split_k=1,
        width_step=WIDTH_STEP if tile_n > WIDTH_STEP else 0,
        staged_store=staged_store,
        raster=8,
        l2_hint=0,
        persistent=1,
        dependent_launch=0,
    )
