"""What a CUTLASS 3.x kernel needs. Headers without a folder are in gemm/collective/builders."""

from tiletune.space.elements import FP8, type_clash
from tiletune.space.families.cutlass2x.thread_maps import strip_gap
from tiletune.space.families.cutlass3x.config import SCHEDULES
from tiletune.space.families.cutlass3x.config import Cutlass3xConfig as Config
from tiletune.space.keys import spell_extents
from tiletune.space.rules import fits_shared_memory, is_power_of_two, rule, sizes_are_aligned
from tiletune.space.target import Target

LARGEST_CLUSTER = 16


@rule
def builder_exists(config: Config, target: Target) -> str | None:
    """These rules are those of sm90_gmma_, sm100_umma_ and sm120_mma_builder.inl."""
    if config.arch_tag not in SCHEDULES:
        return f"3.x builders are for {', '.join(SCHEDULES)}, not {config.arch_tag}; use api=2x"
    if config.problem == "trmm":
        return "3.x has no TRMM; use api=2x"
    if config.op_class != "tensorop":
        return f"these builders are for tensorop, not {config.op_class}; use api=2x"
    if config.problem == "grouped" and config.arch_tag == "sm120":
        return "sm120's dense builder has no grouped kernel; use api=2x with arch=sm89 or sm80"
    return None


@rule
def types_have_an_instruction(config: Config, target: Target) -> str | None:
    """wgmma and tcgen05 multiply 8 to 32 bits; sm120_mma_builder.inl asserts fp8 or narrower."""
    served = FP8 if config.arch_tag == "sm120" else ("f16", "bf16", "tf32", "f32", "s8", *FP8)
    if config.dtype_a not in served:
        return (
            f"{config.arch_tag}'s builder multiplies {', '.join(served)}, not {config.dtype_a}; "
            f"use api=2x with arch=sm80"
        )
    return type_clash(config.dtype_a, config.dtype_b, config.dtype_acc, config.dtype_c)


@rule
def schedule_exists(config: Config, target: Target) -> str | None:
    """Groups need a PtrArray schedule, which `auto` never picks (gemm/dispatch_policy.hpp)."""
    allowed = SCHEDULES.get(config.arch_tag, (config.schedule,))
    if config.problem == "grouped":
        allowed = tuple(name for name in allowed if name not in ("auto", "tma", "cpasync"))
    if allowed and config.schedule not in allowed:
        return (
            f"{config.problem} on {config.arch_tag} has the schedules {', '.join(allowed)}, "
            f"not {config.schedule}"
        )
    return None


@rule
def layouts_suit_the_main_loop(config: Config, target: Target) -> str | None:
    """wgmma transposes only 16-bit operands in shared memory (sm90_common.inl).

    The others pass through registers, which the grouped main loop cannot do.
    """
    if config.k_major:
        return None
    remedy = "needs k contiguous in both operands; use layout_a=row and layout_b=col"
    if config.arch_tag == "sm120":
        return f"sm120's builder {remedy}"
    if (config.arch_tag, config.problem) == ("sm90", "grouped") and config.size != 2:
        return f"a grouped {config.dtype_a} kernel {remedy}"
    return None


@rule
def copies_are_aligned(config: Config, target: Target) -> str | None:
    """TMA moves multiples of 16 bytes, and cp.async of 4 (sm90_common.inl, sm1xx_common.inl)."""
    unit, least = ("cp.async", 4) if config.main_loop == "cpasync" else ("TMA", 16)
    for key in ("align_a", "align_b"):
        if (size := getattr(config, key) * config.size) % least:
            return f"{key} is {size} bytes of {config.dtype_a}; {unit} needs a multiple of {least}"
    if not is_power_of_two(config.align_c):
        return f"align_c is {config.align_c}; it must be a power of two"
    return None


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
    step = 128 if loop == "cooperative" else 64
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
        wide = config.dtype_a == "s8" or (config.dtype_a in FP8 and config.layout_b == "row")
        step = 32 if config.main_loop == "2sm" and (wide or config.tile_m == 128) else 16
    if columns % step:
        return f"tile_n is {columns}; for {config.dtype_a} it must be a multiple of {step}"
    return None


@rule
def tile_k_is_whole_instructions(config: Config, target: Target) -> str | None:
    """An instruction is 32 bytes deep (the layout selectors of sm90_common.inl)."""
    step = 32 // config.size
    if config.tile_k % step:
        return f"tile_k is {config.tile_k}; for {config.dtype_a} it must be a multiple of {step}"
    return None


@rule
def transposed_tiles_are_whole_lines(config: Config, target: Target) -> str | None:
    """Operands that are not 16 bits wide and not contiguous along k have one layout each.

    See gemm/collective/sm90_mma_tma_gmma_rs_warpspecialized.hpp and sm100_common.inl.
    """
    line = 128 // config.size
    crossed = (config.layout_a, config.layout_b) == ("col", "row")
    if config.arch_tag == "sm90" and crossed and config.size != 2 and config.tile_k != line:
        return f"tile_k is {config.tile_k}; to transpose B in shared memory it must be {line}"
    if config.arch_tag == "sm100" and config.size == 4 and config.layout_b == "row":
        step = line * (2 if config.main_loop == "2sm" else 1)
        if config.tile_n % step:
            return f"tile_n is {config.tile_n}; a row-major tf32 B needs a multiple of {step}"
    return None


@rule
def threads_share_copies(config: Config, target: Target) -> str | None:
    """Without TMA, one or two warpgroups lay their threads along rows (sm90_common.inl)."""
    if config.main_loop != "cpasync":
        return None
    threads = 256 if config.size == 2 or config.k_major else 128
    for name, extent, align, k_major in (
        ("A", config.tile_m, config.align_a, config.layout_a == "row"),
        ("B", config.tile_n, config.align_b, config.layout_b == "col"),
    ):
        sides = (config.tile_k, extent) if k_major else (extent, config.tile_k)
        if gap := strip_gap(*sides, align, threads):
            return f"{name} cannot be copied: {gap}"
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
def pipeline_has_two_stages(config: Config, target: Target) -> str | None:
    """The main loops assert it (gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp)."""
    if config.stages == 1 and config.arch_tag != "sm100":
        return "stages is 1; use 2 or more, or 0 for as many as fit"
    return None


RULES = (
    builder_exists,
    types_have_an_instruction,
    schedule_exists,
    layouts_suit_the_main_loop,
    copies_are_aligned,
    tile_m_suits_the_schedule,
    tile_n_suits_the_instruction,
    tile_k_is_whole_instructions,
    transposed_tiles_are_whole_lines,
    threads_share_copies,
    cluster_can_launch,
    pipeline_has_two_stages,
    fits_shared_memory,
    sizes_are_aligned,
)
