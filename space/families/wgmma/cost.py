"""An analytic estimate of a `wgmma` kernel's time. Constants are in clock cycles."""

import math
from functools import lru_cache

from tiletune.space.config import Value
from tiletune.space.cost import ceil_div, memory_us, resident_blocks, soft_max, tiling
from tiletune.space.families.wgmma.config import WgmmaConfig as Config
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware
from tiletune.space.workload import size_counts


def guess_launch(config: Config, problem: Problem) -> dict[str, Value]:
    return {
        "l2_hint": int(problem.m <= 512 * (problem.groups or 1) // 1 and problem.kind != "trmm")
    }


@lru_cache(maxsize=4096)
def _mean_width(problem: Problem, tile: int, step: int) -> float:
    counts = size_counts(problem)
    rows = sum(count * ceil_div(m, step) * step for (m, _, _), count in counts)
    return rows / sum(count * ceil_div(m, tile) for (m, _, _), count in counts)


def predict_us(config: Config, problem: Problem, hardware: Hardware) -> float:
    cover = tiling(problem, *config.output_tile)
    cluster = config.sharers * config.split_k
    sms = hardware.sms if cluster <= 2 else hardware.sms * 10 // 11
    per_sm = cover.tiles * cluster / sms
    busy = min(1, per_sm)
    if problem.kind == "gemm":
        per_sm = math.ceil(per_sm)
    else:
        per_sm = max(1, per_sm + (0.5 if problem.kind == "grouped" else 0.2))
    resident = resident_blocks(hardware, config.threads, config.registers, config.smem_bytes)
    together = min(resident, per_sm)

    m, n, k = config.tile_m, float(config.tile_n), config.tile_k
    if config.width_step:
        n = _mean_width(problem, config.tile_n, config.width_step)
    arithmetic = 2 * m * n * k / hardware.flops_per_clock(problem.dtype)
    bytes_n = n * k * config.size * config.parts_n
    bytes_m = m * k * config.size
    reads = {"f32": 1.5, "f64": 4}.get(config.dtype, 1) * bytes_n * m / 64 + bytes_m
    shared = (reads + 0.5 * (bytes_m + bytes_n)) / 128
    used_m, used_n = (cover.columns, cover.rows) if config.exchange else (cover.rows, cover.columns)
    used_m, used_n = used_m / config.cluster_m, used_n / config.cluster_n
    if problem.kind == "grouped":
        used_m, used_n = m, n
    fetched = (
        (used_m / config.cluster_n + used_n * config.parts_n / config.cluster_m) * k * config.size
    )
    loads = max(fetched * busy * sms / 3400, (used_m + used_n) * k * config.size / 60)
    latency = 1500 / (config.stage_count - 1) / together
    alone = (config.consumers == 1 or config.pingpong) and together < 2
    if alone and (config.promotes or config.dtype == "f64"):
        arithmetic *= 1.35
    step = soft_max(arithmetic + 8, shared, loads, latency, sharpness=6)
    steps = math.ceil(cover.depth / k / config.split_k)

    ending = 300 + m * n / (40 if config.staged_store else 8) / config.split_k
    if config.split_k > 1:
        ending += 400 + config.partials_bytes / 10
    hidden = config.pingpong or together >= 2
    clocks = per_sm * (steps * step + (0.1 if hidden else 1) * ending) + hidden * ending
    if problem.kind == "trmm":
        clocks = max(clocks, cover.longest / k * step)
    busy_us = clocks / (hardware.clock_mhz * 0.85)
    return soft_max(busy_us, memory_us(problem, hardware), sharpness=5) + 2.5 + 0.2 * (cluster > 1)
