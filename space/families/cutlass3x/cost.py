"""An analytic estimate of a CUTLASS 3.x kernel's time. Constants are in clock cycles."""

import math

from tiletune.space.config import Value
from tiletune.space.cost import memory_us, resident_blocks, soft_max, tiling
from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass3x.config import Cutlass3xConfig as Config
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware

CLOCK_SHARE = 0.75  # of the nominal clock, under the power cap
LOAD_LATENCY = 1800
INSTRUCTION_CLOCKS = 25  # the least between two of one warpgroup's instructions
SMEM_BYTES_PER_CLOCK = 165
L2_BYTES_PER_CLOCK = 45  # into each multiprocessor, when all of them load
INBOUND_BYTES_PER_CLOCK = 100  # into one alone
OUTPUTS_PER_CLOCK = {"tma": 8, "nosmem": 1}
FIXUP_CLOCKS = 3500  # for one block's partial sums to reach another, through the L2
GROUP_CLOCKS = 1200  # to rewrite the tensor maps for another group
LAUNCH_US = 3.0  # a kernel or a memset in a graph
SPARE_REGISTERS = 200  # for sums; addresses and the epilogue need the rest
LARGE_CLUSTER_SHARE = 0.9  # clusters lie within a GPC, so those beyond 2 leave multiprocessors idle


def guess_launch(config: Config, problem: Problem, hardware: Hardware) -> dict[str, Value]:
    """Walk along the tokens, so that weights are read once; split k while the GPU would idle."""
    if problem.kind == "grouped":
        return {"raster_order": 2 if config.transposed else 1}
    blocks = _blocks(config, problem)
    if config.tile_scheduler == "stream_k" and 2 * blocks <= hardware.sms:
        return {"split_k": min(4, int(hardware.sms / blocks))}
    return {"swizzle": 4 if min(problem.m, problem.n) >= 4096 else 1}


def _blocks(config: Config, problem: Problem) -> float:
    """Count the blocks, rounded up to whole clusters."""
    m, n = config.block_m * config.cluster_m, config.tile_n * config.cluster_n
    clusters = tiling(problem, *((n, m) if config.transposed else (m, n))).tiles
    return clusters * config.cluster_m * config.cluster_n


def _sum_registers(config: Config) -> float:
    """Count a thread's accumulator registers. sm100 keeps accumulators in tensor memory."""
    if config.arch_tag == "sm100":
        return 0
    threads = 256 if config.main_loop == "cooperative" else 128
    return config.tile_m * config.tile_n / threads * (1 + config.promotes)


def _step_clocks(
    config: Config, problem: Problem, hardware: Hardware, together: float, busy_share: float
) -> float:
    """One block's step along k, while it has the multiprocessor's units to itself."""
    m, n, row_bytes = config.block_m, config.tile_n, config.tile_k * config.size
    cover = tiling(problem, *config.output_tile)
    used_m, used_n = (
        (cover.columns, cover.rows) if config.transposed else (cover.rows, cover.columns)
    )
    used_m, used_n = used_m / config.blocks_per_tile, used_n / config.blocks_per_tile
    sharers_m = config.cluster_m / config.blocks_per_tile
    fetched = (used_m / config.cluster_n + used_n / max(1, sharers_m)) * row_bytes

    issuers = together * (2 if config.main_loop == "cooperative" else 1)
    arithmetic = 2 * m * n * config.tile_k / hardware.flops_per_clock(problem.dtype)
    if (
        issuers < 2 and config.arch_tag != "sm100"
    ):  # nobody fills the gaps that one warpgroup leaves
        arithmetic *= 1.35 if config.promotes or config.through_registers else 1.03
    rereads = 1 / config.blocks_per_tile if config.arch_tag == "sm100" else m / 64
    step = soft_max(
        arithmetic,
        m / 64 * row_bytes / 32 * INSTRUCTION_CLOCKS / issuers,
        (m + rereads * n) * row_bytes / SMEM_BYTES_PER_CLOCK,
        fetched * busy_share / L2_BYTES_PER_CLOCK,
        (used_m + used_n) * row_bytes / INBOUND_BYTES_PER_CLOCK,
        LOAD_LATENCY / max(0.5, config.stage_count - 1) / together,
        sharpness=6,
    )
    return step * (1 + max(0, _sum_registers(config) - SPARE_REGISTERS) / 16)


def predict_us(config: Config, problem: Problem, hardware: Hardware) -> float:
    """Estimate the time from each multiprocessor's tiles and from the memory traffic."""
    cluster = config.cluster_m * config.cluster_n
    sms = hardware.sms * (LARGE_CLUSTER_SHARE if cluster > 2 else 1)
    cover = tiling(problem, *config.output_tile)
    blocks = _blocks(config, problem) * config.split_k
    steps = math.ceil(cover.depth / config.tile_k / config.split_k)
    streams = config.tile_scheduler == "stream_k"
    per_sm: float = math.ceil(blocks / sms)
    if problem.kind == "grouped":  # uneven groups end unevenly
        per_sm = max(1, blocks / sms + 0.5)
    elif streams and config.split_k == 1:  # the steps are dealt out evenly, at least 8 to a block
        per_sm = max(blocks / sms, min(1, 8 / steps))

    together = 1.0
    if config.main_loop in ("tma", "cpasync"):
        registers = min(255, int(_sum_registers(config)) + 40)
        resident = resident_blocks(hardware, config.threads, registers, config.smem_bytes)
        together = min(resident, per_sm)
    step = _step_clocks(config, problem, hardware, together, min(1, blocks / sms))

    outputs = cover.rows * cover.columns / config.blocks_per_tile
    rate = OUTPUTS_PER_CLOCK[config.store] * 2 / max(2, ELEMENTS[config.dtype_c].size)
    ending = 200 + outputs / rate
    if problem.kind == "grouped":
        ending += GROUP_CLOCKS
    if config.main_loop in ("pingpong", "1sm", "2sm") or together >= 2:  # hidden, but for the last
        clocks = per_sm * max(steps * step, ending) + ending
    else:
        restart = LOAD_LATENCY if config.main_loop in ("tma", "cpasync") else 0
        clocks = per_sm * (steps * step + restart) + max(1, per_sm) * ending
    if streams:
        peers = config.split_k - 1 or max(1, sms / blocks - 1)
        clocks += peers * (FIXUP_CLOCKS + config.block_m * config.tile_n / 8)

    blocks_us = clocks / (hardware.clock_mhz * CLOCK_SHARE)
    launches = 1 + (streams or problem.kind == "grouped")
    busy_us = soft_max(blocks_us, memory_us(problem, hardware))
    time_us = busy_us + launches * LAUNCH_US + 0.2 * (cluster > 1)
    # That is the kernel with stages=0 once more: nothing new to try.
    return time_us * (1.3 if config.stages == config.automatic_stages else 1)
