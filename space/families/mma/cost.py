"""An estimate of `mma` kernels' times. It is fitted to an H100 under sm80's limits."""

import math
from typing import NamedTuple

from tiletune.space.cost import ceil_div, memory_us, resident_blocks, soft_max, tiling
from tiletune.space.families.mma.config import MmaConfig
from tiletune.space.fitted import Estimate, Fit
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware
from tiletune.space.workload import layer_products, size_counts

SCHEDULERS = 4  # of a multiprocessor; each issues an instruction a clock at most
LINE_BYTES = 128
BLACKWELL_SHARE = 0.3  # of the peak rate, from its documentation; it is not fitted


class Constants(NamedTuple):
    """The model's fitted constants, in clock cycles and bytes."""

    hopper_share: float  # of the peak, which only wgmma reaches
    issue_clocks: float  # for each instruction of a scheduler
    widening_clocks: float  # for each of those that widen 4-bit weights
    lone_warp_gaps: float  # a warp alone on a scheduler leaves it idle for so long
    smem_rate: float
    inbound_rate: float  # into one multiprocessor
    short_rows: float  # they fetch a part of a line at a time
    step_overlap: float  # how well a stage's activities hide behind the longest
    latency: float  # of device memory, under load
    stage_clocks: float  # a warp's own latency at the barrier
    step_clocks: float  # and in each step
    tile_clocks: float  # to find a tile, fill the pipeline and drain it
    store_rate: float  # outputs a clock
    exchanged_store_rate: float
    partials_rate: float
    uneven_tiles: float  # how many more than the mean the busiest multiprocessor gets of experts'
    block_overlap: float  # how well a block's latencies hide behind the others' work
    memory_share: float
    overlap: float  # how well the blocks' own time hides behind the memory's
    launch_us: float
    second_launch_us: float


FIT = Fit(__file__, Constants)


def predict_us(config: MmaConfig, problem: Problem, hardware: Hardware) -> float:
    if problem.kind != "moe":
        found = estimate(config, problem, hardware, FIT.constants)
        return float(found.time_us * math.exp(FIT.correction(problem.kind, found)))
    products_us = sum(predict_us(config, each, hardware) for each in layer_products(problem))
    if config.sort:
        return products_us + 2 * FIT.constants.launch_us
    active = sum(count for _, count in size_counts(problem))
    return products_us * problem.m * problem.fusion.top_k / active + FIT.constants.launch_us


def estimate(config: MmaConfig, problem: Problem, hardware: Hardware, fit: Constants) -> Estimate:
    """Estimate one product's time from its busiest multiprocessor, against the memory roofline."""
    tiles = tiling(problem, *config.output_tile)
    used = (tiles.columns, tiles.rows) if config.exchange else (tiles.rows, tiles.columns)
    loaded_bytes = sum(
        rows * size * (1 + fit.short_rows * max(0, LINE_BYTES / size - 1))
        for rows, size in zip(used, config.row_bytes, strict=True)
    )
    stages = ceil_div(ceil_div(problem.k, config.tile_k), config.split_k)

    waves = tiles.tiles * config.split_k / hardware.sms
    busiest = max(1, waves + fit.uneven_tiles) if problem.has_experts else math.ceil(waves)
    resident = resident_blocks(hardware, config.threads, config.registers, config.smem_bytes)
    together = min(resident, busiest)
    gaps = 1 + fit.lone_warp_gaps * (SCHEDULERS / (config.warps * together)) ** 2
    stage_clocks = gaps * _stage_clocks(config, hardware, loaded_bytes, fit)
    own_clocks = fit.stage_clocks + fit.step_clocks * config.warp_k / 16
    latency = max(fit.latency / (config.stages - 1), own_clocks)
    outputs = used[0] * used[1]
    stored_clocks = outputs / (fit.exchanged_store_rate if config.exchange else fit.store_rate)
    stored_clocks += 4 * outputs * (config.warps_k - 1) / fit.smem_rate
    ending_clocks = fit.tile_clocks + stored_clocks
    clocks = soft_max(
        busiest * (stages * stage_clocks + ending_clocks / together),
        busiest / together * (stages * latency + ending_clocks),
        sharpness=fit.block_overlap,
    )
    streaming_us = memory_us(problem, hardware) * fit.memory_share
    main_us = soft_max(clocks / hardware.clock_mhz, streaming_us, sharpness=fit.overlap)
    time_us = main_us + fit.launch_us
    if config.split_k > 1:
        partials_clocks = 8 * outputs * busiest / fit.partials_rate
        time_us += fit.second_launch_us + partials_clocks / hardware.clock_mhz

    several, weights = waves > resident, config.row_bytes[not config.exchange]
    traits = {
        "exchange": config.exchange,
        "scale_sums": config.scale_sums,
        "eight warps": config.warps > 4,
        "warps along k": math.log2(config.warps_k),
        "warps along n": math.log2(config.warps_n),
        "warps together": math.log2(config.warps * together / 8),
        "tile_m": math.log2(config.tile_m / 128),
        "tile_n": math.log2(config.tile_n / 64),
        "weights' rows": math.log2(weights / LINE_BYTES),
        "short rows": max(0, math.log2(LINE_BYTES / weights)),
        "stages": math.log2(config.stages / 4),
        "few bytes in flight": max(0, math.log2(65536 / (config.smem_bytes * together))),
        "padding": math.log2(config.tile_m * config.tile_n / outputs) / 4,
        "idle multiprocessors": max(0, 1 - waves),
        "tile's share": several * resident / busiest,
        "split": math.log2(config.split_k),
        "a block a tile": several and not config.persistent,
        "a block an expert's tile": problem.has_experts and not config.persistent,
    }
    return Estimate(time_us, (streaming_us / main_us) ** fit.overlap, traits)


def _stage_clocks(
    config: MmaConfig, hardware: Hardware, loaded_bytes: float, fit: Constants
) -> float:
    """The clocks for which one block's stage keeps a multiprocessor's units busy."""
    share = {"sm90": fit.hopper_share, "sm100": BLACKWELL_SHARE}.get(hardware.arch, 1)
    rate = hardware.flops_per_clock(config.dtype) * share
    read_bytes = config.tile_m * config.row_bytes[0] * config.warps_n
    read_bytes += config.tile_n * config.row_bytes[1] * config.warps_m
    steps, fragments = config.warp_k / 16, config.warp_n / 8
    each_step = config.blocks * (2 * fragments + 1) + fragments / 2
    issued = fit.issue_clocks * (steps * each_step + 4 * config.copies + 12)
    issued += fit.widening_clocks * steps * config.blocks * _widening(config)
    return soft_max(
        2 * config.tile_m * config.tile_n * config.tile_k / rate,
        (read_bytes + loaded_bytes) / fit.smem_rate,
        config.warps * issued / SCHEDULERS,
        loaded_bytes / fit.inbound_rate,
        sharpness=fit.step_overlap,
    )


def _widening(config: MmaConfig) -> float:
    """The instructions that 4-bit weights add to one step of one block of 16 rows."""
    if not (packed := config.packed):
        return 0
    each_pair = 3.25 if packed.codes == "e2m1" else 2.75
    each_group = 4 * (1 + packed.has_zeros) + config.scale_sums * config.warp_n / 2
    group_steps = min(packed.group, config.warp_k) / 16
    return 4 * (each_pair + (not config.scale_sums)) + each_group / group_steps
