"""The shapes that a main loop can have: its tile, its cluster and its stages."""

import math

from tiletune.space.elements import FP8
from tiletune.space.families.cutlass2x.thread_maps import strip_gap
from tiletune.space.families.cutlass3x.config import Cutlass3xConfig as Config
from tiletune.space.keys import spell_extents
from tiletune.space.rules import is_power_of_two, rule
from tiletune.space.target import Target

LARGEST_CLUSTER = 16


@rule
def tile_m_suits_the_schedule(config: Config, target: Target) -> str | None:
    """An instruction has 64 rows on sm90, and a whole tile's on sm100 (sm100_common.inl).

    Two warpgroups share a cooperative tile (kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp).
    """
    rows, loop = config.tile_m, config.main_loop
    if loop in ("1sm", "2sm"):
        allowed = (64, 128) if loop == "1sm" else (128, 256)
        if rows not in allowed:
            return f"tile_m is {rows}; the {loop} instruction has {allowed[0]} or {allowed[1]} rows"
        return None
    wide = config.arch_tag == "sm120" and rows > 128  # `PermTileM` in sm120_mma_builder.inl
    step = 128 if loop == "cooperative" or wide else 64
    if rows % step:
        return f"tile_m is {rows}; the {loop} schedule needs a multiple of {step}"
    return None


@rule
def tile_n_suits_the_instruction(config: Config, target: Target) -> str | None:
    """Instructions come in steps of 8 columns or more (cute/arch/mma_sm{90,100_umma}.hpp).

    sm100's builder wants more than its instructions do: other widths fail in cute/layout.hpp.
    """
    columns, step = config.tile_n, 8
    if config.arch_tag == "sm120":  # two warps along n, in groups of 32 columns
        step = 16 if columns <= 32 else 32
    elif config.arch_tag == "sm100":
        if columns > 256:
            return f"tile_n is {columns}; an instruction has 256 columns at most"
        wide = config.dtype_a == "s8" or (config.dtype_a in FP8 and not config.operands[1].k_major)
        step = 32 if config.main_loop == "2sm" and (wide or config.tile_m == 128) else 16
    if columns % step:
        return f"tile_n is {columns}; for {config.dtype_a} it must be a multiple of {step}"
    return None


@rule
def tile_k_is_whole_instructions(config: Config, target: Target) -> str | None:
    """An instruction is 32 bytes deep (the layout selectors of sm90_common.inl)."""
    step = max(1, 32 // config.size)
    if config.tile_k % step:
        return f"tile_k is {config.tile_k}; for {config.dtype_a} it must be a multiple of {step}"
    return None


@rule
def register_loop_has_four_steps(config: Config, target: Target) -> str | None:
    """It keeps three instructions in flight while it loads a fourth's registers, and frees a stage
    at the next one's second step (../sm90_mma_tma_gmma_rs_warpspecialized.hpp). With fewer steps it
    compiles, and then races or hangs.
    """
    if config.through_registers and config.tile_k * config.size < 128:
        return (
            f"tile_k is {config.tile_k}; unless k is contiguous in both operands, a "
            f"{config.dtype_a} kernel needs {128 // config.size} or more"
        )
    return None


@rule
def transposed_tiles_are_whole_lines(config: Config, target: Target) -> str | None:
    """Operands that are not 16 bits wide and not contiguous along k have one layout each.

    See transform/collective/sm90_wgmma_transpose.hpp, which turns squares, and sm100_common.inl.
    """
    line = max(1, 128 // config.size)
    first, second = config.operands
    if config.through_registers and not first.k_major and not second.k_major:
        purpose = f"to transpose {second.name} in shared memory it must be"
        if config.tile_k > line:
            return f"tile_k is {config.tile_k}; {purpose} {line}"
        if config.tile_n % line:
            return f"tile_n is {config.tile_n}; {purpose} a multiple of {line}"
        if config.tile_m % line:  # the builder gives the other operand the same layout
            return f"tile_m is {config.tile_m}; {purpose} a multiple of {line}"
    if config.arch_tag == "sm100" and config.size == 4 and not second.k_major:
        step = line * config.blocks_per_tile
        if config.tile_n % step:
            return (
                f"tile_n is {config.tile_n}; a tf32 {second.name} that is not contiguous along k "
                f"needs a multiple of {step}"
            )
    return None


@rule
def threads_share_copies(config: Config, target: Target) -> str | None:
    """Without TMA, one or two warpgroups lay their threads along rows (sm90_common.inl)."""
    if config.main_loop != "cpasync":
        return None
    for operand, extent in zip(config.operands, (config.tile_m, config.tile_n), strict=True):
        sides = (config.tile_k, extent) if operand.k_major else (extent, config.tile_k)
        if gap := strip_gap(*sides, operand.align, config.copy_threads):
            return f"{operand.name} cannot be copied: {gap}"
    return None


@rule
def cluster_can_launch(config: Config, target: Target) -> str | None:
    """Blocks multicast equal slices of a tile (cluster_launch.hpp, sm120_mma_builder.inl)."""
    m, n, k = shape = config.cluster_m, config.cluster_n, config.cluster_k
    given = f"the cluster is {spell_extents(shape)}"
    if config.arch_tag == "sm120" and m * n * k > 1:
        return f"{given}; sm120 has no multicast, so use 1x1x1"
    if k > 1 or m * n > LARGEST_CLUSTER or not is_power_of_two(m * n):
        return f"{given}; it needs k = 1, and 1, 2, 4, 8 or {LARGEST_CLUSTER} blocks"
    if config.main_loop == "2sm" and m % 2:
        return f"{given}; the 2sm schedule pairs blocks along m, so cluster_m must be even"
    return None


@rule
def multicast_slices_are_aligned(config: Config, target: Target) -> str | None:
    """Each block fetches a slice of a shared tile, and TMA writes at multiples of 128 bytes.

    The slices are cut in `construct_tma_gbasis` (cute/atom/copy_traits_sm90_tma.hpp).
    """
    sharers = config.cluster_m // config.blocks_per_tile
    if sharers < 2 or config.main_loop == "cpasync":
        return None
    columns = config.tile_n // config.blocks_per_tile
    depth_bytes = config.tile_k * config.size
    if config.operands[1].k_major:  # one copy is as deep as the widest swizzle that divides k
        depth_bytes = math.gcd(depth_bytes, 128)
    if is_power_of_two(sharers) and (piece := columns * depth_bytes // sharers) % 128:
        return (
            f"{sharers} blocks would each multicast {piece} bytes of {config.operands[1].name}, "
            f"and TMA needs a multiple of 128; use a wider tile or a smaller cluster_m"
        )
    return None


@rule
def pipeline_has_two_stages(config: Config, target: Target) -> str | None:
    """The main loops assert it (gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp)."""
    if config.stages == 1 and config.arch_tag != "sm100":
        return "stages is 1; use 2 or more, or 0 for as many as fit"
    return None


@rule
def register_loop_counts_its_stages(config: Config, target: Target) -> str | None:
    """Its builder reads `StageCountType::bytes`, which only an automatic count has."""
    if config.through_registers and config.main_loop != "cpasync" and config.stages > 1:
        return (
            f"stages is {config.stages}; unless k is contiguous in both operands, a "
            f"{config.dtype_a} kernel needs stages=0"
        )
    return None
