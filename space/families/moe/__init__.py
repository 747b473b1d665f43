"""The `moe` family: a whole expert layer for Hopper, around two `wgmma` products."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from tiletune.space.config import Value
from tiletune.space.families import packed_stages
from tiletune.space.families.moe.config import SCHEDULES, TOKEN_TILES, MoeConfig
from tiletune.space.families.moe.from_products import suggestions
from tiletune.space.families.moe.rules import MOST_UNSORTED_SLOTS, RULES
from tiletune.space.families.wgmma.config import L2Hint, Persistence
from tiletune.space.family import Axes, Family, Timed
from tiletune.space.keys import Keys
from tiletune.space.problem import LAYER_DTYPES, LAYER_SCALES, OUT_DTYPES, Problem
from tiletune.space.target import Hardware, Target, find_target
from tiletune.space.tensors import ACTIVATIONS
from tiletune.space.workload import row_range


class Moe(Family[MoeConfig]):
    config_type = MoeConfig
    rules = RULES
    kinds = ("moe",)
    features = frozenset(
        {"bias", "fast_accum", "f16_output", *ACTIVATIONS, *packed_stages.FEATURES}
        | {f"{scales}_scales" for scales in LAYER_SCALES}
    )
    template = "moe/layer.cu.j2"
    launcher = "moe/launcher.cu.j2"
    build_s = 0.95
    model_error = 0.05

    def given(self, problem: Problem) -> dict[str, Value]:
        return {
            "problem": problem.kind,
            "dtype": problem.dtype,
            "out_dtype": problem.out_dtype,
            "has_bias": problem.bias,
            "has_scales": problem.scales not in (None, "block"),
            "block_scales": problem.scales == "block",
            "fast_accum": problem.fast_accum,
            "activation": problem.activation,
            "weight_format": problem.weight_format,
        }

    def axes(self, problem: Problem, target: Target) -> Axes:
        return {
            "fused_quantize": (False, True) if problem.scales == "block" else (False,),
            "fused_combine": (False, True),
            "gather": (True, False),
            "tile_n": TOKEN_TILES,
            "cluster_m": (1, 2),
            "up_tile_m": (64, 128, 192, 256),
            "up_schedule": tuple(SCHEDULES),
            "down_tile_m": (64, 128, 192, 256),
            "down_schedule": tuple(SCHEDULES),
            "staged_store": (False, True),
            "raster": (8, 2, 32),
            "l2_hint": (L2Hint.READ_ONCE.value, L2Hint.NONE.value),
            "persistent": (Persistence.ROUND_ROBIN.value, Persistence.DYNAMIC.value),
            "dependent_launch": (1, 0),
            "sort": (1, 0),
        }

    def predict_us(self, config: MoeConfig, problem: Problem, hardware: Hardware) -> float:
        return self.predict_all_us([config], problem, hardware)[0]

    def predict_all_us(
        self, configs: Sequence[MoeConfig], problem: Problem, hardware: Hardware
    ) -> list[float]:
        from tiletune.space.families.moe import cost  # `tune check` starts without NumPy

        return cost.predict_us(configs, problem, hardware)

    def guess_launch(
        self, config: MoeConfig, problem: Problem, hardware: Hardware
    ) -> dict[str, Value]:
        """The order of tiles is chosen as for `wgmma`. One token has nothing to sort."""
        slots = problem.m * problem.fusion.top_k
        dynamic = config.cluster_m > 1 or slots / (problem.groups or 1) <= config.tile_n / 2
        unsorted = config.fused_combine or (problem.m == 1 and slots <= MOST_UNSORTED_SLOTS)
        order = Persistence.DYNAMIC if dynamic and not unsorted else Persistence.ROUND_ROBIN
        return {"persistent": order.value, "sort": int(not unsorted)}

    def suggest(self, problem: Problem, timed: Timed) -> Iterable[Mapping[str, Value]]:
        return suggestions(problem, timed)

    def launch_effect(self, config: MoeConfig, problem: Problem, hardware: Hardware) -> Hashable:
        """A band is no higher than an expert's tiles."""
        down = -(-row_range(problem)[1] // config.tile_n)
        return min(config.raster, down), *config.launch_options[1:-1], config.sorts

    def similarity_key(self, config: MoeConfig) -> Hashable:
        fusions = config.gather, config.fused_quantize, config.fused_combine
        return *fusions, config.up_tile_m, config.down_tile_m, config.cluster_m

    def parse(self, keys: Mapping[str, object]) -> tuple[MoeConfig, Target]:
        read = Keys(keys)
        target = find_target(read.text("arch", "sm90"))
        dtype = read.choice("dtype", LAYER_DTYPES, "bf16")
        usual = "f16" if dtype == "f16" else "bf16"
        output = read.choice("out_dtype", OUT_DTYPES if dtype == "e4m3" else [usual], usual)
        block_scales = read.flag("block_scales")
        values: dict[str, Any] = {
            "problem": read.choice("problem", ["moe"], "moe"),
            "dtype": dtype,
            "out_dtype": None if output == usual else output,
            "block_scales": block_scales,
            "has_scales": read.flag("has_scales", dtype == "e4m3" and not block_scales),
            "activation": read.choice("activation", ACTIVATIONS, ACTIVATIONS[0]),
            "weight_format": read.weight_format(),
            "gather": read.flag("gather", True),
            **{key: read.flag(key) for key in ("has_bias", "fast_accum", "staged_store")},
            **{key: read.flag(key) for key in ("fused_quantize", "fused_combine")},
            **{key: read.number(key, 64) for key in ("tile_n", "up_tile_m", "down_tile_m")},
            **{
                key: read.choice(key, SCHEDULES, "pingpong")
                for key in ("up_schedule", "down_schedule")
            },
            "cluster_m": read.number("cluster_m", 1),
            "raster": read.number("raster", 8),
            **{key: read.number(key, 1, least=0, most=2) for key in ("l2_hint", "persistent")},
            **{key: read.number(key, 1, least=0, most=1) for key in ("dependent_launch", "sort")},
        }
        read.refuse_unread()
        return MoeConfig(**values), target
