"""A `cutlass3x` configuration from a user's keys. What is left out gets a usual value."""

from typing import Any

from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass2x.parsing import OP_CLASSES
from tiletune.space.families.cutlass3x.config import SCHEDULES, Cutlass3xConfig
from tiletune.space.keys import Keys
from tiletune.space.problem import KINDS
from tiletune.space.target import Target, find_target

ALL_SCHEDULES = tuple(dict.fromkeys(name for names in SCHEDULES.values() for name in names))


def parse_keys(keys: Keys) -> tuple[Cutlass3xConfig, Target]:
    keys.choice("api", ["3x"], "3x")
    target = find_target(keys.text("arch", "sm90"))
    problem = keys.choice("problem", KINDS, "gemm")
    dtype = keys.choice("dtype", ELEMENTS, "e4m3" if target.arch == "sm120" else "f16")
    a = ELEMENTS[keys.choice("dtype_a", ELEMENTS, dtype)]
    b = ELEMENTS[keys.choice("dtype_b", ELEMENTS, a.name)]
    c = ELEMENTS[keys.choice("dtype_c", ELEMENTS, a.output)]
    grouped = "1sm" if target.arch == "sm100" else "cooperative"
    values: dict[str, Any] = {
        "problem": problem,
        "arch_tag": target.arch,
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
        **keys.shape("tile", (128, 128, 128 // a.size)),
        **keys.shape("cluster", (1, 1, 1)),
        "stages": keys.number("stages", 0, least=0),
        "align_a": keys.number("align_a", a.vector),
        "align_b": keys.number("align_b", b.vector),
        "align_c": keys.number("align_c", c.vector),
        **keys.sizes(),
    }
    keys.refuse_unread()
    return Cutlass3xConfig(**values), target
