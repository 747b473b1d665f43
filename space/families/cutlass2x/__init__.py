"""The `cutlass2x` family: CUTLASS's GemmUniversal, GemmGrouped and Trmm kernels."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from tiletune.errors import TiletuneError
from tiletune.space.check.checker import Checker
from tiletune.space.config import Value
from tiletune.space.dtypes import DTYPES
from tiletune.space.families.cutlass2x import arguments, cost, names
from tiletune.space.families.cutlass2x.axes import search_axes, usual_op_class
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig
from tiletune.space.families.cutlass2x.moves import gpu_note, moves
from tiletune.space.families.cutlass2x.parsing import OP_CLASSES, parse_keys, parse_written
from tiletune.space.families.cutlass2x.rules import RULES, WRITTEN_RULES
from tiletune.space.family import Axes, Family
from tiletune.space.problem import LAYOUT_NAMES, Problem
from tiletune.space.target import Hardware, Target


@dataclass(frozen=True)
class Cutlass2x(Family[Cutlass2xConfig]):
    """CUTLASS 2.x kernels of one operator class. Each class has its own axes."""

    op_class: str = "tensorop"

    config_type = Cutlass2xConfig
    rules = RULES
    template = "cutlass2x/file.cu.j2"
    kernels_per_file = 12
    build_memory_bytes = 3 << 29

    @property
    def variants(self) -> Sequence[Axes]:
        return [{"op_class": (name,)} for name in OP_CLASSES]

    def variant(self, problem: Problem, target: Target, narrowed: Axes) -> "Cutlass2x":
        """Return the instance for the operator class that was asked for, or for the usual one."""
        classes = narrowed.get("op_class") or (usual_op_class(problem, target),)
        if len(classes) > 1:
            raise TiletuneError(
                f"op_class has {len(classes)} values; each class has its own axes, so tune one "
                f"at a time"
            )
        return Cutlass2x(str(classes[0]))

    @property
    def checker(self) -> Checker:
        return Checker(
            parse_written,
            WRITTEN_RULES,
            moves,
            gpu_note,
            templates=arguments.TEMPLATES,
            read_types=arguments.read_types,
            read_aliases=arguments.read_aliases,
            read_name=names.read_name,
        )

    def given(self, problem: Problem) -> dict[str, Value]:
        dtype = DTYPES[problem.dtype]
        split = dtype.real == "f32" and self.op_class == "tensorop"
        return {
            "problem": problem.kind,
            "dtype_a": dtype.storage,
            "dtype_b": dtype.storage,
            "dtype_c": dtype.output,
            "dtype_acc": dtype.accumulator,
            "math": "3xtf32" if split else "fast_accum" if problem.fast_accum else "plain",
            "layout_a": LAYOUT_NAMES[problem.layout[0]],
            "layout_b": LAYOUT_NAMES[problem.layout[1]],
            "layout_c": "row",
            "side": problem.side,
            "fill": problem.fill,
            "diag": problem.diag,
            "conj": problem.conj,
            "has_scales": problem.scales is not None,
        }

    def axes(self, problem: Problem, target: Target) -> Axes:
        return search_axes(self.op_class, problem, target)

    def predict_us(self, config: Cutlass2xConfig, problem: Problem, hardware: Hardware) -> float:
        return cost.predict_us(config, problem, hardware)

    def guess_launch(
        self, config: Cutlass2xConfig, problem: Problem, hardware: Hardware
    ) -> dict[str, Value]:
        return cost.guess_launch(config, problem, hardware)

    def similarity_key(self, config: Cutlass2xConfig) -> Hashable:
        return config.output_tile, config.stream_k

    def parse(self, keys: Mapping[str, object]) -> tuple[Cutlass2xConfig, Target]:
        return parse_keys(keys)
