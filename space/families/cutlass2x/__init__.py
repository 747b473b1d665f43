"""The `cutlass2x` family: CUTLASS's GemmUniversal, GemmGrouped and Trmm kernels."""

from collections.abc import Hashable, Mapping

from tiletune.space.config import Value
from tiletune.space.dtypes import DTYPES
from tiletune.space.families.cutlass2x import cost
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig, arch_tag
from tiletune.space.families.cutlass2x.instructions import instructions
from tiletune.space.families.cutlass2x.parsing import parse_keys
from tiletune.space.families.cutlass2x.rules import RULES
from tiletune.space.family import Axes, Family
from tiletune.space.problem import LAYOUT_NAMES, Problem
from tiletune.space.target import Hardware, Target
from tiletune.space.workload import alignments


class Cutlass2x(Family[Cutlass2xConfig]):
    config_type = Cutlass2xConfig
    rules = RULES
    template = "cutlass2x/file.cu.j2"
    kernels_per_file = 12
    build_memory_bytes = 3 << 29

    def given(self, problem: Problem) -> dict[str, Value]:
        dtype = DTYPES[problem.dtype]
        return {
            "problem": problem.kind,
            "dtype_a": dtype.storage,
            "dtype_b": dtype.storage,
            "dtype_c": dtype.output,
            "dtype_acc": dtype.accumulator,
            "math": "3xtf32" if problem.dtype == "f32" else "plain",
            "layout_a": LAYOUT_NAMES[problem.layout[0]],
            "layout_b": LAYOUT_NAMES[problem.layout[1]],
            "layout_c": "row",
            "side": problem.side,
            "fill": problem.fill,
            "diag": problem.diag,
        }

    def axes(self, problem: Problem, target: Target) -> Axes:
        dtype = DTYPES[problem.dtype]
        left, right, output = alignments(problem)
        if problem.kind == "trmm":  # A is masked element by element
            left, right = 1, left if problem.side == "right" else right
        if dtype.size == 8:
            left = right = output = 1
        # With no instruction at all, the rule that says so needs a row to reject.
        shapes = instructions(dtype.storage, target.capability) or [(16, 8, 8)]
        gemm, grouped = problem.kind == "gemm", problem.kind == "grouped"
        return {
            "op_class": ("tensorop",),
            "arch_tag": (arch_tag(target),),
            "align_a": (left,),
            "align_b": (right,),
            "align_c": (output,),
            "instruction_m": tuple(sorted({m for m, _, _ in shapes})),
            "instruction_n": tuple(sorted({n for _, n, _ in shapes})),
            "instruction_k": tuple(sorted({k for _, _, k in shapes})),
            "exchange": (False,) if problem.kind == "trmm" else (False, True),
            "tile_k": (16, 32, 64),
            "warp_k": (16, 32, 64),
            "tile_m": (16, 32, 64, 128, 256),
            "warp_m": (16, 32, 64, 128),
            "tile_n": (16, 32, 64, 128, 256),
            "warp_n": (16, 32, 64, 128),
            "stages": (2, 3, 4, 5, 6, 8, 10),
            "stream_k": (False, True) if gemm else (False,),
            "swizzle": (1,) if grouped else (1, 2, 4, 8),
            "split_k": (1, 2, 3, 4, 6, 8, 16) if gemm else (1,),
            "grid_waves": (1, 2, 8) if grouped else (1,),
        }

    def predict_us(self, config: Cutlass2xConfig, problem: Problem, hardware: Hardware) -> float:
        return cost.predict_us(config, problem, hardware)

    def guess_launch(
        self, config: Cutlass2xConfig, problem: Problem, hardware: Hardware
    ) -> dict[str, Value]:
        return cost.guess_launch(config, problem, hardware)

    def niche(self, config: Cutlass2xConfig) -> Hashable:
        return config.output_tile, config.stream_k

    def parse(self, keys: Mapping[str, object]) -> tuple[Cutlass2xConfig, Target]:
        return parse_keys(keys)
