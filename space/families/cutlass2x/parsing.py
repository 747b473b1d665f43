"""A `cutlass2x` configuration from a user's keys. What is left out gets a usual value."""

from collections.abc import Mapping
from typing import Any

from tiletune.space.dtypes import DTYPES
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig
from tiletune.space.families.cutlass2x.instructions import instructions
from tiletune.space.keys import Keys
from tiletune.space.problem import KINDS
from tiletune.space.target import Target, find_target

OP_CLASSES = ("tensorop", "simt", "wmma")


def parse_keys(given: Mapping[str, object]) -> tuple[Cutlass2xConfig, Target]:
    """`arch` is the ArchTag, and the limits are that architecture's."""
    keys = Keys(given)
    keys.choice("api", ["2x"], "2x")
    tag = find_target(keys.text("arch_tag", keys.text("arch", "sm80")))
    target = find_target(keys.text("arch", tag.arch))
    problem = keys.choice("problem", KINDS, "gemm")
    trmm = problem == "trmm"

    dtype = keys.choice("dtype", DTYPES, "f32" if trmm else "f16")
    a = DTYPES[keys.choice("dtype_a", DTYPES, dtype)]
    b = DTYPES[keys.choice("dtype_b", DTYPES, a.name)]
    c = DTYPES[keys.choice("dtype_c", DTYPES, a.output)]
    vector = {dtype.name: 1 if dtype.size == 8 else 16 // dtype.size for dtype in (a, b, c)}

    side = 64 if a.size == 8 else 128
    tile = keys.shape("tile", (side, side, max(16, 64 // a.size)))
    halves = [extent // 2 if extent >= 64 else extent for extent in tile.values()]
    shapes = instructions(a.name, target.capability) or [(16, 8, 8)]
    values: dict[str, Any] = {
        "problem": problem,
        "dtype_a": a.name,
        "dtype_b": b.name,
        "dtype_c": c.name,
        "dtype_acc": keys.choice("dtype_acc", DTYPES, a.accumulator),
        "math": keys.choice("math", ["plain", "3xtf32"], "plain"),
        "layout_a": keys.choice("layout_a", ["row", "col"], "row"),
        "layout_b": keys.choice("layout_b", ["row", "col"], "col"),
        "layout_c": keys.choice("layout_c", ["row", "col"], "row"),
        **keys.triangle(problem),
        "op_class": keys.choice("op_class", OP_CLASSES, "tensorop"),
        "arch_tag": tag.arch,
        **tile,
        **keys.shape("warp", (halves[0], halves[1], tile["tile_k"])),
        **keys.shape("instruction", shapes[-1]),
        "stages": keys.number("stages", 3 if target.capability >= 80 else 2),
        "align_a": keys.number("align_a", 1 if trmm else vector[a.name]),
        "align_b": keys.number("align_b", vector[b.name]),
        "align_c": keys.number("align_c", vector[c.name]),
        "exchange": keys.flag("exchange"),
        "stream_k": keys.flag("stream_k"),
        **{key: keys.number(key, 1) for key in Cutlass2xConfig.names("launch")},
    }
    keys.refuse_unread()
    return Cutlass2xConfig(**values), target
