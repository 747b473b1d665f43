"""Whether CUTLASS's thread maps cover a tile exactly.

The maps divide with truncation and assert only that the quotient is not zero. A remainder
therefore compiles, and leaves part of the tile uncopied or copies beyond it.
"""

from tiletune.space.families.cutlass2x.config import Operand


def vector_elements(operand: Operand) -> int:
    """The elements that a thread moves to shared memory at once: 16 bytes, or one double."""
    return 1 if operand.size == 8 else 16 // operand.size


def copy_gap(operand: Operand, tile_k: int, warps: int) -> str | None:
    """Why the warps cannot share an operand's tile (transform/pitch_linear_thread_map.h)."""
    contiguous, strided = (tile_k, operand.tile) if operand.k_major else (operand.tile, tile_k)
    vector = vector_elements(operand)
    lanes = 16 if operand.size == 8 else min(contiguous // vector, 8)
    if not lanes or 32 % lanes or contiguous % (lanes * vector) or strided % (32 // lanes):
        return f"its {contiguous}x{strided} tile is no whole number of one warp's copies"
    across, down = contiguous // (lanes * vector), strided // (32 // lanes)
    if down >= warps:
        warps_across, warps_down = 1, warps
    elif operand.size == 8 and not operand.k_major:  # the striped map, unlike the raked one
        warps_down = warps // down
        warps_across = across // warps_down
    else:
        warps_across, warps_down = warps // down, down
    if warps_across * warps_down != warps or across % warps_across or down % warps_down:
        return (
            f"its {contiguous}x{strided} tile takes {across * down} warp-wide copies, "
            f"which {warps} warps cannot share evenly"
        )
    return None


def store_gap(tile_n: int, sharing: int, access: int, size: int) -> str | None:
    """Why `sharing` warps cannot store 8 rows (epilogue/threadblock/output_tile_thread_map.h)."""
    if 8 % sharing:
        return f"{sharing} warps along n and k cannot share 8 rows; use 1, 2, 4 or 8"
    rows, width = 8 // sharing, tile_n // access
    widest = max(1, 256 // (access * size))  # the map aims at 256 contiguous bytes
    if sharing == 8:
        lanes, lane_rows = 32, 1
    elif 32 // widest > rows:
        lanes, lane_rows = 32 // rows, rows
    else:
        lanes = max(1, min(width, 32, widest))
        lane_rows = min(8, 32 // lanes)
    if tile_n % access or lanes * lane_rows != 32 or width % lanes or rows % lane_rows:
        return (
            f"a warp's {rows} rows of {tile_n} columns are no whole number of 32 stores of "
            f"{access} elements; use a smaller align_c, a larger tile_n or fewer warps along n"
        )
    return None
