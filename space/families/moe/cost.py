"""An estimate of whole expert layers' times: `wgmma`'s for the products, plus the small kernels."""

from collections.abc import Sequence

from tiletune.space.cost import ACHIEVED_BANDWIDTH
from tiletune.space.families.moe.config import MoeConfig
from tiletune.space.families.wgmma import cost as wgmma
from tiletune.space.families.wgmma.config import WgmmaConfig
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware
from tiletune.space.workload import layer_products, size_counts

SMALL_KERNEL_US = 1.5  # from the end of one kernel to the end of a short one that depends on it
FULL_LAUNCH_US = 1.0  # more for each kernel, without dependent launch
ROUTE_US = 2.5
# What remains of a small kernel in a product's epilogue. It is not fitted, and is set high so that
# a search at a few tokens tries the separate kernel too.
FUSED_STEP_US = 1.1
GATHER_LOSS = 0.1  # of the up product's time, for each 128 tokens in an expert's tile


def predict_us(configs: Sequence[MoeConfig], problem: Problem, hardware: Hardware) -> list[float]:
    ups, downs = (
        _products_us(configs, stage, product, hardware)
        for stage, product in zip(("up", "down"), layer_products(problem), strict=True)
    )
    slots, size = problem.m * problem.fusion.top_k, problem.numerics.a.element.size
    active = sum(count for _, count in size_counts(problem))
    bytes_per_us = hardware.bandwidth_gbs * 1e3 * ACHIEVED_BANDWIDTH

    times_us = []
    for config, up_us, down_us in zip(configs, ups, downs, strict=True):
        moved = []  # the bytes of each small kernel
        if not config.fused_combine:
            moved.append(2 * (slots + problem.m) * problem.k)
        if config.quantizes and not config.fused_quantize:
            moved.append(3 * slots * problem.n)
        if config.quantizes or not config.gather:
            moved.append(
                (2 * problem.m + size * (problem.m if config.gather else slots)) * problem.k
            )
        if config.gather:
            up_us *= 1 + GATHER_LOSS * min(config.tile_n, slots / active) / 128
        time_us = (up_us + down_us) * (1 if config.sorts else slots / active)
        time_us += FUSED_STEP_US * (config.fused_quantize + config.fused_combine)
        time_us += sum(moved) / bytes_per_us + SMALL_KERNEL_US * len(moved)
        time_us += ROUTE_US * config.sorts
        times_us.append(time_us + FULL_LAUNCH_US * (2 + len(moved)) * (not config.dependent_launch))
    return times_us


def _products_us(
    configs: Sequence[MoeConfig], stage: str, problem: Problem, hardware: Hardware
) -> list[float]:
    """Many layers share each product, which is estimated once."""
    keys = [(id(getattr(c, stage)), c.launch_options) for c in configs]
    distinct: list[WgmmaConfig] = []
    places: dict[object, int] = {}
    for key, config in zip(keys, configs, strict=True):
        if places.setdefault(key, len(distinct)) == len(distinct):
            launch = {name: getattr(config, name) for name in ("raster", "l2_hint", "persistent")}
            distinct.append(getattr(config, stage).changed(launch))
    times_us = wgmma.predict_us(wgmma.Kernels(distinct), problem, hardware).tolist()
    return [times_us[places[key]] for key in keys]
