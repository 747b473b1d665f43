"""An analytic estimate of a CUTLASS 2.x kernel's time. Constants are in clock cycles."""

import math

from tiletune.space.config import Value
from tiletune.space.cost import memory_us, resident_blocks, soft_max, tiling
from tiletune.space.dtypes import DTYPES
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig as Config
from tiletune.space.families.cutlass2x.instructions import instructions
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware, capability

LOAD_LATENCY = 1300  # from device memory, under load
STEP_OVERHEAD = 45  # one step's barrier and address arithmetic
SMEM_BYTES_PER_CLOCK = 128
L2_BYTES_PER_CLOCK = 40  # into one multiprocessor
SIMT_FLOPS_PER_CLOCK = 128
LAUNCH_US = 2.0  # a kernel or a memset in a graph
HOPPER_MMA_SHARE = 0.62  # of the peak, which only wgmma reaches


def _resident(config: Config, hardware: Hardware) -> int:
    registers = min(config.registers, 255)
    return resident_blocks(hardware, config.threads, registers, config.smem_bytes)


def guess_launch(config: Config, problem: Problem, hardware: Hardware) -> dict[str, Value]:
    """Swizzle a grid of several waves, and split k while most multiprocessors would idle."""
    tiles = tiling(problem, *config.output_tile).tiles
    if problem.kind == "grouped":
        return {"grid_waves": 8}
    if config.stream_k:
        return {}
    if tiles > hardware.sms:
        return {"swizzle": 4 if problem.m > 1024 else 1}
    most = 16 if config.dtype_c == config.dtype_acc else 2
    most = min(most, problem.k // (8 * config.tile_k), int(hardware.sms / tiles))
    return {"split_k": 1 << max(0, most.bit_length() - 1)}


def _step_clocks(
    config: Config, problem: Problem, hardware: Hardware, blocks: float, loaded_bytes: float
) -> float:
    """One step along k of `blocks` blocks that share a multiprocessor."""
    dtype = DTYPES[problem.dtype]
    rate = hardware.flops_per_clock(dtype.real)
    if config.core == "simt":
        rate = min(rate, SIMT_FLOPS_PER_CLOCK * config.instruction_k)
    elif capability(hardware.arch) >= 90:  # where Ampere's f64 instruction has half the rate
        rate *= config.instruction_m / 16 if dtype.real == "f64" else HOPPER_MMA_SHARE
    rate /= dtype.parts**2
    # A multiprocessor has four tensor cores, and a warp alone on one leaves it gaps.
    warps = config.warps * blocks
    rate *= min(1, warps / 4) * (1 - 0.4 / max(4, warps))
    arithmetic = blocks * 2 * config.tile_m * config.tile_n * config.tile_k / rate

    fragments = config.warps * config.warp_k * sum(op.warp * op.size for op in config.operands)
    shared = blocks * (fragments + config.stage_bytes) / SMEM_BYTES_PER_CLOCK
    copies = sum(op.tile * config.tile_k / op.align for op in config.operands) / 32
    issue = blocks * copies * 8 / min(4, warps) + STEP_OVERHEAD
    # Short rows fetch half a line at a time.
    short = any(op.k_major and config.tile_k * op.size < 128 for op in config.operands)
    loads = blocks * loaded_bytes / L2_BYTES_PER_CLOCK * (1.15 if short else 1)
    latency = LOAD_LATENCY / max(0.5, config.stages - 1)
    spills = 1 + max(0, config.registers - 255) / 24
    return soft_max(arithmetic, shared, issue, loads, latency, sharpness=3) * spills


def predict_us(config: Config, problem: Problem, hardware: Hardware) -> float:
    """Waves of blocks, each a main loop and an epilogue, against the memory roofline."""
    cover = tiling(problem, *config.output_tile)
    resident = _resident(config, hardware)
    blocks, steps = cover.tiles * config.split_k, math.ceil(cover.depth / config.tile_k)
    steps_each = steps / config.split_k
    per_sm = blocks / hardware.sms
    if config.stream_k and config.split_k == 1:  # the steps are dealt out evenly
        if per_sm < 1:
            steps_each, per_sm = max(min(steps, 4), steps * per_sm), 1
    elif problem.kind == "trmm" or config.grid_waves > 1:  # uneven blocks, handed out as others end
        per_sm = max(1, per_sm + 0.5)
    else:
        per_sm = math.ceil(per_sm)
    together = min(resident, per_sm)

    size = config.operands[0].size
    loaded_bytes = (cover.rows + cover.columns) * config.tile_k * size
    step = _step_clocks(config, problem, hardware, together, loaded_bytes)
    store_width = 1 / 8 if config.exchange else config.align_c
    stores = cover.rows * cover.columns / (32 * store_width) * (1 if config.exchange else 4)
    ends = LOAD_LATENCY + config.warp_m * 12 + stores
    if problem.kind == "grouped":
        ends += LOAD_LATENCY  # the visitor reads sizes, and then pointers
    clocks = per_sm / together * (steps_each * step + ends)
    if problem.kind == "trmm":
        clocks = max(clocks, cover.longest / config.tile_k * step / together)
    if config.split_k > 1 or config.stream_k:
        peers = 1 if config.stream_k else config.split_k - 1
        clocks += peers * (2 * LOAD_LATENCY + config.tile_m * config.tile_n / 16)

    # Without a swizzle, a large grid walks down whole columns and loses A from the L2.
    streamed = (problem.n if config.transposed else problem.m) * problem.k * size
    thrash = (
        min(1, streamed / hardware.l2_bytes) * 0.06 / (8 if config.stream_k else config.swizzle)
    )
    launches = 1 + (config.split_k > 1 or config.stream_k or problem.kind == "grouped")
    blocks_us = clocks / hardware.clock_mhz * (1 + thrash)
    busy_us = soft_max(blocks_us, memory_us(problem, hardware), sharpness=3)
    shapes = instructions(config.core, config.dtype_a, capability(hardware.arch))
    deepest = max((k for _, _, k in shapes), default=config.instruction_k)
    return (busy_us + launches * LAUNCH_US) * (1 if config.instruction_k == deepest else 1.15)
