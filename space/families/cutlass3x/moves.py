"""The changes from which a fix of a `cutlass3x` configuration is made."""

from collections.abc import Iterator

from tiletune.space.check.fixes import POWERS, Move, choices, numbers, operand_moves
from tiletune.space.config import Value
from tiletune.space.families.cutlass3x.config import SCHEDULES, TILE_SCHEDULERS, WrittenConfig
from tiletune.space.families.cutlass3x.schedules import (
    EPILOGUE_NAMES,
    SCHEDULE_NAMES,
    epilogue_kind,
)
from tiletune.space.target import Target


def moves(config: WrittenConfig, target: Target) -> Iterator[Move]:
    for key in ("tile_m", "tile_n", "tile_k"):
        yield from numbers(config, key, POWERS[3:])
    for key in ("cluster_m", "cluster_n", "cluster_k"):
        yield from numbers(config, key, POWERS[:3])
    yield from numbers(config, "stages", range(2, 9))
    yield from choices(config, "stages", [0], 1.4)
    yield from choices(config, "carveout", ["auto"], 0.9)
    yield from _schedule_moves(config)
    yield from _epilogue_moves(config)
    yield from choices(config, "tile_scheduler", TILE_SCHEDULERS, 1.2)
    yield from choices(config, "exchange", [not config.exchange], 1.3)
    yield from choices(config, "raster_order", [0], 1)
    for key in ("swizzle", "split_k"):
        yield from numbers(config, key, POWERS[:4])
    yield from choices(config, "arch_tag", [target.arch], 2)
    yield from choices(config, "has_bias", [False], 7)
    yield from choices(config, "op_class", ["tensorop"], 3)
    yield from operand_moves(config)


def _schedule_moves(config: WrittenConfig) -> Iterator[Move]:
    """Offer the other schedules, by CUTLASS's names if the user wrote one."""
    written, allowed = config.written_schedule, SCHEDULES.get(config.arch_tag, ())
    named = (
        SCHEDULE_NAMES.values()
        if written.startswith("Kernel")
        else zip(allowed, allowed, strict=True)
    )
    for ours, name in named:
        if ours in allowed and name != written:
            fast = "FastAccum" in name if name != ours else config.fast_accum
            cost = 1 + 0.1 * (ours != config.schedule) + 0.5 * (fast != config.fast_accum)
            changes: dict[str, Value] = {
                "schedule": ours,
                "written_schedule": name,
                "fast_accum": fast,
            }
            yield Move(cost, "schedule", changes)


def _epilogue_moves(config: WrittenConfig) -> Iterator[Move]:
    """Offer the other epilogues, by CUTLASS's names if the user wrote one."""
    written = config.written_epilogue
    names = ["tma", "nosmem"] if written.islower() else [n for _, n in EPILOGUE_NAMES.values()][1:]
    for name in names:
        kind = epilogue_kind(name, config.arch_tag)
        if name != written:
            cost = 1 + 0.05 * (kind != config.epilogue)
            yield Move(cost, "epilogue", {"epilogue": kind, "written_epilogue": name})
