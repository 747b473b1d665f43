"""How warps divide a tile, and read their fragments from shared memory."""

from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass2x.config import DP4A
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig as Config
from tiletune.space.rules import is_power_of_two, rule
from tiletune.space.target import Target

LINE_BYTES = 128  # shared memory's 32 banks, within which CUTLASS permutes vectors


@rule
def warp_k_is_even_steps(config: Config, target: Target) -> str | None:
    """The main loop double-buffers fragments (gemm/threadblock/mma_base.h)."""
    step = 1 if config.core == "simt" and config.instruction != DP4A else config.instruction_k
    if config.warp_k % (2 * step):
        return (
            f"warp_k is {config.warp_k}; it must be a multiple of {2 * step}, "
            f"which is two instructions"
        )
    return None


@rule
def warps_divide_tile(config: Config, target: Target) -> str | None:
    """Warp tiles cover the block's tile exactly (gemm/threadblock/default_mma_core_sm80.h)."""
    for side in "kmn":
        tile, warp = getattr(config, f"tile_{side}"), getattr(config, f"warp_{side}")
        if tile % warp:
            return f"tile_{side} {tile} is no multiple of warp_{side} {warp}"
    return None


@rule
def instructions_divide_warp(config: Config, target: Target) -> str | None:
    """Instructions cover the warp's tile exactly (gemm/warp/mma_tensor_op{,_sm70,_wmma}.h)."""
    if config.core == "simt":
        return None
    for side in "mn":
        warp, step = getattr(config, f"warp_{side}"), getattr(config, f"instruction_{side}")
        if config.core == "volta" and warp % 32:
            return f"warp_{side} {warp} is no multiple of 32, in which sm70 interleaves its work"
        if warp % step:
            return f"warp_{side} {warp} is no multiple of the instruction's {step}"
    return None


@rule
def k_is_sliced_by_narrow_types(config: Config, target: Target) -> str | None:
    """Only the iterators of gemm/warp/mma_tensor_op_tile_iterator.h skip another warp's k.

    The others compile, and walk out of their stage.
    """
    narrow = ELEMENTS[config.dtype_a].size < 8
    if (config.core == "mma" and narrow) or config.warp_k >= config.tile_k:
        return None
    what = config.dtype_a if config.core == "mma" else config.core
    return f"{what} warps cannot share k; warp_k is {config.warp_k} and tile_k {config.tile_k}"


@rule
def wide_types_need_two_warps(config: Config, target: Target) -> str | None:
    """Their iterators and cores assert it.

    See regular_tile_access_iterator_tensor_op_sm80.h and
    default_multistage_mma_complex_core_sm80.h.
    """
    doubles = config.dtype_a == "f64" and config.core == "mma"
    if (doubles or (config.is_complex and config.multistage)) and config.warps == 1:
        return f"{config.dtype_a} needs 2 warps or more, and the tile has 1; use a smaller warp"
    return None


@rule
def rows_fit_a_line(config: Config, target: Target) -> str | None:
    """A tile's contiguous side is permuted by lines (layout/tensor_op_multiplicand_sm*.h)."""
    if config.op_class != "tensorop":
        return None
    for operand in config.operands:
        line = LINE_BYTES // operand.size
        parts: tuple[int, ...] = ()
        whole_lines = True
        if config.core == "volta":
            line = 32 if operand.k_major else 64
        elif operand.k_major and operand.size < 8:
            parts, whole_lines = (line // 4, line // 2, line), False
        elif operand.size == 2 and not config.rounds_to_f16:
            parts = (line // 4, line // 2)
        extent = operand.extents(config.tile_k)[0]
        if extent not in parts and not (whole_lines and extent % line == 0):
            allowed = [*map(str, parts), *([f"a multiple of {line}"] if whole_lines else [])]
            return (
                f"tile_{'k' if operand.k_major else operand.along} is {extent}, and is contiguous "
                f"in {operand.name}; it must be {' or '.join(allowed)}"
            )
    return None


@rule
def warps_find_their_fragments(config: Config, target: Target) -> str | None:
    """Warps load whole matrices, from offsets that keep the permutation.

    gemm/warp/mma_tensor_op_tile_iterator.h corrects a warp's offset for half a line, and for no
    smaller part. The others compile, and read the wrong columns.
    """
    if config.core != "mma":
        return None
    for operand in config.operands:
        key, line = f"warp_{operand.along}", LINE_BYTES // operand.size
        if operand.size >= 8:
            step = line
        elif operand.k_major:  # ldmatrix loads four 8x16-byte matrices, or two, or one
            step = 8 * 64 // max(16, min(64, config.instruction_k * operand.size))
            if operand.warp in (8, 16):
                step = min(step, operand.warp)
        else:
            step = max(8, 256 // config.instruction_k) if operand.size == 2 else 8
        if operand.warp % step:
            return f"{key} is {operand.warp}; {operand.name} is loaded in steps of {step}"
        shared = operand.warp < operand.tile and not operand.k_major and operand.size < 8
        if shared and operand.warp % line and operand.warp != line // 2:
            return (
                f"{key} is {operand.warp}, and is contiguous in {operand.name}; to share "
                f"tile_{operand.along} it must be {line // 2} or a multiple of {line}"
            )
    return None


@rule
def wmma_fragments_are_aligned(config: Config, target: Target) -> str | None:
    """load_matrix_sync reads 16-byte rows (gemm/warp/mma_tensor_op_tile_iterator_wmma.h)."""
    if config.core != "wmma":
        return None
    for operand in config.operands:
        extent = getattr(config, f"instruction_{operand.along}")
        if not operand.k_major and extent * operand.size < 16:
            return (
                f"{operand.name}'s fragments would start {extent * operand.size} bytes apart, "
                f"and wmma needs 16; use instruction 16x16x16"
            )
    return None


@rule
def lanes_divide_warp(config: Config, target: Target) -> str | None:
    """A SIMT thread's tile is a whole number of loads (gemm/warp/mma_simt_tile_iterator.h)."""
    if config.core != "simt":
        return None
    for operand, lanes in zip(config.operands, config.simt_lanes, strict=True):
        load = config.simt_load(operand)
        if operand.warp % (lanes * load) or not is_power_of_two(load):
            return (
                f"warp_{operand.along} is {operand.warp}; its {lanes} lanes load up to 16 bytes "
                f"each, so it must be {lanes} times a power of two, or a multiple of "
                f"{lanes * 16 // operand.size}"
            )
    return None


@rule
def padding_keeps_loads_aligned(config: Config, target: Target) -> str | None:
    """SIMT pads the operands that it transposes (default_mma_core_simt.h, and _sm80.h)."""
    if config.core != "simt":
        return None
    for operand in config.operands:
        padding, load = config.simt_padding(operand), config.simt_load(operand)
        if padding % load:
            return (
                f"tile_k {config.tile_k} pads {operand.name}'s rows by {padding}, which is no "
                f"multiple of a lane's load of {load}; use a smaller tile_k"
            )
    return None
