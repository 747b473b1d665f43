"""What the swizzled layouts of a stage in shared memory ask of a tile."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tiletune.space.families.cutlass3x.config import Cutlass3xConfig as Config
from tiletune.space.rules import rule
from tiletune.space.target import Target


class _Stage(NamedTuple):
    """One operand's tile. Counts are of elements.

    Attributes:
        period: After which CuTe takes the swizzle to repeat. It is eight lines in bytes, which
            the slicing code reads as elements.
        strip: The atoms that lie one after another, across the contiguous side.
    """

    name: str
    period: int
    strip: int
    elements: int


def _line_bytes(config: Config, contiguous: int) -> int:
    """The widest swizzle that divides a tile's contiguous side (the `*_smem_selector`s)."""
    return math.gcd(contiguous * config.size, 128)


def _swizzled_stages(config: Config) -> Iterator[_Stage]:
    extents = config.block_m, max(1, config.tile_n // config.blocks_per_tile)
    used = extents[::-1] if config.swaps_itself else extents
    for operand, chosen_for, extent in zip(config.operands, extents, used, strict=True):
        line = _line_bytes(config, config.tile_k if operand.k_major else chosen_for)
        period = 8 * line
        if config.size == 4 and not operand.k_major:  # tf32 has one such layout on each GPU
            line, period = (128, 512) if config.arch_tag == "sm100" else (min(line, 32), 256)
        if line > 16:
            strip = (extent if operand.k_major else config.tile_k) * line // config.size
            yield _Stage(operand.name, period, strip, extent * config.tile_k)


@rule
def stages_keep_the_swizzle(config: Config, target: Target) -> str | None:
    """A TMA main loop slices one stage off a layout (`slice_and_offset`, cute/swizzle_layout.hpp).

    That fails a divisibility condition unless each of its modes ends on a multiple of the swizzle's
    period, or on a divisor.
    """
    if (
        config.main_loop == "cpasync"
        or config.tile_m % 64
        or config.tile_n % (8 * config.blocks_per_tile)
    ):
        return None  # other rules speak of such tiles
    if config.tile_k * config.size % 32:
        return None
    for name, period, strip, elements in _swizzled_stages(config):
        if any(count % period and period % count for count in (max(1, strip), elements)):
            return (
                f"{name}'s part of a {config.tile_m}x{config.tile_n}x{config.tile_k} tile does not "
                f"fill whole periods of its swizzle, which has {period:,} elements; use sides that "
                f"are multiples of 32, or powers of two"
            )
        if (step := period // elements) > 1:
            stages = config.stages
            if not stages or (stages % step and step % stages):
                return (
                    f"stages is {stages or 'automatic'}, and a stage of {name} is 1/{step} of its "
                    f"swizzle's period; use a multiple of {step}, or a larger tile"
                )
    return None


@rule
def swapped_tiles_take_each_others_layouts(config: Config, target: Target) -> str | None:
    """The builder picks B's layout for tile_n, and a main loop that swaps lays it over tile_m.

    See `InternalSmemLayoutAtomA` in ../sm90_mma_tma_gmma_rs_warpspecialized.hpp.
    """
    if not config.swaps_itself:
        return None
    line = _line_bytes(config, config.tile_n)
    purpose = f"for {config.dtype_a} in these layouts it must be a multiple of"
    if line < 16:
        return f"tile_n is {config.tile_n}; {purpose} {16 // config.size}"
    if config.tile_m * config.size % line:
        return f"tile_m is {config.tile_m}; with this tile_n and {purpose} {line // config.size}"
    return None
