"""An estimate of `mma` kernels' times, from what a multiprocessor can do in a clock.

Its constants come from the hardware's documented rates. They are not fitted to timings.
"""

import math

from tiletune.space.cost import ceil_div, memory_us, resident_blocks, soft_max, tiling
from tiletune.space.families.mma.config import MmaConfig
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware
from tiletune.space.workload import layer_products, size_counts

SCHEDULERS = 4  # of a multiprocessor; each issues an instruction a clock
SMEM_BYTES_A_CLOCK, L2_BYTES_A_CLOCK = 128, 40
MMA_SHARE = {"sm90": 0.62, "sm100": 0.3}  # of the peak rate, where newer instructions set that
MEMORY_LATENCY_CLOCKS = 1000
STAGE_CLOCKS, STEP_CLOCKS = 60, 30  # a warp's own latencies, for the barrier and for each step
TILE_CLOCKS = 1200  # to find a tile, fill the pipeline and drain it
LAUNCH_US = 1.8


def predict_us(config: MmaConfig, problem: Problem, hardware: Hardware) -> float:
    if problem.kind != "moe":
        return _product_us(config, problem, hardware)
    products_us = sum(_product_us(config, each, hardware) for each in layer_products(problem))
    if config.sort:
        return products_us + 2 * LAUNCH_US
    active = sum(count for _, count in size_counts(problem))
    return products_us * problem.m * problem.fusion.top_k / active + LAUNCH_US


def _product_us(config: MmaConfig, problem: Problem, hardware: Hardware) -> float:
    tiles = tiling(problem, *config.output_tile)
    used = (tiles.columns, tiles.rows) if config.exchange else (tiles.rows, tiles.columns)
    loaded_bytes = used[0] * config.row_bytes[0] + used[1] * config.row_bytes[1]
    stages = ceil_div(ceil_div(problem.k, config.tile_k), config.split_k)

    blocks = tiles.tiles * config.split_k
    busiest = math.ceil(blocks / hardware.sms)  # the blocks of the multiprocessor that has most
    resident = resident_blocks(hardware, config.threads, config.registers, config.smem_bytes)
    latency = max(
        MEMORY_LATENCY_CLOCKS / (config.stages - 1), STAGE_CLOCKS + STEP_CLOCKS * config.warp_k / 16
    )
    stored_clocks = used[0] * used[1] * config.warps_k / 8
    clocks = soft_max(
        busiest * (stages * _stage_clocks(config, hardware, loaded_bytes) + stored_clocks),
        ceil_div(busiest, resident) * (stages * latency + TILE_CLOCKS + stored_clocks),
    )
    time_us = LAUNCH_US + soft_max(clocks / hardware.clock_mhz, memory_us(problem, hardware))
    if config.split_k > 1:
        part_bytes = 4 * used[0] * used[1]
        time_us += LAUNCH_US + 2 * busiest * part_bytes / L2_BYTES_A_CLOCK / hardware.clock_mhz
    return time_us


def _stage_clocks(config: MmaConfig, hardware: Hardware, loaded_bytes: float) -> float:
    """The clocks for which one block's stage keeps a multiprocessor's units busy."""
    rate = hardware.flops_per_clock(config.dtype) * MMA_SHARE.get(hardware.arch, 1)
    read_bytes = config.tile_m * config.row_bytes[0] * config.warps_n
    read_bytes += config.tile_n * config.row_bytes[1] * config.warps_m
    steps, fragments = config.warp_k / 16, config.warp_n / 8
    each_step = config.blocks * (2 * fragments + 1 + _widening(config)) + fragments / 2
    instructions = config.warps * (steps * each_step + 4 * config.copies + 12)
    return soft_max(
        2 * config.tile_m * config.tile_n * config.tile_k / rate,
        (read_bytes + loaded_bytes) / SMEM_BYTES_A_CLOCK,
        instructions / SCHEDULERS,
        loaded_bytes / L2_BYTES_A_CLOCK,
    )


def _widening(config: MmaConfig) -> float:
    """The instructions that 4-bit weights add to one step of one block of 16 rows."""
    if not (packed := config.packed):
        return 0
    each_pair = 5 if packed.codes == "e2m1" else 3
    each_group = 4 * (1 + packed.has_zeros) + config.scale_sums * config.warp_n / 2
    group_steps = min(packed.group, config.warp_k) / 16
    return 4 * (each_pair + (not config.scale_sums)) + each_group / group_steps
