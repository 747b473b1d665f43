"""The values that a search tries."""

from tiletune.space.dtypes import DTYPES
from tiletune.space.families.cutlass3x.config import SCHEDULES, TILE_SCHEDULERS
from tiletune.space.families.cutlass3x.rules.problems import SWIZZLES
from tiletune.space.family import Axes
from tiletune.space.problem import Problem
from tiletune.space.target import Target
from tiletune.space.workload import alignments


def search_axes(problem: Problem, target: Target) -> Axes:
    size, gemm = DTYPES[problem.dtype].size, problem.kind == "gemm"
    left, right, output = alignments(problem)
    schedules = tuple(
        name
        for name in SCHEDULES.get(target.arch, SCHEDULES["sm90"])
        if name not in ("auto", "cpasync")
    )
    # cp.async is for the rows that TMA cannot copy, and has no use for a cluster.
    by_threads = gemm and target.arch == "sm90" and min(left, right) * size < 16
    alone = by_threads or target.arch == "sm120"
    line = 128 // size
    return {
        "arch_tag": (target.arch,),
        "align_a": (left,),
        "align_b": (right,),
        "align_c": (output,),
        "exchange": (False, True),
        "schedule": ("cpasync",) if by_threads else schedules,
        "epilogue": ("tma", "nosmem"),
        "tile_scheduler": TILE_SCHEDULERS if gemm else ("default",),
        "tile_m": (64, 128, 256),
        # The widths that wgmma has without CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED.
        "tile_n": (8, 16, 32, 64, 96, 128, 192, 256),
        "tile_k": (line // 2, line) if target.arch == "sm120" else (line, 2 * line),
        "cluster_m": (1,) if alone else (1, 2, 4),
        "cluster_n": (1,) if alone else (1, 2),
        "cluster_k": (1,),
        "stages": (0, 4, 8),
        "raster_order": (0, 1, 2) if gemm else (1, 2),
        "swizzle": SWIZZLES if gemm else (1,),  # CUTLASS swizzles only groups that the host knows
        "split_k": (1, 2, 3, 4, 8) if gemm else (1,),
    }
