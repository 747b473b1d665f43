"""The `cutlass3x` family: the kernels of CUTLASS's `CollectiveBuilder`s."""

from collections.abc import Hashable, Mapping
from typing import Any

from tiletune.space.check.checker import Checker
from tiletune.space.config import Value
from tiletune.space.dtypes import DTYPES
from tiletune.space.families.cutlass3x import arguments, cost, names
from tiletune.space.families.cutlass3x.axes import search_axes
from tiletune.space.families.cutlass3x.config import Cutlass3xConfig
from tiletune.space.families.cutlass3x.moves import moves
from tiletune.space.families.cutlass3x.parsing import parse_keys, parse_written
from tiletune.space.families.cutlass3x.rules import RULES, WRITTEN_RULES
from tiletune.space.family import Axes, Family
from tiletune.space.problem import LAYOUT_NAMES, Problem
from tiletune.space.target import Hardware, Target


class Cutlass3x(Family[Cutlass3xConfig]):
    config_type = Cutlass3xConfig
    rules = RULES
    template = "cutlass3x/file.cu.j2"
    arch_specific = True
    in_halves = True
    kernels_per_file = 8
    build_memory_bytes = 11 << 30
    build_s = 14

    @property
    def checker(self) -> Checker:
        return Checker(
            parse_written,
            WRITTEN_RULES,
            moves,
            templates=arguments.TEMPLATES,
            read_types=arguments.read_types,
            read_name=names.read_name,
        )

    def given(self, problem: Problem) -> dict[str, Value]:
        dtype = DTYPES[problem.dtype]
        return {
            "problem": problem.kind,
            "dtype_a": dtype.storage,
            "dtype_b": dtype.storage,
            "dtype_c": dtype.output,
            "dtype_acc": dtype.accumulator,
            "layout_a": LAYOUT_NAMES[problem.layout[0]],
            "layout_b": LAYOUT_NAMES[problem.layout[1]],
            "layout_c": "row",
            "has_bias": problem.bias,
            "has_source": problem.beta != 0,
            "has_scales": problem.scales is not None,
            "fast_accum": problem.fast_accum,
        }

    def axes(self, problem: Problem, target: Target) -> Axes:
        return search_axes(problem, target)

    def predict_us(self, config: Cutlass3xConfig, problem: Problem, hardware: Hardware) -> float:
        return cost.predict_us(config, problem, hardware)

    def guess_launch(
        self, config: Cutlass3xConfig, problem: Problem, hardware: Hardware
    ) -> dict[str, Value]:
        return cost.guess_launch(config, problem, hardware)

    def similarity_key(self, config: Cutlass3xConfig) -> Hashable:
        return config.output_tile, config.tile_scheduler

    def batching_key(self, config: Cutlass3xConfig) -> tuple[Any, ...]:
        """Sort by types and then by tile, which decide most of CuTe's layouts."""
        outputs = config.dtype_c, config.fuses, config.has_source
        tile = config.tile_n, config.tile_m, config.main_loop
        rest = config.store, config.exchange, config.tile_k, config.cluster_m, config.cluster_n
        return (
            config.dtype_a,
            config.operands[0].k_major + config.operands[1].k_major,
            *outputs,
            *tile,
            *rest,
        )

    def parse(self, keys: Mapping[str, object]) -> tuple[Cutlass3xConfig, Target]:
        return parse_keys(keys)
