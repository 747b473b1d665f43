"""The `wgmma` family: our own persistent, warp-specialised kernels for Hopper."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tiletune.space.config import Value
from tiletune.space.cost import ceil_div
from tiletune.space.dtypes import DTYPES
from tiletune.space.families import packed_stages
from tiletune.space.families.wgmma.config import (
    LINE_BYTES,
    L2Hint,
    Persistence,
    WgmmaConfig,
)
from tiletune.space.families.wgmma.rules import RULES
from tiletune.space.family import FIRST_FEATURES, Axes, Family
from tiletune.space.keys import Keys
from tiletune.space.problem import LAYOUT_NAMES, OUT_DTYPES, PRODUCT_KINDS, Problem
from tiletune.space.target import Hardware, Target, find_target
from tiletune.space.workload import alignments, reaches_power_cap, row_range


class Wgmma(Family[WgmmaConfig]):
    config_type = WgmmaConfig
    rules = RULES
    features = FIRST_FEATURES | {
        *packed_stages.FEATURES,
        "block_scales",
        "row_tensor_scales",
        "tensor_row_scales",
        "f16_output",
    }
    template = "wgmma/kernel.cu.j2"
    launcher = "wgmma/launcher.cu.j2"
    build_s = 0.5
    model_error = 0.045

    def given(self, problem: Problem) -> dict[str, Value]:
        left, right = problem.factor_layouts
        return {
            "problem": problem.kind,
            "dtype": problem.dtype,
            "layout_a": LAYOUT_NAMES[left],
            "layout_b": LAYOUT_NAMES[right],
            "side": problem.side,
            "fill": problem.fill,
            "diag": problem.diag,
            "has_bias": problem.bias,
            "has_source": problem.beta != 0,
            "has_scales": problem.scales not in (None, "block"),
            "fast_accum": problem.fast_accum,
            "block_scales": problem.scales == "block",
            "out_dtype": problem.out_dtype,
            "weight_format": problem.weight_format,
            "in_layer": False,
            "activation": None,
            "gathers": False,
            "quantizes": False,
            "combines": False,
        }

    def axes(self, problem: Problem, target: Target) -> Axes:
        line = LINE_BYTES // DTYPES[problem.dtype].size
        gemm, grouped = problem.kind == "gemm", problem.kind == "grouped"
        # A deeper stage than two lines gained about 1% at most; but codes need four to fill one.
        lines = (1, 2, 4) if problem.weight_format else (1, 2)
        return {
            "exchange": (False, True),
            "pingpong": (False, True),
            "consumers": (1, 2, 3),
            "tile_m": (64, 128, 192, 256),
            "tile_n": tuple(range(8, 257, 8)),
            "tile_k": tuple(count * line for count in lines),
            "cluster_m": (1, 2, 4),
            "cluster_n": (1, 2, 4),
            "width_step": (0, 16, 32) if grouped else (0,),
            "staged_store": (False, True),
            "split_k": (1, 2, 3, 4) if gemm else (1,),
            # Experts' kernels gain nothing from fewer, and a slow twin would hide a fast kernel.
            # At about 256 rows an expert, a fifth stage is worth about 4%.
            "stages": (0,) if grouped else (0, 4),
            "raster": (8, 2, 4, 16, 32),
            "l2_hint": (0, 1, L2Hint.READ_ONCE.value) if grouped else (0, 1),
            "persistent": (1, 0, Persistence.DYNAMIC.value) if grouped else (1, 0),
            # A kernel that overlaps its own next copy flatters itself, so it is timed without.
            "dependent_launch": (0,),
        }

    def stand_in(self, problem: Problem) -> Problem:
        """The rules see m only where it decides an operand's alignment."""
        if problem.kind == "trmm" or problem.sizes:
            return problem
        one_row = replace(problem, m=1)
        return one_row if alignments(one_row) == alignments(problem) else problem

    def predict_us(self, config: WgmmaConfig, problem: Problem, hardware: Hardware) -> float:
        return self.predict_all_us([config], problem, hardware)[0]

    def predict_all_us(
        self, configs: Sequence[WgmmaConfig], problem: Problem, hardware: Hardware
    ) -> list[float]:
        from tiletune.space.families.wgmma import cost  # `tune check` starts without NumPy

        times_us: list[float] = cost.predict_us(cost.columns(configs), problem, hardware).tolist()
        return times_us

    def ranks_well(self, problem: Problem) -> bool:
        fitted = problem.scales != "block" and not problem.weight_format
        return fitted and not reaches_power_cap(problem)

    def guess_launch(
        self, config: WgmmaConfig, problem: Problem, hardware: Hardware
    ) -> dict[str, Value]:
        """Weights that hardly more than one row of tiles reads should leave the L2 first.

        In round-robin order, tiles that share an operand go to neighbouring multiprocessors, whose
        requests the GPU merges. The dynamic scheduler parts them, unless they are a cluster.
        """
        rows, span = problem.m / (problem.groups or 1), config.output_tile[0]
        if problem.kind == "grouped":
            dynamic = config.sharers > 1 or rows <= span / 2
            order = Persistence.DYNAMIC if dynamic else Persistence.ROUND_ROBIN
            return {
                "l2_hint": L2Hint.READ_ONCE.value,
                "persistent": order.value,
            }
        return {"l2_hint": int(problem.kind == "gemm" and rows <= max(128, min(256, 2 * span)))}

    def launch_effect(self, config: WgmmaConfig, problem: Problem, hardware: Hardware) -> Hashable:
        """A band is no higher than the matrix, and a single wave has nothing to persist for."""
        if problem.kind == "trmm":
            return config
        rows, columns = config.output_tile
        fewest, most = row_range(problem)
        down = ceil_div(most, rows)
        blocks = problem.batch * down * ceil_div(problem.n, columns) * config.sharers
        one_wave = config.split_k > 1 or (problem.kind == "gemm" and blocks <= hardware.sms)
        persistent = one_wave or config.persistent
        hint = config.l2_hint
        if problem.has_experts and hint == L2Hint.READ_ONCE.value and not fewest <= rows < most:
            hint = int(most <= rows)  # it marks all weights, or none
        return min(config.raster, down), hint, persistent, config.dependent_launch

    def similarity_key(self, config: WgmmaConfig) -> Hashable:
        return config.exchange, config.tile_m, config.split_k, config.pingpong, config.sharers > 1

    def parse(self, keys: Mapping[str, object]) -> tuple[WgmmaConfig, Target]:
        read = Keys(keys)
        target = find_target(read.text("arch", "sm90"))
        problem = read.choice("problem", PRODUCT_KINDS, "gemm")
        dtype = DTYPES[read.choice("dtype", DTYPES, "bf16")]
        triangle = read.triangle(problem)
        tile = read.shape("tile", (128, 128, LINE_BYTES // dtype.size))
        block_scales, weights = read.flag("block_scales"), read.weight_format()
        output = read.choice(
            "out_dtype", OUT_DTYPES if dtype.is_fp8 else [dtype.output], dtype.output
        )
        values: dict[str, Any] = {
            "problem": problem,
            "dtype": dtype.name,
            "layout_a": read.choice("layout_a", LAYOUT_NAMES.values(), "row"),
            "layout_b": read.choice("layout_b", LAYOUT_NAMES.values(), "col"),
            **triangle,
            **tile,
            **{key: read.flag(key) for key in ("has_bias", "has_source", "fast_accum", "pingpong")},
            "has_scales": read.flag("has_scales", dtype.size == 1 and not block_scales),
            "block_scales": block_scales,
            "out_dtype": None if output == dtype.output else output,
            "exchange": read.flag("exchange", triangle["side"] == "right" or weights is not None),
            "weight_format": weights,
            "staged_store": read.flag("staged_store"),
            "consumers": read.number("consumers", 1 if tile["tile_m"] == 64 else 2),
            "persistent": read.number("persistent", 1, least=0, most=Persistence.DYNAMIC.value),
            "l2_hint": read.number("l2_hint", 0, least=0, most=L2Hint.READ_ONCE.value),
            "raster": read.number("raster", 8),
            **{key: read.number(key, 1) for key in ("cluster_m", "cluster_n", "split_k")},
            **{
                key: read.number(key, 0, least=0)
                for key in ("stages", "width_step", "dependent_launch")
            },
        }
        read.refuse_unread()
        return WgmmaConfig(**values), target
