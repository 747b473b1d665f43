"""An analytic estimate of a `wgmma` kernel's time."""

import math
from functools import lru_cache
from typing import NamedTuple

from tiletune.space.config import Value
from tiletune.space.cost import ceil_div, memory_us, resident_blocks, soft_max, tiling
from tiletune.space.families.wgmma.config import WgmmaConfig as Config
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware
from tiletune.space.workload import size_counts


class Constants(NamedTuple):
    """In clock cycles and bytes, fitted roughly to H100 timings of the suites in benchmarks/."""

    clock_share: float = 0.74  # of the nominal clock, under the power cap
    instruction_clocks: float = 25  # the least between two of one warpgroup's instructions
    smem_rate: float = 165
    l2_rate: float = 6000  # to all multiprocessors together
    inbound_rate: float = 157  # into one
    latency: float = 1850
    fetch_energy: float = 0.0014  # lost clocks for each byte from the L2
    step_clocks: float = 0.739
    fragment_clocks: float = 200  # a step that first loads registers, as in f32 and f64
    staged_rate: float = 9  # outputs a clock
    direct_rate: float = 1.99
    ending_clocks: float = 96.4
    partials_rate: float = 20.4
    memory_share: float = 0.968
    overlap: float = 4.74  # how well the blocks' own time hides behind the memory's
    idle_relief: float = 0.0052  # idle multiprocessors leave power for the others
    cluster_us: float = 0.0368
    launch_us: float = 3.08


FITTED = Constants()

# Clusters lie within one GPC of 16 or 18 multiprocessors, so larger ones leave some unused.
_USABLE_SHARE = {1: 1.0, 2: 1.0, 3: 117 / 132, 4: 120 / 132}
_USABLE_OTHERWISE = 102 / 132


def guess_launch(config: Config, problem: Problem) -> dict[str, Value]:
    """Weights that only one row of tiles reads should leave the L2 first."""
    rows = problem.m / (problem.groups or 1)
    return {"l2_hint": int(problem.kind != "trmm" and rows <= max(128, config.output_tile[0] / 2))}


@lru_cache(maxsize=4096)
def _mean_width(problem: Problem, tile: int, step: int) -> float:
    counts = size_counts(problem)
    rows = sum(count * ceil_div(m, step) * step for (m, _, _), count in counts)
    return rows / sum(count * ceil_div(m, tile) for (m, _, _), count in counts)


def predict_us(
    config: Config, problem: Problem, hardware: Hardware, fit: Constants = FITTED
) -> float:
    """Each multiprocessor's tiles, step by step, against the memory roofline."""
    cover = tiling(problem, *config.output_tile)
    cluster = config.sharers * config.split_k
    sms = round(hardware.sms * _USABLE_SHARE.get(cluster, _USABLE_OTHERWISE))
    blocks = cover.tiles * cluster
    if problem.kind == "gemm":
        per_sm: float = math.ceil(blocks / sms)
    else:  # uneven tiles end unevenly
        per_sm = max(1, blocks / sms + (0.5 if problem.kind == "grouped" else 0.2))
    resident = resident_blocks(hardware, config.threads, config.registers, config.smem_bytes)
    together = min(resident, per_sm)
    issuers = (1 if config.pingpong else config.consumers) * together

    m, n, row_bytes = config.tile_m, float(config.tile_n), config.tile_k * config.size
    if config.width_step:
        n = _mean_width(problem, config.tile_n, config.width_step)
    loaded_m, loaded_n = float(m), n
    if problem.kind != "grouped":  # rows beyond the edge are not loaded
        spans = (cover.columns, cover.rows) if config.exchange else (cover.rows, cover.columns)
        loaded_m, loaded_n = spans[0] / config.cluster_m, spans[1] / config.cluster_n
    loaded_n *= config.parts_n
    fetched = (loaded_m / config.cluster_n + loaded_n / config.cluster_m) * row_bytes

    arithmetic = 2 * m * n * config.tile_k / hardware.flops_per_clock(problem.dtype)
    if issuers < 2 and (config.promotes or config.dtype == "f64"):
        arithmetic *= 1.35  # nobody fills the tensor cores while the one consumer adds or loads
    rereads = {"f32": 3, "f64": 4}.get(config.dtype, 1) * m / 64
    step = soft_max(
        arithmetic,
        m / 64 * row_bytes / 32 * fit.instruction_clocks / issuers,
        (m + rereads * n) * row_bytes / fit.smem_rate,
        fetched * min(blocks, sms) / fit.l2_rate,
        (loaded_m + loaded_n) * row_bytes / fit.inbound_rate,
        fit.latency / (config.stage_count - 1) / together,
        sharpness=8,
    )
    step += fetched * fit.fetch_energy + fit.step_clocks
    step += fit.fragment_clocks * (config.size > 2)
    steps = math.ceil(cover.depth / config.tile_k / config.split_k)

    # Straight from registers, 16-bit outputs fill only half of each sector that they touch.
    rate = fit.staged_rate if config.staged_store or config.size > 2 else fit.direct_rate
    ending = fit.ending_clocks + loaded_m * loaded_n / config.parts_n / rate / config.split_k
    ending += config.partials_bytes / fit.partials_rate
    hidden = (config.pingpong or together >= 2) and config.size <= 2
    clocks = per_sm * steps * step + (0 if hidden else (per_sm - 1) * ending)
    if problem.kind == "trmm":
        clocks = max(clocks, cover.longest / config.tile_k * step)
    clock_mhz = hardware.clock_mhz * fit.clock_share
    busy_us = clocks / clock_mhz * min(1, blocks / per_sm / hardware.sms) ** fit.idle_relief
    streaming_us = memory_us(problem, hardware) * fit.memory_share
    fixed_us = ending / clock_mhz + fit.launch_us + fit.cluster_us * (cluster > 1)
    time_us = soft_max(busy_us, streaming_us, sharpness=fit.overlap) + fixed_us
    # With one tile a block, ping-pong is a lone consumer and an idle one: nothing new to try.
    return time_us * (1.1 if config.pingpong and per_sm <= 1 else 1)
