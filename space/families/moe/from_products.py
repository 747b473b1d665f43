"""Turns the fastest kernels of a layer's two grouped products into choices for the layer."""

import itertools
from collections.abc import Iterator, Sequence

from tiletune.space.config import Value
from tiletune.space.families.moe.config import SCHEDULES, TOKEN_TILES
from tiletune.space.families.wgmma.config import WgmmaConfig
from tiletune.space.family import Timed
from tiletune.space.problem import Problem
from tiletune.space.workload import layer_products

_SCHEDULE_NAMES = {way: name for name, way in SCHEDULES.items()}


def suggestions(problem: Problem, timed: Timed) -> Iterator[dict[str, Value]]:
    """Yield the tiles and schedules of each pair of kernels, the least total time first.

    A layer has one `tile_n` for both products, so a pair gives the first's and then the second's.
    """
    ups, downs = (_exchanged(timed(WgmmaConfig.family, each)) for each in layer_products(problem))
    pairs = sorted(itertools.product(ups, downs), key=lambda pair: pair[0][1] + pair[1][1])
    for (up, _), (down, _) in pairs:
        for tokens in (up.tile_n, down.tile_n):
            yield {
                "tile_n": next((size for size in TOKEN_TILES if size >= tokens), tokens),
                "up_tile_m": up.tile_m,
                "up_schedule": _SCHEDULE_NAMES[up.consumers, up.pingpong],
                "down_tile_m": down.tile_m,
                "down_schedule": _SCHEDULE_NAMES[down.consumers, down.pingpong],
                "staged_store": down.staged_store,
            }


def _exchanged(trials: Sequence[tuple[object, float]]) -> list[tuple[WgmmaConfig, float]]:
    """Those with the weights on the instruction's m side, as a layer has them."""
    return [(c, time_us) for c, time_us in trials if isinstance(c, WgmmaConfig) and c.exchange]
