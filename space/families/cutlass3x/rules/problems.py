"""Whether a kernel and its launch suit one problem."""

from tiletune.space.cost import ceil_div
from tiletune.space.elements import FP8
from tiletune.space.families.cutlass3x.config import RASTER_ORDERS
from tiletune.space.families.cutlass3x.config import Cutlass3xConfig as Config
from tiletune.space.problem import Problem
from tiletune.space.rules import problem_rule
from tiletune.space.target import GRID_LIMIT
from tiletune.space.workload import alignments

SWIZZLES = (1, 2, 4, 8)


@problem_rule
def precision_is_kept(config: Config, problem: Problem) -> str | None:
    """TMA rounds f32 to tf32 as it copies, and only the `*_fp8.hpp` main loops promote sums."""
    if problem.dtype == "f32":
        return "these builders multiply f32 data as tf32; use the type tf32, or another family"
    if problem.dtype == "tf32" and config.main_loop == "cpasync":
        return "without TMA, f32 is truncated to tf32 and not rounded, which doubles the error"
    slow_sums = config.dtype_a in FP8 and not problem.fast_accum
    if slow_sums and config.arch_tag == "sm90" and not config.promotes:
        return (
            "fp8 sums keep about 14 bits unless TMA loads both operands along k; allow fast_accum"
        )
    return None


@problem_rule
def rows_are_aligned(config: Config, problem: Problem) -> str | None:
    """An access may not straddle the end of a row (each collective's `can_implement`)."""
    for key, widest in zip(("align_a", "align_b", "align_c"), alignments(problem), strict=True):
        if widest % (align := getattr(config, key)):
            return f"{key} is {align}, and the problem's rows allow {widest}"
    return None


@problem_rule
def grid_can_launch(config: Config, problem: Problem) -> str | None:
    """All but sm90's persistent kernels, and grouped ones, ask for a block for each tile."""
    persistent = config.arch_tag == "sm90" and config.main_loop in ("pingpong", "cooperative")
    if persistent or problem.kind != "gemm":
        return None
    across = ceil_div(problem.m if config.transposed else problem.n, config.tile_n)
    if (most := max(across, problem.batch)) > GRID_LIMIT:
        return f"the grid would have {most:,} blocks along y or z; the limit is {GRID_LIMIT:,}"
    return None


@problem_rule
def launch_suits_the_scheduler(config: Config, problem: Problem) -> str | None:
    """The arguments of gemm/kernel/tile_scheduler_params.h."""
    if config.raster_order >= len(RASTER_ORDERS):
        named = ", ".join(f"{value} ({name})" for value, name in enumerate(RASTER_ORDERS))
        return f"raster_order is {config.raster_order}; use one of {named}"
    if config.swizzle not in SWIZZLES:
        return f"swizzle is {config.swizzle}; use one of {', '.join(map(str, SWIZZLES))}"
    if config.split_k > 1 and config.tile_scheduler != "stream_k":
        return f"split_k is {config.split_k}; only tile_scheduler=stream_k can split k"
    one_block_a_tile = config.main_loop in ("tma", "cpasync")
    if one_block_a_tile and (config.raster_order or config.swizzle > 1):
        return (
            f"the {config.main_loop} schedule leaves the order of tiles to the GPU; use "
            f"raster_order=0 and swizzle=1"
        )
    return None
