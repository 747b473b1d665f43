"""The changes from which a fix of a `cutlass3x` configuration is made."""

from collections.abc import Iterator

from tiletune.space.check.fixes import POWERS, Move, choices, numbers, operand_moves
from tiletune.space.families.cutlass3x.config import SCHEDULES, TILE_SCHEDULERS, WrittenConfig
from tiletune.space.target import Target


def moves(config: WrittenConfig, target: Target) -> Iterator[Move]:
    for key in ("tile_m", "tile_n", "tile_k"):
        yield from numbers(config, key, POWERS[3:])
    for key in ("cluster_m", "cluster_n", "cluster_k"):
        yield from numbers(config, key, POWERS[:3])
    yield from numbers(config, "stages", range(2, 9))
    yield from choices(config, "stages", [0], 1.4)
    yield from choices(config, "schedule", SCHEDULES.get(config.arch_tag, ()), 1.1)
    yield from choices(config, "epilogue", ("tma", "nosmem"), 1.05)
    yield from choices(config, "tile_scheduler", TILE_SCHEDULERS, 1.2)
    yield from choices(config, "exchange", [not config.exchange], 1.3)
    yield from choices(config, "raster_order", [0], 1)
    for key in ("swizzle", "split_k"):
        yield from numbers(config, key, POWERS[:4])
    yield from choices(config, "arch_tag", [target.arch], 2)
    yield from choices(config, "has_bias", [False], 7)
    yield from choices(config, "op_class", ["tensorop"], 3)
    yield from operand_moves(config)
