"""An estimate of `wgmma` kernels' times, for thousands of them at once."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiletune.space.cost import memory_us
from tiletune.space.dtypes import DTYPES
from tiletune.space.families.wgmma.config import (
    COST_TRAITS,
    LINE_BYTES,
    L2Hint,
    Persistence,
    WgmmaConfig,
)
from tiletune.space.fitted import Estimate, Fit
from tiletune.space.problem import Problem
from tiletune.space.target import KIB, REGISTERS_PER_SM, TARGETS, Hardware
from tiletune.space.workload import size_counts

Floats = NDArray[np.float64]


class Constants(NamedTuple):
    """In clock cycles and bytes."""

    clock_share: float  # of the nominal clock, in a short burst
    instruction_clocks: float  # the least between two of one warpgroup's instructions
    smem_rate: float
    l2_rate: float  # to all multiprocessors together
    lockstep_share: float  # of the requests that reach it, while all blocks are at the same k
    inbound_rate: float  # into one
    latency: float
    cluster_latency: float  # more, since a stage is refilled only when all its sharers are done
    step_overlap: float  # how well a step's activities hide behind the longest
    fetch_energy: float  # lost clocks for each byte from the L2
    step_clocks: float
    fragment_clocks: float  # a step that first loads registers, as in f32 and f64
    lone_share: float  # nobody fills the tensor cores while a lone consumer adds or loads
    mask_clocks: float  # for each of a consumer's rows, in a step on the diagonal
    staged_rate: float  # outputs a clock
    direct_rate: float  # 16-bit outputs fill only half of each sector that they touch
    ending_clocks: float
    partials_rate: float
    uneven_tiles: float  # how many more than the mean the busiest multiprocessor gets of experts'
    memory_share: float
    overlap: float  # how well the blocks' own time hides behind the memory's
    idle_relief: float  # idle multiprocessors leave power for the others
    launch_us: float


FIT = Fit(__file__, Constants)

SCALING_LOSS = 0.6  # from timing six tiles with and without block scales; it is not fitted
# For 4-bit weights, from the trials of the int4 and MXFP4 suites on an H200.
WIDENED_A_CLOCK, LONE_WIDENING, PACKED_STEP_CLOCKS = 46, 0.8, 200

# Clusters lie within one GPC of 16 or 18 multiprocessors, so larger ones leave some unused.
_USABLE_SHARE = np.array([0, 132, 132, 117, 120, 102, 102, 102, 102]) / 132


class Kernels:
    """Configurations for one problem, as a column for each trait and launch axis."""

    def __init__(self, configs: Sequence[WgmmaConfig]) -> None:
        self.configs, self.first = configs, configs[0]
        traits = np.frombuffer(b"".join(map(attrgetter("cost_traits"), configs)))
        columns = traits.reshape(len(configs), -1).T.copy()
        self._columns = dict(zip(COST_TRAITS, columns, strict=True))
        for name in ("raster", "l2_hint", "persistent"):
            self._columns[name] = np.fromiter(map(attrgetter(name), configs), float, len(configs))

    def __getattr__(self, name: str) -> Floats:
        return self._columns[name]


_last_space: Kernels | None = None


def columns(configs: Sequence[WgmmaConfig]) -> Kernels:
    """Those of the last whole space are kept, since it is estimated at one size after another."""
    global _last_space
    if not isinstance(configs, tuple):
        return Kernels(configs)
    if (kernels := _last_space) is None or kernels.configs is not configs:
        kernels = _last_space = Kernels(configs)
    return kernels


def predict_us(kernels: Kernels, problem: Problem, hardware: Hardware) -> Floats:
    found = estimate(kernels, problem, hardware, FIT.constants)
    return np.asarray(found.time_us * np.exp(FIT.correction(problem.kind, found)))


def estimate(c: Kernels, problem: Problem, hardware: Hardware, fit: Constants) -> Estimate:
    """Each multiprocessor's tiles, step by step, against the memory roofline."""
    size, kind = DTYPES[problem.dtype].size, problem.kind
    exchange, pingpong = c.exchange > 0, c.pingpong > 0
    span_m, span_n = c.tile_m * c.cluster_m, c.tile_n * c.cluster_n
    down = _covers(problem, np.where(exchange, span_n, span_m))
    across = np.ceil(problem.n / np.where(exchange, span_m, span_n))
    cluster = c.cluster_m * c.cluster_n * c.split_k
    sms = np.round(hardware.sms * _USABLE_SHARE[np.minimum(cluster, 8).astype(int)])
    blocks = down * across * cluster
    waves = blocks / sms
    per_sm = np.maximum(1, waves + fit.uneven_tiles) if kind == "grouped" else np.ceil(waves)
    together = np.minimum(_resident(c), per_sm)

    m, n = c.tile_m, c.tile_n
    if kind == "grouped":
        unit = np.maximum(c.width_step, 1)
        n = np.where(c.width_step > 0, _covers(problem, unit) * unit / down, n)
    if kind == "grouped" and c.first.block_scales:  # see `skips_blocks`
        unit = 64 * np.where(pingpong, 1, c.consumers)
        m = np.where(exchange | (c.cluster_m > 1), m, _covers(problem, unit) * unit / down)
    used = problem.batch * problem.m / down, problem.n / across
    used_m = np.where(exchange, used[1], used[0]) / c.cluster_m
    used_n = np.where(exchange, used[0], used[1]) / c.cluster_n
    loaded = (c.tile_m, n) if kind == "grouped" else (used_m, used_n)  # rows beyond an edge are not
    issuers = np.where(pingpong, 1, c.consumers) * together
    askers = np.minimum(blocks, sms) * np.where(waves > together, 1, fit.lockstep_share)
    step = _step_clocks(c, problem, hardware, fit, m, n, loaded, issuers, together, askers)

    rate = np.where((c.staged_store > 0) | (size > 2), fit.staged_rate, fit.direct_rate)
    ending = fit.ending_clocks + used_m * used_n / rate / c.split_k
    ending += c.partials_bytes / fit.partials_rate
    steps = np.ceil(problem.k / c.tile_k / c.split_k)
    clocks = per_sm * steps * step
    if kind == "trmm":
        # Tiles stop at the diagonal. Dealt out back and forth, each two waves of them end evenly.
        odd = waves % 2
        clocks = step * (
            steps * (waves / 2 + odd * (1 - odd / 2) / waves) + (per_sm - 1) * m / c.tile_k / 2
        )
        clocks += (
            per_sm
            * fit.mask_clocks
            * (m / np.where(pingpong, 1, c.consumers))
            * m
            / 64
            * (size == 2)
        )
    hidden = (pingpong | (together >= 2)) & (size <= 2)
    clocks += np.where(hidden, 0, (per_sm - 1) * ending)
    clock_mhz = hardware.clock_mhz * fit.clock_share
    occupied = np.minimum(1, blocks / per_sm / hardware.sms)
    busy_us = clocks / clock_mhz * occupied**fit.idle_relief
    streaming_us = memory_us(problem, hardware) * fit.memory_share
    main_us = _soft_max((busy_us, streaming_us), fit.overlap)
    time_us = main_us + ending / clock_mhz + fit.launch_us

    rereads = 1 - np.minimum(1, sum(count for _, count in size_counts(problem)) / down)
    several, bands = waves > 1, np.minimum(1, np.log2(np.maximum(1, np.minimum(waves, down))) / 2)
    multicast = c.cluster_m * c.cluster_n > 1
    evicts_all, transient = c.l2_hint == 1, c.persistent == 0
    dynamic = (c.persistent == Persistence.DYNAMIC.value) * several
    traits = {
        "long rows": c.tile_k * size > LINE_BYTES,
        "exchange": exchange,
        "pingpong": pingpong & several,
        "idle pingpong": pingpong & ~several,
        "one consumer": c.consumers == 1,
        "three consumers": c.consumers == 3,
        "two or three stages": np.maximum(0, 4 - c.stage_count),
        "bytes in flight": np.log2(c.smem_bytes / (227 * KIB)),
        "blocks together": together > 1,
        "tile_m": np.log2(m / 128),
        "tile_n": np.log2(n / 128),
        "multicast": multicast,
        "large cluster": cluster > 2,
        "split": c.split_k > 1,
        "staged store": c.staged_store,
        "widths": c.width_step > 0,
        "padding": np.log2(m * n / used_m / used_n) / 4,
        "idle multiprocessors": 1 - occupied,
        "tile's share": several / per_sm,
        "rereads": rereads,
        "rereads in one wave": rereads * ~several,
        "rereads by clusters": rereads * multicast,
        "multicast in one wave": multicast & ~several,
        "evicts first": evicts_all + (c.l2_hint == L2Hint.READ_ONCE.value) * (1 - rereads),
        "evicts what is reread": evicts_all * rereads,
        "evicts what is often reread": evicts_all * (rereads > 0.5),
        "a block a tile": transient * several,
        "a block a tile, unhidden": transient * several * pingpong,
        "a block a short tile": transient * (per_sm - 1) / time_us,
        "dynamic": dynamic,
        "dynamic, rereads": dynamic * rereads * ~multicast,
        "dynamic, rereads by clusters": dynamic * rereads * multicast,
        "low raster": bands * np.maximum(0, np.log2(8 / c.raster)),
        "high raster": bands * np.maximum(0, np.log2(c.raster / 8)),
    }
    return Estimate(time_us, (streaming_us / main_us) ** fit.overlap, traits)


