"""How an epilogue cuts a tile into pieces. Headers are in epilogue/collective/builders."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from tiletune.space.elements import ELEMENTS
from tiletune.space.rules import is_power_of_two

if TYPE_CHECKING:
    from tiletune.space.families.cutlass3x.config import Cutlass3xConfig as Config


def tma_piece(config: Config) -> tuple[int, int]:
    """What `EpilogueTileAuto` chooses (`*_compute_tile_shape_or_override`)."""
    size, columns = ELEMENTS[config.dtype_c].size, config.tile_n
    if config.arch_tag == "sm120":
        return 64, 32
    if config.arch_tag == "sm100":
        rows = min(config.block_m, 128)
        if not config.has_source:
            wanted = 4096 // rows
        elif size == 4:
            wanted = 16 if rows > 64 and columns <= 128 else 32
        else:
            wanted = 32 if size == 2 and columns <= 128 else 64
        return rows, min(columns, wanted)
    if config.main_loop == "cooperative":
        return 128, math.gcd(min(32, columns), columns)
    return 64, math.gcd(min(64 if size == 1 and columns % 64 == 0 else 32, columns), columns)


def staging_bytes(config: Config) -> int:
    """The TMA epilogue's shared memory: pieces of C and D (`*_dispatch_policy`), and vectors."""
    rows, columns = tma_piece(config)
    size = ELEMENTS[config.dtype_c].size
    pieces = max(1, config.block_m * config.tile_n // (rows * columns))
    stages = min(pieces, 2)
    if config.has_source:
        loads = min(pieces, 2 if config.arch_tag == "sm120" else 4)
        stages = max(loads, stages + 1) if size > 1 else loads + stages  # wider ones share buffers
    return stages * rows * columns * size + _vector_bytes(config)


def nosmem_bytes(config: Config) -> int:
    """In spite of its name, sm100's keeps a buffer for visitors (../sm100_epilogue_nosmem.hpp)."""
    if config.arch_tag != "sm100" or not config.fuses:
        return 0
    return config.block_m * min(64, config.tile_n) + _vector_bytes(config)


def _vector_bytes(config: Config) -> int:
    """Vectors along n pass through shared memory, padded to the next swizzled buffer's start."""
    bias = config.has_bias and not config.exchange
    each_column = 4 * config.has_scales + ELEMENTS[config.dtype_c].size * bias
    return math.ceil(each_column * config.tile_n / 1024) * 1024


def tma_obstacle(config: Config) -> str | None:
    """Why the output cannot leave by TMA."""
    size = ELEMENTS[config.dtype_c].size
    if config.align_c * size % 16:
        return f"align_c is {config.align_c * size} bytes of {config.dtype_c}, and TMA needs 16"
    if config.main_loop == "cpasync":
        return "the cpasync kernel neither arms a barrier for TMA nor waits for its stores"
    if config.swaps_itself:
        return (
            "with these layouts the main loop swaps A and B, which only EpilogueTransposed undoes"
        )
    columns = tma_piece(config)[1]
    if config.tile_n % columns:
        return f"tile_n is {config.tile_n}, and the TMA epilogue stores {columns} columns at a time"
    if config.arch_tag == "sm90" and not is_power_of_two(columns):
        return f"tile_n is {config.tile_n}, and a piece of the TMA epilogue spans instructions"
    if not config.m_major_output and columns * size % 16:
        return f"tile_n is {config.tile_n}, which leaves TMA rows of {columns * size} bytes, not 16"
    return None
