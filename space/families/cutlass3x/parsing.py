"""Reads a `cutlass3x` configuration from a user's keys, with defaults for those left out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tiletune.errors import TiletuneError, require_choice
from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass2x.parsing import OP_CLASSES
from tiletune.space.families.cutlass3x.config import (
    EPILOGUES,
    SCHEDULES,
    TILE_SCHEDULERS,
    Cutlass3xConfig,
    WrittenConfig,
)
from tiletune.space.families.cutlass3x.schedules import (
    EPILOGUE_NAMES,
    SCHEDULE_NAMES,
    SCHEDULERS,
    epilogue_kind,
)
from tiletune.space.keys import Keys
from tiletune.space.problem import PRODUCT_KINDS
from tiletune.space.target import Target, find_target

ALL_SCHEDULES = tuple(dict.fromkeys(name for names in SCHEDULES.values() for name in names))
_SCHEDULER_NAMES = {name.lower(): (ours, name) for name, ours in SCHEDULERS.items()}


def parse_keys(given: Mapping[str, object]) -> tuple[Cutlass3xConfig, Target]:
    """Read the kernel's own fields, without the problem's sizes and other written extras."""
    written, target = parse_written(given)
    if written.has_fusion or re.search("CpAsync.*(Pingpong|Cooperative)", written.written_schedule):
        raise TiletuneError(
            "tiletune checks has_fusion and the persistent cp.async schedules, but writes no such "
            "kernel; leave out has_fusion, or use schedule=cpasync"
        )
    names = Cutlass3xConfig.names("given", "axis", "launch")
    return Cutlass3xConfig(**{name: getattr(written, name) for name in names}), target


def parse_written(given: Mapping[str, object]) -> tuple[WrittenConfig, Target]:
    keys = Keys(given)
    keys.choice("api", ["3x"], "3x")
    tag = find_target(keys.text("arch_tag", keys.text("arch", "sm90")))
    target = find_target(keys.text("arch", tag.arch))
    schedule = _read_name(keys, "schedule", ALL_SCHEDULES, SCHEDULE_NAMES)
    epilogue = _read_name(keys, "epilogue", EPILOGUES, EPILOGUE_NAMES) or "auto"
    scheduler = _read_name(keys, "tile_scheduler", TILE_SCHEDULERS, _SCHEDULER_NAMES) or "default"
    problem = keys.choice("problem", PRODUCT_KINDS, "grouped" if "PtrArray" in schedule else "gemm")
    grouped = "1sm" if tag.arch == "sm100" else "cooperative"
    schedule = schedule or (grouped if problem == "grouped" else "auto")
    dtype = keys.choice("dtype", ELEMENTS, "e4m3" if tag.arch == "sm120" else "f16")
    a = ELEMENTS[keys.choice("dtype_a", ELEMENTS, dtype)]
    b = ELEMENTS[keys.choice("dtype_b", ELEMENTS, a.name)]
    c = ELEMENTS[keys.choice("dtype_c", ELEMENTS, a.output)]
    automatic = keys.text("carveout", "auto") == "auto"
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
        "schedule": SCHEDULE_NAMES.get(schedule.lower(), (schedule,))[0],
        "written_schedule": schedule,
        "epilogue": epilogue_kind(epilogue, tag.arch),
        "written_epilogue": epilogue,
        "tile_scheduler": SCHEDULERS.get(scheduler, scheduler),
        "carveout": "auto" if automatic else keys.number("carveout", 0, least=0, most=1 << 30),
        "has_source": keys.flag("has_source", True),
        "fast_accum": keys.flag("fast_accum", "FastAccum" in schedule),
        **{key: keys.flag(key) for key in ("has_bias", "has_scales", "has_fusion", "exchange")},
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


def _read_name(
    keys: Keys, key: str, words: Sequence[str], names: Mapping[str, tuple[str, str]]
) -> str:
    """Read one of our words, or CUTLASS's name with or without its namespace. Absent is ""."""
    value = keys.text(key, "").split("::")[-1].lower()
    if value in names:
        return names[value][1]
    if key in keys:
        require_choice(key, value, words)
    return value
