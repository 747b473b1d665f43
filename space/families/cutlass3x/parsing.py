"""A `cutlass3x` configuration from a user's keys. What is left out gets a usual value."""

from collections.abc import Mapping
from typing import Any

from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass2x.parsing import OP_CLASSES
from tiletune.space.families.cutlass3x.config import (
    EPILOGUES,
    SCHEDULES,
    TILE_SCHEDULERS,
    Cutlass3xConfig,
    WrittenConfig,
)
from tiletune.space.keys import Keys
from tiletune.space.problem import KINDS
from tiletune.space.target import Target, find_target

ALL_SCHEDULES = tuple(dict.fromkeys(name for names in SCHEDULES.values() for name in names))


def parse_keys(given: Mapping[str, object]) -> tuple[Cutlass3xConfig, Target]:
    """The kernel alone, without what else the keys say."""
    written, target = parse_written(given)
    names = Cutlass3xConfig.names("given", "axis", "launch")
    return Cutlass3xConfig(**{name: getattr(written, name) for name in names}), target


def parse_written(given: Mapping[str, object]) -> tuple[WrittenConfig, Target]:
    keys = Keys(given)
    keys.choice("api", ["3x"], "3x")
    tag = find_target(keys.text("arch_tag", keys.text("arch", "sm90")))
    target = find_target(keys.text("arch", tag.arch))
    problem = keys.choice("problem", KINDS, "gemm")
    dtype = keys.choice("dtype", ELEMENTS, "e4m3" if tag.arch == "sm120" else "f16")
    a = ELEMENTS[keys.choice("dtype_a", ELEMENTS, dtype)]
    b = ELEMENTS[keys.choice("dtype_b", ELEMENTS, a.name)]
    c = ELEMENTS[keys.choice("dtype_c", ELEMENTS, a.output)]
    grouped = "1sm" if tag.arch == "sm100" else "cooperative"
    values: dict[str, Any] = {
        "problem": problem,
        "arch_tag": tag.arch,
        "op_class": keys.choice("op_class", OP_CLASSES, "tensorop"),
        "dtype_a": a.name,
        "dtype_b": b.name,
        "dtype_c": c.name,
        "dtype_acc": keys.choice("dtype_acc", ELEMENTS, a.accumulators[0]),
        "layout_a": keys.choice("layout_a", ["row", "col"], "row"),
        "layout_b": keys.choice("layout_b", ["row", "col"], "col"),
        "layout_c": keys.choice("layout_c", ["row", "col"], "row"),
        "schedule": keys.choice(
            "schedule", ALL_SCHEDULES, grouped if problem == "grouped" else "auto"
        ),
        "epilogue": keys.choice("epilogue", EPILOGUES, "auto"),
        "tile_scheduler": keys.choice("tile_scheduler", TILE_SCHEDULERS, "default"),
        "has_source": keys.flag("has_source", True),
        **{key: keys.flag(key) for key in ("has_bias", "has_scales", "fast_accum", "exchange")},
        "raster_order": keys.number("raster_order", 0, least=0),
        **{key: keys.number(key, 1) for key in ("swizzle", "split_k")},
        **keys.shape("tile", (128, 128, 128 // a.size)),
        **keys.shape("cluster", (1, 1, 1)),
        "stages": keys.number("stages", 0, least=0),
        "align_a": keys.number("align_a", a.vector),
        "align_b": keys.number("align_b", b.vector),
        "align_c": keys.number("align_c", c.vector),
        **keys.sizes(),
    }
    keys.refuse_unread()
    return WrittenConfig(**values), target
