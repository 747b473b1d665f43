"""What an `mma` kernel needs, from the PTX ISA and from how its parts fit together."""

from tiletune.space.families.mma.config import CHUNK_BYTES
from tiletune.space.families.mma.config import MmaConfig as Config
from tiletune.space.families.moe.rules import experts_can_be_sorted, only_few_slots_go_unsorted
from tiletune.space.families.packed_stages import scales_are_whole_copies
from tiletune.space.problem import Problem
from tiletune.space.rules import (
    every_split_has_work,
    fits_shared_memory,
    groups_are_experts,
    is_power_of_two,
    problem_rule,
    rule,
)
from tiletune.space.target import Target

SERVED_TYPES = ("bf16", "f16")
MOST_STAGES, MOST_SPLITS = 16, 16


@rule
def needs_ampere(config: Config, target: Target) -> str | None:
    """cp.async and bf16 came with sm80."""
    if min(target.capability, target.timed_on or target.capability) < 80:
        return "cp.async needs sm80 or later, as the target and as the GPU that times it"
    return None


@rule
def type_is_served(config: Config, target: Target) -> str | None:
    """The instruction takes 16-bit operands."""
    if config.dtype not in SERVED_TYPES:
        return f"serves {' and '.join(SERVED_TYPES)}, not {config.dtype}"
    return None


@rule
def weights_are_on_the_m_side(config: Config, target: Target) -> str | None:
    """Codes are packed for that side, and there a thread holds an output's gate and its up."""
    if (config.packed or config.problem == "moe") and not config.exchange:
        return "4-bit weights and expert layers need exchange"
    return None


@rule
def scales_have_a_place(config: Config, target: Target) -> str | None:
    """A scale goes on the widened weights, in their type, or on the f32 sums of its group."""
    if config.scale_sums and not config.packed:
        return "scale_sums is for 4-bit weights"
    if config.weight_format == "mxfp4" and config.dtype == "f16" and not config.scale_sums:
        return "f16 lacks the range of mxfp4's scales; use scale_sums"
    return None


@rule
def warps_form_a_grid(config: Config, target: Target) -> str | None:
    """The warps that are not side by side along n or k lie along m."""
    if not is_power_of_two(config.warps) or config.warps > 16:
        return f"warps is {config.warps}; it must be 1, 2, 4, 8 or 16"
    if config.warps % (config.warps_n * config.warps_k):
        return f"warps_n times warps_k must divide the {config.warps} warps"
    return None


@rule
def warps_share_the_rows(config: Config, target: Target) -> str | None:
    """An instruction takes 16 rows, and the threads share the rows' scales evenly."""
    least = 16 * config.warps_m
    if not is_power_of_two(config.tile_m) or not least <= config.tile_m <= 256:
        return f"tile_m is {config.tile_m}; it must be a power of two from {least} to 256"
    return None


@rule
def warps_share_the_columns(config: Config, target: Target) -> str | None:
    """An instruction takes 8 columns."""
    if config.tile_n % (8 * config.warps_n):
        return f"tile_n is {config.tile_n}; it must be a multiple of {8 * config.warps_n}"
    return None


@rule
def warps_share_the_depth(config: Config, target: Target) -> str | None:
    """A warp takes two steps of 16 at least from a stage, and one pass copies whole rows."""
    least, most = 32 * config.warps_k, config.threads * CHUNK_BYTES // 2
    if not is_power_of_two(config.tile_k) or not least <= config.tile_k <= most:
        return f"tile_k is {config.tile_k}; it must be a power of two from {least} to {most}"
    return None


@rule
def fits_registers(config: Config, target: Target) -> str | None:
    """Nothing in the main loop may be spilled."""
    if config.registers > config.register_limit:
        return (
            f"a thread needs about {config.registers} registers and has {config.register_limit}; "
            f"use a smaller tile"
        )
    return None


@rule
def stages_form_a_ring(config: Config, target: Target) -> str | None:
    """One stage is read while another is loaded."""
    if not 2 <= config.stages <= MOST_STAGES:
        return f"stages is {config.stages}; use 2 to {MOST_STAGES}"
    return None


@rule
def split_k_applies(config: Config, target: Target) -> str | None:
    """Each part of each tile has its place in the workspace, so the host must know the tiles."""
    if config.split_k > 1 and (config.problem != "gemm" or config.split_k > MOST_SPLITS):
        return f"split_k is {config.split_k}; only a gemm splits, {MOST_SPLITS} ways at most"
    return None


@problem_rule
def operands_are_k_major(config: Config, problem: Problem) -> str | None:
    """Both operands are copied and read as rows along k."""
    if problem.layout != "rc":
        return f"needs k contiguous in both operands, which is layout rc, not {problem.layout}"
    return None


@problem_rule
def rows_are_whole_chunks(config: Config, problem: Problem) -> str | None:
    """A copy takes 16 bytes of a row. In a layer, n is the second product's k."""
    if problem.k % 8:
        return f"k is {problem.k}; it must be a multiple of 8"
    if problem.n % 8 and problem.kind == "moe":
        return f"the width is {problem.n}; it must be a multiple of 8"
    return None


@problem_rule
def layer_can_be_routed(config: Config, problem: Problem) -> str | None:
    """An expert layer routes its tokens as the `moe` family's do. A product has none to route."""
    if problem.kind != "moe":
        return None if config.sort else "sort=0 is for expert layers"
    routing = (experts_can_be_sorted, only_few_slots_go_unsorted)
    return next(filter(None, (each.check(config, problem) for each in routing)), None)


RULES = (
    needs_ampere,
    type_is_served,
    weights_are_on_the_m_side,
    scales_have_a_place,
    warps_form_a_grid,
    warps_share_the_rows,
    warps_share_the_columns,
    warps_share_the_depth,
    fits_registers,
    stages_form_a_ring,
    fits_shared_memory,
    split_k_applies,
    groups_are_experts,
    operands_are_k_major,
    rows_are_whole_chunks,
    scales_are_whole_copies,
    every_split_has_work,
    layer_can_be_routed,
)
