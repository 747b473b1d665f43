"""The values that a search tries, for each operator class."""

from tiletune.space.dtypes import DTYPES
from tiletune.space.families.cutlass2x.instructions import instructions
from tiletune.space.family import Axes
from tiletune.space.problem import Problem
from tiletune.space.target import Target
from tiletune.space.workload import alignments


def usual_op_class(problem: Problem, target: Target) -> str:
    """Choose tensor cores, except for the types and layouts that they lack."""
    if problem.dtype == "s8" and target.capability < 75:
        return "simt"
    if problem.dtype == "s8" and problem.layout != "rc":
        return "wmma"
    wide = DTYPES[problem.dtype].real in ("f32", "f64")
    return "simt" if wide and target.capability < 80 else "tensorop"


def _arch_tag(core: str, dtype: str, target: Target) -> str:
    """Choose the ArchTag. Later GPUs use Sm80, unless the type needs a newer instruction."""
    if target.capability < 80:
        return "sm50" if DTYPES[dtype].is_complex and core == "simt" else target.arch
    return f"sm{max([80, *instructions(core, dtype, target.capability).values()])}"


def search_axes(op_class: str, problem: Problem, target: Target) -> Axes:
    dtype, simt = DTYPES[problem.dtype], op_class == "simt"
    left, right, output = alignments(problem)
    if problem.kind == "trmm":  # A is masked element by element
        left, right = 1, left if problem.side == "right" else right
    if dtype.size >= 8 or simt:
        left = right = output = 1
    core = op_class if op_class != "tensorop" else "volta" if target.arch == "sm70" else "mma"
    # With no instruction at all, the rule that says so needs a row to reject.
    shapes = [*instructions(core, dtype.storage, target.capability)] or [(16, 8, 8)]
    least = 4 if simt else 8 if dtype.is_complex else 16
    depths = tuple(least * times for times in ((2, 4, 8) if dtype.size == 1 else (1, 2, 4)))
    warps = (8, 16, 32, 64) if simt or dtype.is_complex else (16, 32, 64, 128)
    stages = {"simt": (2, 3, 4, 5), "wmma": (1, 2), "volta": (2,), "mma": (2, 3, 4, 5, 6, 8, 10)}
    gemm, grouped = problem.kind == "gemm", problem.kind == "grouped"
    return {
        "op_class": (op_class,),
        "arch_tag": (_arch_tag(core, dtype.storage, target),),
        "align_a": (left,),
        "align_b": (right,),
        "align_c": (output,),
        "instruction_m": tuple(sorted({m for m, _, _ in shapes})),
        "instruction_n": tuple(sorted({n for _, n, _ in shapes})),
        "instruction_k": tuple(sorted({k for _, _, k in shapes})),
        "exchange": (False, True) if core == "mma" and problem.kind != "trmm" else (False,),
        "tile_k": depths,
        "warp_k": depths,
        "tile_m": (16, 32, 64, 128, 256),
        "warp_m": warps,
        "tile_n": (16, 32, 64, 128, 256),
        "warp_n": warps,
        "stages": stages[core],
        "stream_k": (False, True) if gemm and core == "mma" else (False,),
        "swizzle": (1,) if grouped else (1, 2, 4, 8),
        "split_k": (1, 2, 3, 4, 6, 8, 16) if gemm else (1,),
        "grid_waves": (1, 2, 8) if grouped else (1,),
    }
