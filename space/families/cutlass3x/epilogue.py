"""The shared memory and the limits of an epilogue. Headers are in epilogue/collective/builders."""

import math
from typing import NamedTuple

from tiletune.space.elements import ELEMENTS
from tiletune.space.rules import is_power_of_two


class Epilogue(NamedTuple):
    """What an epilogue depends on. The fields are those of `Cutlass3xConfig`."""

    arch_tag: str
    dtype_c: str
    align_c: int
    main_loop: str
    block_m: int
    tile_n: int
    has_source: bool
    has_bias: bool
    has_scales: bool
    fuses: bool
    exchange: bool
    swaps_itself: bool
    m_major_output: bool

    def tma_subtile(self) -> tuple[int, int]:
        """Return what `EpilogueTileAuto` chooses (`*_compute_tile_shape_or_override`)."""
        size, columns = ELEMENTS[self.dtype_c].size, self.tile_n
        if self.arch_tag == "sm120":
            return 64, 32
        if self.arch_tag == "sm100":
            rows = min(self.block_m, 128)
            if not self.has_source:
                wanted = 4096 // rows
            elif size == 4:
                wanted = 16 if rows > 64 and columns <= 128 else 32
            else:
                wanted = 32 if size == 2 and columns <= 128 else 64
            return rows, min(columns, wanted)
        if self.main_loop == "cooperative":
            return 128, math.gcd(min(32, columns), columns)
        return 64, math.gcd(min(64 if size == 1 and columns % 64 == 0 else 32, columns), columns)

    def staging_bytes(self) -> int:
        """Return the TMA epilogue's buffers for C and D (`*_dispatch_policy`), and vectors."""
        rows, columns = self.tma_subtile()
        size = ELEMENTS[self.dtype_c].size
        subtiles = max(1, self.block_m * self.tile_n // (rows * columns))
        stages = min(subtiles, 2)
        if self.has_source:
            loads = min(subtiles, 2 if self.arch_tag == "sm120" else 4)
            stages = (
                max(loads, stages + 1) if size > 1 else loads + stages
            )  # wider ones share buffers
        return stages * rows * columns * size + self._vector_bytes()

    def nosmem_bytes(self) -> int:
        """Return the buffer that sm100's keeps for visitors (../sm100_epilogue_nosmem.hpp)."""
        if self.arch_tag != "sm100" or not self.fuses:
            return 0
        return self.block_m * min(64, self.tile_n) + self._vector_bytes()

    def _vector_bytes(self) -> int:
        """Return the size of the vectors along n, padded to the next swizzled buffer."""
        bias = self.has_bias and not self.exchange
        each_column = 4 * self.has_scales + ELEMENTS[self.dtype_c].size * bias
        return math.ceil(each_column * self.tile_n / 1024) * 1024

    def tma_obstacle(self) -> str | None:
        """Return the reason why TMA cannot store the output, or None."""
        size = ELEMENTS[self.dtype_c].size
        if self.align_c * size % 16:
            return f"align_c is {self.align_c * size} bytes of {self.dtype_c}, and TMA needs 16"
        if self.main_loop == "cpasync":
            return "the cpasync kernel neither arms a barrier for TMA nor waits for its stores"
        if self.swaps_itself:
            return "with these layouts the main loop swaps A and B, which needs EpilogueTransposed"
        columns = self.tma_subtile()[1]
        if self.tile_n % columns:
            return (
                f"tile_n is {self.tile_n}, and the TMA epilogue stores {columns} columns at a time"
            )
        if self.arch_tag == "sm90" and not is_power_of_two(columns):
            return f"tile_n is {self.tile_n}, and a subtile of the TMA epilogue spans instructions"
        if not self.m_major_output and columns * size % 16:
            return (
                f"tile_n is {self.tile_n}, which leaves TMA rows of {columns * size} bytes, not 16"
            )
        return None
