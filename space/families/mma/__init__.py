"""The `mma` family: our own kernels on cp.async, ldmatrix and mma.sync, for sm80 and later."""

from collections.abc import Hashable, Mapping
from typing import Any

from tiletune.space.config import Value
from tiletune.space.cost import ceil_div, tiling
from tiletune.space.families import packed_stages
from tiletune.space.families.mma import cost
from tiletune.space.families.mma.config import MmaConfig
from tiletune.space.families.mma.rules import RULES, SERVED_TYPES
from tiletune.space.family import Axes, Family
from tiletune.space.keys import Keys
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware, Target, find_target
from tiletune.space.tensors import ACTIVATIONS
from tiletune.space.workload import reaches_power_cap, row_range

FEW_ROWS = 16


class Mma(Family[MmaConfig]):
    config_type = MmaConfig
    rules = RULES
    kinds = ("gemm", "grouped", "moe")
    features = packed_stages.FEATURES | {"bias", "beta", *ACTIVATIONS}
    template = "mma/kernel.cu.j2"
    launcher = "mma/launcher.cu.j2"
    build_s = 0.6
    model_error = 0.15

    def leads(self, target: Target) -> bool:
        """Later targets have faster instructions than these."""
        return 80 <= target.capability < 90

    def competes(self, problem: Problem) -> bool:
        """With 4-bit weights and few rows, its small tiles fill the GPU more evenly."""
        few = problem.kind != "moe" and row_range(problem)[1] <= FEW_ROWS
        return few and problem.weight_format is not None

    def given(self, problem: Problem) -> dict[str, Value]:
        return {
            "problem": problem.kind,
            "dtype": problem.dtype,
            "weight_format": problem.weight_format,
            "has_bias": problem.bias,
            "has_source": problem.beta != 0,
            "activation": problem.activation,
        }

    def axes(self, problem: Problem, target: Target) -> Axes:
        packed, layer = problem.weight_format is not None, problem.kind == "moe"
        return {
            "exchange": (True,) if packed or layer else (False, True),
            "scale_sums": (False, True) if packed else (False,),
            "warps": (4, 8),
            "warps_n": (1, 2) if packed else (1, 2, 4),  # each of them widens the same weights
            "warps_k": (1, 2, 4),
            "tile_m": (32, 64, 128, 256),
            "tile_n": (8, 16, 32, 64, 128) if packed else (8, 16, 32, 64, 128, 256),
            "tile_k": (64, 128, 256, 512) if packed else (32, 64, 128, 256),
            "stages": (3, 4, 6),
            "split_k": (1, 2, 4, 8) if problem.kind == "gemm" else (1,),
            "raster": (8, 2, 32),
            "persistent": (1, 0),
            "sort": (1, 0) if layer else (1,),
        }

    def predict_us(self, config: MmaConfig, problem: Problem, hardware: Hardware) -> float:
        return cost.predict_us(config, problem, hardware)

    def ranks_well(self, problem: Problem) -> bool:
        return problem.kind != "moe" and not (problem.weight_format or reaches_power_cap(problem))

    def guess_launch(
        self, config: MmaConfig, problem: Problem, hardware: Hardware
    ) -> dict[str, Value]:
        """One token has nothing to sort."""
        return {"sort": int(problem.kind != "moe" or problem.m > 1)}

    def launch_effect(self, config: MmaConfig, problem: Problem, hardware: Hardware) -> Hashable:
        """A band is no higher than the matrix, and a single wave has nothing to persist for."""
        down = ceil_div(row_range(problem)[1], config.output_tile[0])
        few = problem.kind == "gemm" and tiling(problem, *config.output_tile).tiles <= hardware.sms
        return min(config.raster, down), few or config.split_k > 1 or config.persistent, config.sort

    def similarity_key(self, config: MmaConfig) -> Hashable:
        return config.exchange, config.tile_m, config.split_k, config.scale_sums

    def parse(self, keys: Mapping[str, object]) -> tuple[MmaConfig, Target]:
        read = Keys(keys)
        target = find_target(read.text("arch", "sm80"))
        problem = read.choice("problem", self.kinds, "gemm")
        weights = read.weight_format()
        layer = problem == "moe"
        values: dict[str, Any] = {
            "problem": problem,
            "dtype": read.choice("dtype", SERVED_TYPES, "bf16"),
            "weight_format": weights,
            "activation": read.choice("activation", ACTIVATIONS, ACTIVATIONS[0]) if layer else None,
            "exchange": read.flag("exchange", layer or weights is not None),
            **{key: read.flag(key) for key in ("has_bias", "has_source", "scale_sums")},
            **read.shape("tile", (128, 64, 64)),
            **{key: read.number(key, 4) for key in ("warps", "stages")},
            **{key: read.number(key, 1) for key in ("warps_n", "warps_k", "split_k")},
            "raster": read.number("raster", 8),
            **{key: read.number(key, 1, least=0, most=1) for key in ("persistent", "sort")},
        }
        read.refuse_unread()
        return MmaConfig(**values), target
