"""An estimate of a CUTLASS 2.x kernel's time. It is fitted to bf16 on an H100's tensor cores."""

import math
from typing import NamedTuple

from tiletune.space.config import Value
from tiletune.space.cost import Tiling, memory_us, resident_blocks, soft_max, tiling
from tiletune.space.dtypes import DTYPES
from tiletune.space.families.cutlass2x.config import Cutlass2xConfig as Config
from tiletune.space.families.cutlass2x.instructions import instructions
from tiletune.space.fitted import Estimate, Fit
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware, capability

SIMT_FLOPS_PER_CLOCK = 128
SHALLOW_TWIN = 1.1  # at best it equals the same kernel with a deeper instruction: not worth a build
STREAM_K_STEPS = 2  # the fewest that CUTLASS gives a block


class Constants(NamedTuple):
    """The model's fitted constants, in clock cycles and bytes."""

    hopper_share: float  # of the peak, which only wgmma reaches
    lone_warp_gaps: float  # a warp alone on a tensor core leaves it idle for so long
    smem_rate: float
    inbound_rate: float  # into one multiprocessor
    short_rows: float  # they fetch half a line at a time
    copy_clocks: float  # to issue one warp's copy
    step_clocks: float  # a barrier, and address arithmetic
    latency: float  # of device memory, under load
    step_overlap: float  # how well a step's activities hide behind the longest
    ending_clocks: float
    row_clocks: float  # for each of a warp's rows, on their way through shared memory
    store_clocks: float
    exchanged_store_clocks: float
    visitor_clocks: float  # a grouped kernel reads sizes, and then pointers
    slice_clocks: float  # one slice of k waits for the last
    partial_clocks: float  # for each sum that it hands on
    fixup_clocks: float  # as these two, under stream-K
    fixup_partial_clocks: float
    memory_share: float
    overlap: float  # how well the blocks' own time hides behind the memory's
    launch_us: float
    second_launch_us: float  # a memset, or the kernel that describes the groups


FIT = Fit(__file__, Constants)


def guess_launch(config: Config, problem: Problem, hardware: Hardware) -> dict[str, Value]:
    """Swizzle a grid of several waves, and split a long k while most multiprocessors would idle."""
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


def predict_us(config: Config, problem: Problem, hardware: Hardware) -> float:
    found = estimate(config, problem, hardware, FIT.constants)
    correction = FIT.correction(problem.kind, found) if config.core == "mma" else 0
    twin = SHALLOW_TWIN if found.traits["shallow instruction"] else 1
    return float(found.time_us * math.exp(correction) * twin)


def estimate(config: Config, problem: Problem, hardware: Hardware, fit: Constants) -> Estimate:
    """Estimate the time from the waves of blocks, or from the memory traffic if that is slower."""
    cover = tiling(problem, *config.output_tile)
    registers = min(config.registers, 255)
    resident = resident_blocks(hardware, config.threads, registers, config.smem_bytes)
    per_sm, steps, peers = _shares(config, problem, hardware, cover)
    together = min(resident, per_sm)

    size = config.operands[0].size
    loaded_bytes = (cover.rows + cover.columns) * config.tile_k * size
    step = _step_clocks(config, problem, hardware, fit, together, loaded_bytes)
    store = fit.exchanged_store_clocks if config.exchange else fit.store_clocks / config.align_c
    ends = fit.ending_clocks + config.warp_m * fit.row_clocks + cover.rows * cover.columns * store
    ends += fit.visitor_clocks * (problem.kind == "grouped")
    clocks = per_sm / together * (steps * step + ends)
    if problem.kind == "trmm":
        clocks = max(clocks, cover.longest / config.tile_k * step / together)
    sums = config.tile_m * config.tile_n
    if config.stream_k:
        after = min(1, peers) * fit.fixup_clocks + peers * sums * fit.fixup_partial_clocks
    else:
        after = peers * (fit.slice_clocks + sums * fit.partial_clocks)

    # Without a swizzle, a large grid walks down whole columns and loses A from the L2.
    streamed = (problem.n if config.transposed else problem.m) * problem.k * size
    thrash = min(1, streamed / hardware.l2_bytes) / (8 if config.stream_k else config.swizzle)
    streaming_us = memory_us(problem, hardware) * fit.memory_share
    busy_us = clocks / hardware.clock_mhz * (1 + 0.06 * thrash)
    main_us = soft_max(busy_us, streaming_us, sharpness=fit.overlap)
    set_up = config.split_k > 1 or config.stream_k or problem.kind == "grouped"
    time_us = main_us + after / hardware.clock_mhz + fit.launch_us + set_up * fit.second_launch_us

    shapes = instructions(config.core, config.dtype_a, capability(hardware.arch))
    shallow = config.instruction_k < max((k for _, _, k in shapes), default=0)
    row_bytes = config.tile_k * size
    traits = {
        "shallow instruction": shallow,
        "row bytes": math.log2(row_bytes / 64),
        "short rows": row_bytes < 64,
        "through registers": not config.multistage,
        "three stages": config.stages == 3,
        "stages": math.log2(config.stages / 4),
        "bytes in flight": math.log2(together * config.smem_bytes / 100_000),
        "blocks together": math.log2(together),
        "warps": math.log2(config.warps / 4),
        "few warps": max(0, math.log2(4 / (config.warps * together))),
        "sliced k": config.warp_k < config.tile_k,
        "warp_m": math.log2(config.warp_m / 32),
        "warp_n": math.log2(config.warp_n / 32),
        "oblong warp": abs(math.log2(config.warp_m / config.warp_n)),
        "oblong tile": abs(math.log2(config.tile_m / config.tile_n)),
        "tile": math.log2(sums / 8192),
        "padding": math.log2(sums / cover.rows / cover.columns) / 4,
        "rereads": 1 - min(1, cover.rows / (problem.m / (problem.groups or 1))),
        "exchange": config.exchange,
        "stream-K": config.stream_k,
        "split": config.split_k > 1,
        "idle multiprocessors": max(0, 1 - cover.tiles * (1 + peers) / hardware.sms),
        "tile's share": together / per_sm,
        "one grid wave": problem.kind == "grouped" and config.grid_waves == 1,
        "two grid waves": config.grid_waves == 2,
        "swizzle": 0 if config.stream_k else math.log2(config.swizzle),
    }
    return Estimate(time_us, (streaming_us / main_us) ** fit.overlap, traits)


