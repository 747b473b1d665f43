"""Whether CUTLASS's thread maps cover a tile exactly.

The maps divide with truncation and assert only that the quotient is not zero. A remainder
therefore compiles, and leaves part of the tile uncopied or copies beyond it.
"""

from functools import lru_cache


@lru_cache(maxsize=4096)
def warp_copies(
    contiguous: int, strided: int, vector: int, lanes: int, warps: int, striped: bool
) -> int | str:
    """The copies that a warp makes down the tile, or why the warps cannot share the tile.

    A copy is `lanes` vectors wide. These are the raked and the striped maps of
    transform/pitch_linear_thread_map.h.
    """
    if not lanes or 32 % lanes or contiguous % (lanes * vector) or strided % (32 // lanes):
        return f"its {contiguous}x{strided} tile is no whole number of one warp's copies"
    across, down = contiguous // (lanes * vector), strided // (32 // lanes)
    if down >= warps:
        warps_across, warps_down = 1, warps
    elif striped:
        warps_down = warps // down
        warps_across = across // warps_down
    else:
        warps_across, warps_down = warps // down, down
    if warps_across * warps_down != warps or across % warps_across or down % warps_down:
        return (
            f"its {contiguous}x{strided} tile takes {across * down} warp-wide copies, "
            f"which {warps} warps cannot share evenly"
        )
    return down // warps_down


def strip_gap(contiguous: int, strided: int, vector: int, threads: int) -> str | None:
    """Say why that header's strip-mined thread map cannot cover a tile, or return None."""
    if contiguous % vector:
        return f"its rows of {contiguous} are no whole number of vectors of {vector}"
    width = contiguous // vector
    if width % threads and threads % width:
        return f"its rows take {width} accesses, which neither divides nor fills {threads} threads"
    if threads > width and strided % (threads // width):
        return (
            f"{threads} threads copy {threads // width} rows at a time, and would run past its "
            f"{strided} rows"
        )
    return None


def store_gap(tile_n: int, height: int, sharing: int, access: int, size: int) -> str | None:
    """Say why `sharing` warps cannot store `height` rows (output_tile_thread_map.h)."""
    if height % sharing:
        return f"{sharing} warps along n and k cannot share {height} rows evenly"
    rows, width = height // sharing, tile_n // access
    widest = max(1, 256 // (access * size))  # the map aims at 256 contiguous bytes
    if rows == 1:
        lanes, lane_rows = 32, 1
    elif 32 // widest > rows:
        lanes, lane_rows = 32 // rows, rows
    else:
        lanes = max(1, min(width, 32, widest))
        lane_rows = min(height, 32 // lanes)
    if tile_n % access or lanes * lane_rows != 32 or width % lanes or rows % lane_rows:
        return (
            f"a warp's {rows} rows of {tile_n} columns are no whole number of 32 stores of "
            f"{access} elements; use a smaller align_c, a larger tile_n or fewer warps along n"
        )
    return None
