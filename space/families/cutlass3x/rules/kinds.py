"""Which kernels exist: architectures, types, layouts and schedules."""

from tiletune.space.elements import FP8, type_clash
from tiletune.space.families.cutlass3x.config import SCHEDULES, WrittenConfig
from tiletune.space.families.cutlass3x.config import Cutlass3xConfig as Config
from tiletune.space.rules import is_power_of_two, rule
from tiletune.space.target import Target


@rule
def builder_exists(config: Config, target: Target) -> str | None:
    """These rules are those of sm90_gmma_, sm100_umma_ and sm120_mma_builder.inl."""
    if config.arch_tag not in SCHEDULES:
        return f"3.x builders are for {', '.join(SCHEDULES)}, not {config.arch_tag}; use api=2x"
    if config.problem == "trmm":
        return "3.x has no TRMM; use api=2x"
    if config.problem == "grouped" and config.arch_tag == "sm120":
        return "sm120's dense builder has no grouped kernel; use api=2x with arch=sm89 or sm80"
    return None


@rule
def tensor_cores_are_used(config: WrittenConfig, target: Target) -> str | None:
    """The builders that these rules describe are specialised for `OpClassTensorOp`."""
    if config.op_class != "tensorop":
        return f"these builders are for tensorop, not {config.op_class}; use api=2x"
    return None


@rule
def target_runs_the_tag(config: Config, target: Target) -> str | None:
    """Each builder uses instructions that neither older nor newer GPUs have (arch/config.h)."""
    if config.arch_tag != target.arch:
        return f"a 3.x kernel for {config.arch_tag} runs only there, not on {target.arch}"
    if not target.runs_arch_specific and config.arch_tag in SCHEDULES:
        return f"a 3.x kernel for {config.arch_tag} cannot run on this sm{target.timed_on} GPU"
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

    The others pass through registers, which the grouped main loop cannot do. With bytes, cp.async's
    does so only if it also transposes B (../sm90_mma_multistage_gmma_rs_warpspecialized.hpp).
    """
    if config.k_major:
        return None
    remedy = "needs k contiguous in both operands; use layout_a=row and layout_b=col"
    if config.arch_tag == "sm120":
        return f"sm120's builder {remedy}"
    if (config.arch_tag, config.problem) == ("sm90", "grouped") and config.size != 2:
        return f"a grouped {config.dtype_a} kernel {remedy}"
    one_is_k_major = config.layout_a == config.layout_b
    if config.size == 1 and one_is_k_major and config.main_loop == "cpasync":
        return f"a cpasync {config.dtype_a} kernel {remedy}"
    return None


@rule
def copies_are_aligned(config: Config, target: Target) -> str | None:
    """TMA moves multiples of 16 bytes and cp.async 4, 8 or 16 (sm90_common.inl, copy_sm80.hpp)."""
    for key in ("align_a", "align_b"):
        size = getattr(config, key) * config.size
        if config.main_loop == "cpasync" and size not in (4, 8, 16):
            return f"{key} is {size} bytes of {config.dtype_a}; cp.async moves 4, 8 or 16"
        if config.main_loop != "cpasync" and size % 16:
            return f"{key} is {size} bytes of {config.dtype_a}; TMA needs a multiple of 16"
    if not is_power_of_two(config.align_c):
        return f"align_c is {config.align_c}; it must be a power of two"
    return None


@rule
def scheduler_suits_the_kernel(config: Config, target: Target) -> str | None:
    """The other kernels assert that they have the default (gemm/kernel/sm90_gemm_*.hpp)."""
    if config.tile_scheduler != "stream_k":
        return None
    if config.problem == "grouped":
        return "a grouped kernel has its own tile scheduler; use tile_scheduler=default"
    if not config.allows_stream_k:
        return f"the {config.main_loop} schedule has no stream-K; use schedule=cooperative"
    return None