def _shares(
    config: Config, problem: Problem, hardware: Hardware, cover: Tiling
) -> tuple[float, float, float]:
    """A multiprocessor's blocks, a block's steps, and the other blocks that add to its tile."""
    steps = math.ceil(cover.depth / config.tile_k) / config.split_k
    per_sm, peers = cover.tiles * config.split_k / hardware.sms, config.split_k - 1.0
    if config.stream_k and config.split_k == 1:  # the steps are dealt out evenly
        if per_sm >= 1:
            return per_sm, steps, 1.0
        each = max(min(steps, STREAM_K_STEPS), steps * per_sm)
        return 1, each, steps / each
    if problem.kind == "trmm" or config.grid_waves > 1:  # uneven blocks, handed out as others end
        return max(1, per_sm + 0.5), steps, peers
    return math.ceil(per_sm), steps, peers


def _step_clocks(
    config: Config,
    problem: Problem,
    hardware: Hardware,
    fit: Constants,
    blocks: float,
    loaded_bytes: float,
) -> float:
    """One step along k of `blocks` blocks that share a multiprocessor."""
    dtype = DTYPES[problem.dtype]
    rate = hardware.flops_per_clock(dtype.real)
    if config.core == "simt":
        rate = min(rate, SIMT_FLOPS_PER_CLOCK * config.instruction_k)
    elif capability(hardware.arch) >= 90:  # where Ampere's f64 instruction has half the rate
        rate *= config.instruction_m / 16 if dtype.real == "f64" else fit.hopper_share
    rate /= dtype.parts**2
    warps = config.warps * blocks  # a multiprocessor has four tensor cores
    rate *= min(1, warps / 4) / (1 + fit.lone_warp_gaps / max(4, warps))
    arithmetic = blocks * 2 * config.tile_m * config.tile_n * config.tile_k / rate

    fragments = config.warps * config.warp_k * sum(op.warp * op.size for op in config.operands)
    shared = blocks * (fragments + config.stage_bytes) / fit.smem_rate
    copies = sum(op.tile * config.tile_k / op.align for op in config.operands) / 32
    issue = blocks * copies * fit.copy_clocks / min(4, warps) + fit.step_clocks
    short = any(op.k_major and config.tile_k * op.size < 128 for op in config.operands)
    loads = blocks * loaded_bytes / fit.inbound_rate * (fit.short_rows if short else 1)
    latency = fit.latency / max(0.5, config.stages - 1)
    spills = 1 + max(0, config.registers - 255) / 24
    return soft_max(arithmetic, shared, issue, loads, latency, sharpness=fit.step_overlap) * spills
