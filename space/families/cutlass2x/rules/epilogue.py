"""How sums pass through shared memory to the output."""

from tiletune.space.elements import ELEMENTS, FP8
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig as Config
from tiletune.space.families.cutlass2x.thread_maps import store_gap
from tiletune.space.rules import rule
from tiletune.space.target import Target


def _narrows_to_bytes(config: Config) -> bool:
    pair = config.dtype_c, config.dtype_acc
    return config.core == "mma" and pair in (("s8", "s32"), ("e4m3", "f32"), ("e5m2", "f32"))


@rule
def output_vector_exists(config: Config, target: Target) -> str | None:
    """Each pair of types has its widths (default_epilogue_tensor_op.h, default_gemm.h)."""
    align, output = config.align_c, config.dtype_c
    if config.core == "simt":
        return f"align_c is {align}; SIMT stores single elements, so use 1" if align != 1 else None
    widest = 32 // ELEMENTS[output].size  # the largest load in arch/memory.h
    if widest % align:
        return f"align_c is {align}; for {output} it must divide {widest}"
    if _narrows_to_bytes(config):
        if align not in (4, 8, 16):
            return f"align_c is {align}; from {config.dtype_acc} to {output} it is 4, 8 or 16"
    elif config.core == "mma" and config.dtype_acc == "s32" and output not in ("s32", "f32"):
        if output not in ("f16", "bf16"):
            return f"sums in s32 become s32, s8, f32, f16 or bf16, not {output}"
        if align != 8:
            return f"align_c is {align}; from s32 to {output} it must be 8"
    return None


@rule
def scales_meet_whole_sums(config: Config, target: Target) -> str | None:
    """Our epilogue scales f32 sums where tensor cores leave them, on their way to CUTLASS's.

    Stream-K's reducing blocks go around it (gemm/kernel/gemm_universal_streamk.h).
    """
    if not config.has_scales:
        return None
    if config.dtype_a not in FP8 or config.dtype_acc != "f32":
        return f"scales are for fp8 with f32 sums, not {config.dtype_a} with {config.dtype_acc}"
    return "stream-K would leave some sums unscaled" if config.stream_k else None


@rule
def warps_share_stores(config: Config, target: Target) -> str | None:
    """Warps along n share a few rows at a time (epilogue/threadblock/default_thread_map_*.h)."""
    _, warps_n, warps_k = config.warp_counts
    sharing = warps_n * warps_k
    if config.core == "simt":
        rows = config.simt_lanes[0]
        if config.tile_n % 32:
            return f"tile_n is {config.tile_n}; SIMT stores rows 32 elements at a time"
        if rows % sharing:
            return f"{sharing} warps along n and k cannot share the {rows} rows of a SIMT store"
        return None
    height = config.instruction_m if config.core == "wmma" else 8
    if config.core == "volta":  # four groups of four rows; warps take whole groups first
        if 16 % sharing:
            return f"{sharing} warps along n and k cannot share the 16 rows of an sm70 store"
        height, sharing = 4, max(1, sharing // 4)
    size = ELEMENTS[config.dtype_c].size
    if gap := store_gap(config.tile_n, height, sharing, config.align_c, size):
        return f"the output cannot be stored: {gap}"
    return None


@rule
def volta_warps_are_short(config: Config, target: Target) -> str | None:
    """One bit picks a warp's 32 rows (epilogue/warp/fragment_iterator_volta_tensor_op.h).

    For f32 sums, one also picks its 32 columns (tile_iterator_volta_tensor_op.h).
    """
    if config.core != "volta":
        return None
    if config.warp_m > 64:
        return f"warp_m is {config.warp_m}; on sm70 the rows after 64 would repeat earlier ones"
    if config.warp_n > 64 and config.dtype_acc == "f32":
        return f"warp_n is {config.warp_n}; on sm70 f32 sums after column 64 overwrite earlier ones"
    return None


@rule
def byte_outputs_keep_their_order(config: Config, target: Target) -> str | None:
    """The permuting iterators for 8-bit outputs are each written for one width of warp.

    See epilogue/warp/tile_iterator_tensor_op_mixed.h. default_epilogue_tensor_op.h uses the plain
    ones for the widest tiles.
    """
    if not _narrows_to_bytes(config) or config.align_c not in (8, 16):
        return None
    align, tile, warp = config.align_c, config.tile_n, config.warp_n
    if tile == 256 or (tile, align) == (128, 8):
        return None
    if tile > 8 * align or (warp != 4 * align and not warp == tile <= 64):
        return (
            f"storing {align} {config.dtype_c} at a time needs warp_n {4 * align} and tile_n "
            f"{8 * align} at most, or tile_n 256; they are {warp} and {tile}. Use align_c 4"
        )
    return None


@rule
def half_outputs_keep_their_order(config: Config, target: Target) -> str | None:
    """The permutation changes every 32 columns, and a warp follows it only if it is 64 wide.

    Every other warp keeps its first pointer (epilogue/warp/tile_iterator_tensor_op_mixed.h).
    """
    if config.core != "mma" or not config.permutes_halves:
        return None
    warp = config.warp_n
    if warp != 64 and 32 % warp and config.tile_n > 32:
        return (
            f"warp_n is {warp}; storing 8 {config.dtype_c} at a time from {config.dtype_acc} sums "
            f"would exchange columns, unless it is 8, 16, 32 or 64"
        )
    return None
