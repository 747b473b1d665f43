"""What a kernel and its launch need of the problem."""

from tiletune.space.cost import ceil_div
from tiletune.space.families.cutlass2x.config import DP4A
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig as Config
from tiletune.space.problem import Problem
from tiletune.space.rules import problem_rule
from tiletune.space.target import GRID_LIMIT
from tiletune.space.workload import alignments


@problem_rule
def rows_are_aligned(config: Config, problem: Problem) -> str | None:
    """An access may not straddle the end of a row (`can_implement` in gemm/kernel/*)."""
    a, b, c = alignments(problem)
    if problem.side == "right":
        a, b = b, a
    if a % config.align_a or b % config.align_b or c % config.align_c:
        return (
            f"align_a, align_b and align_c are {config.align_a}, {config.align_b} and "
            f"{config.align_c}; the problem's rows allow {a}, {b} and {c}"
        )
    if config.instruction == DP4A and min(a, b) < 4:  # whatever the alignments say
        return f"the 1x1x4 instruction loads 4 bytes at a time; the rows allow {a} and {b}"
    return None


@problem_rule
def keeps_precision(config: Config, problem: Problem) -> str | None:
    """Nothing may be rounded more coarsely than the problem's type implies."""
    if config.rounds_to_f16:
        return "with 2 stages CUTLASS converts f32 to f16 (default_mma.h); use 3 or more"
    if problem.scales and not problem.fast_accum and not config.multistage:
        return "with 2 stages fp8 sums stay in the tensor cores (mma_pipelined.h); use 3 or more"
    if config.split_k > 2 and not config.stream_k and config.dtype_c != config.dtype_acc:
        return (
            f"serial split-K would round to {config.dtype_c} {config.split_k} times; "
            f"use 2 slices, or stream-K, whose partial sums are {config.dtype_acc}"
        )
    return None


@problem_rule
def k_can_be_split(config: Config, problem: Problem) -> str | None:
    """GemmUniversal has one count for batches and slices (gemm/kernel/gemm_universal.h)."""
    if problem.batch > 1 and (config.split_k > 1 or config.stream_k):
        return f"a batch of {problem.batch} cannot also be split along k"
    if config.split_k > 1 and problem.k < 2 * config.split_k * config.tile_k:
        return f"k is {problem.k}, too short for {config.split_k} slices of two tiles"
    return None


@problem_rule
def grid_is_launchable(config: Config, problem: Problem) -> str | None:
    """Tiles along n and batches are a grid's y and z (threadblock_swizzle.h)."""
    if config.problem == "grouped" or config.stream_k:
        return None
    columns = problem.m if config.transposed else problem.n
    blocks = max(ceil_div(columns, config.tile_n * config.swizzle), problem.batch)
    if blocks > GRID_LIMIT:
        return f"needs {blocks:,} blocks along one side of the grid; the limit is {GRID_LIMIT:,}"
    return None