def _step_clocks(
    c: Kernels,
    problem: Problem,
    hardware: Hardware,
    fit: Constants,
    m: Floats,
    n: Floats,
    loaded: tuple[Floats, Floats],
    issuers: Floats,
    together: Floats,
    askers: Floats,
) -> Floats:
    size = DTYPES[problem.dtype].size
    row_bytes = c.tile_k * size
    stored_share = 0.25 if c.first.weight_format else 1  # of the m side's size
    loaded_m, loaded_n = loaded[0] * stored_share, loaded[1] * c.first.parts_n
    fetched = (loaded_m / c.cluster_n + loaded_n / c.cluster_m) * row_bytes
    arithmetic = 2 * m * n * c.tile_k / hardware.flops_per_clock(problem.dtype)
    if c.first.promotes or problem.dtype == "f64":
        arithmetic = arithmetic / np.where(issuers < 2, fit.lone_share, 1)
    if c.first.block_scales:
        # The products of two scales, for each sum. A third consumer hides about half their time.
        run = np.where(c.exchange > 0, 4 if c.first.activation else 8, c.scale_run)
        arithmetic = arithmetic * (1 + SCALING_LOSS * 4 / run / np.where(issuers < 3, 1, 2))
    if c.first.weight_format:
        widening = m * c.tile_k / WIDENED_A_CLOCK / np.where(issuers < 2, LONE_WIDENING, 1)
        arithmetic = _soft_max((arithmetic, widening), 3) + PACKED_STEP_CLOCKS / together
    rereads = {"f32": 3, "f64": 4}.get(problem.dtype, 1) * m / 64
    inbound = (loaded_m + loaded_n) * row_bytes / fit.inbound_rate
    latency = fit.latency + fit.cluster_latency * (c.cluster_m * c.cluster_n > 1) + inbound
    limits = (
        arithmetic,
        m / 64 * row_bytes / 32 * fit.instruction_clocks / issuers,
        (m * stored_share + rereads * n) * row_bytes / fit.smem_rate,
        fetched * askers / fit.l2_rate,
        inbound,
        latency / (c.stage_count - 1) / together,
    )
    fixed = fit.step_clocks + fit.fragment_clocks * (size > 2)
    return np.asarray(_soft_max(limits, fit.step_overlap) + fetched * fit.fetch_energy + fixed)


def _resident(c: Kernels) -> Floats:
    by_memory = (TARGETS["sm90"].smem_bytes + KIB) // (c.smem_bytes + KIB)
    by_registers = REGISTERS_PER_SM // (c.threads * 8 * np.ceil(c.registers / 8))
    return np.asarray(np.maximum(1, np.minimum(by_memory, by_registers)))


def _soft_max(terms: Sequence[Floats | float], sharpness: float) -> Floats:
    return np.asarray(sum(term**sharpness for term in terms) ** (1 / sharpness))


def _covers(problem: Problem, spans: Floats) -> Floats:
    """How many spans of rows an average launch needs."""
    rows, counts = np.array([(size[0], count) for size, count in size_counts(problem)]).T
    whole = spans.astype(int)
    distinct, covers = np.flatnonzero(np.bincount(whole)), np.empty(whole.max() + 1)
    covers[distinct] = np.ceil(rows / distinct[:, None]) @ counts
    return np.asarray(covers[whole])
