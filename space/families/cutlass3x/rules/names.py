"""What CUTLASS's own names for schedules, and a written stage count, must agree on.

A search always writes these so that they agree. A user may not.
"""

from tiletune.space.families.cutlass3x.config import WrittenConfig
from tiletune.space.rules import rule
from tiletune.space.target import Target

# How far the estimate of the epilogue's shared memory may be from its true size.
_SLACK_BYTES = 4096


@rule
def schedule_suits_the_problem(config: WrittenConfig, target: Target) -> str | None:
    """Only PtrArray schedules take arrays of pointers, and FP8FastAccum ones assert fp8.

    See gemm/collective/builders/sm90_gmma_builder.inl.
    """
    name = config.written_schedule
    if not name.startswith("Kernel") or config.schedule == "auto":
        return None
    if ("PtrArray" in name) != (config.problem == "grouped"):
        return f"a {config.problem} kernel cannot have {name}; groups need a PtrArray schedule"
    if name == "KernelCpAsyncWarpSpecializedCooperative" and max(config.tile_m, 128) % 128:
        return f"tile_m is {config.tile_m}; two warpgroups need a multiple of 128"
    if "FP8" in name and not (config.size == 1 and config.dtype_a != "s8" and config.k_major):
        return f"{name} is for fp8 operands that are both contiguous along k"
    return None


@rule
def epilogue_suits_the_schedule(config: WrittenConfig, target: Target) -> str | None:
    """An epilogue is written for its main loop's warps (epilogue/collective/builders)."""
    name, loop = config.written_epilogue, config.main_loop
    if name.islower():
        return None
    if ("PtrArray" in name) != (config.problem == "grouped"):
        return f"a {config.problem} kernel cannot have {name}; groups need a PtrArray epilogue"
    if config.swaps_itself != (name == "EpilogueTransposed"):
        return (
            "EpilogueTransposed is needed exactly where the main loop swaps A and B: for types "
            "that are not 16 bits wide, with only A contiguous along k"
        )
    if name.endswith("Sm") and name[-3:].lower() != loop:
        return f"{name} does not go with the {loop} schedule"
    if config.store != "tma" or name == "EpilogueScheduleAuto" or config.arch_tag == "sm120":
        return None
    if config.arch_tag == "sm100":
        return (
            None if name.endswith("Sm") else f"{name} is sm90's; use TmaWarpSpecialized1Sm or 2Sm"
        )
    if loop == "cooperative" and "Cooperative" not in name:
        return f"{name} stores 64 rows at a time, and the cooperative schedule multiplies 128"
    if config.problem == "grouped" and loop not in name.lower():
        return f"{name} does not go with the {loop} schedule"
    return None


@rule
def stages_leave_room_for_the_epilogue(config: WrittenConfig, target: Target) -> str | None:
    """An automatic stage count fills all shared memory but its carve-out.

    See `compute_stage_count_or_override` in gemm/collective/builders/sm90_gmma_builder.inl.
    """
    if config.stages or isinstance(config.carveout, str) or config.written_epilogue == "auto":
        return None
    if config.store != "tma" or config.main_loop in ("tma", "cpasync"):
        return None
    staging = config.output.staging_bytes()
    stages = (config.smem_limit_bytes - config.carveout) // config.stage_bytes
    needed = stages * config.stage_bytes + staging
    if needed > config.smem_limit_bytes and config.carveout + _SLACK_BYTES < staging:
        return (
            f"{stages} automatic stages and the TMA epilogue need {needed:,} bytes of shared "
            f"memory; {config.arch_tag} has {config.smem_limit_bytes:,}. Use "
            f"StageCountAutoCarveout<sizeof(typename CollectiveEpilogue::SharedStorage)>"
        )
    return None
