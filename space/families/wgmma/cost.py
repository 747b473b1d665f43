"""An analytic estimate of `wgmma` kernels' times, for thousands of them at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiletune.space.cost import memory_us
from tiletune.space.dtypes import DTYPES
from tiletune.space.families.wgmma.config import COST_TRAITS, WgmmaConfig
from tiletune.space.problem import Problem
from tiletune.space.target import KIB, REGISTERS_PER_SM, TARGETS, Hardware
from tiletune.space.workload import size_counts

Floats = NDArray[np.float64]


class Constants(NamedTuple):
    """In clock cycles and bytes. `benchmarks/fit_cost.py` fits them to H100 timings."""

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
_USABLE_SHARE = np.array([0, 132, 132, 117, 120, 102, 102, 102, 102]) / 132


class Kernels:
    """Configurations for one problem, as a column for each trait and launch axis."""

    def __init__(self, configs: Sequence[WgmmaConfig]) -> None:
        self.first = configs[0]
        traits = np.frombuffer(b"".join([config.cost_traits for config in configs]))
        self._columns = dict(zip(COST_TRAITS, traits.reshape(len(configs), -1).T, strict=True))
        for name in ("raster", "l2_hint", "persistent"):
            self._columns[name] = np.array([getattr(config, name) for config in configs], float)

    def __getattr__(self, name: str) -> Floats:
        return self._columns[name]


def _soft_max(terms: Sequence[Floats | float], sharpness: float) -> Floats:
    return np.asarray(sum(term**sharpness for term in terms) ** (1 / sharpness))


def _covers(problem: Problem, spans: Floats) -> Floats:
    """How many spans of rows an average launch needs."""
    sizes = size_counts(problem)
    rows, counts = np.array([(size[0], count) for size, count in sizes]).T
    distinct, index = np.unique(spans, return_inverse=True)
    return np.asarray((np.ceil(rows / distinct[:, None]) @ counts)[index])


def predict_us(c: Kernels, problem: Problem, hardware: Hardware, fit: Constants = FITTED) -> Floats:
    """Each multiprocessor's tiles, step by step, against the memory roofline."""
    size, kind, target = DTYPES[problem.dtype].size, problem.kind, TARGETS["sm90"]
    exchange, pingpong = c.exchange > 0, c.pingpong > 0
    span_m, span_n = c.tile_m * c.cluster_m, c.tile_n * c.cluster_n
    rows, columns = np.where(exchange, span_n, span_m), np.where(exchange, span_m, span_n)
    down, across = _covers(problem, rows), np.ceil(problem.n / columns)
    depth = np.full(len(rows), float(problem.k))
    if kind == "trmm":  # a tile stops at the diagonal
        depth = np.minimum(depth, (depth + span_m) / 2)

    cluster = c.cluster_m * c.cluster_n * c.split_k
    sms = np.round(hardware.sms * _USABLE_SHARE[np.minimum(cluster, 8).astype(int)])
    blocks = down * across * cluster
    per_sm = np.ceil(blocks / sms)
    if kind != "gemm":  # uneven tiles end unevenly
        per_sm = np.maximum(1, blocks / sms + (0.5 if kind == "grouped" else 0.2))
    by_memory = (target.smem_bytes + KIB) // (c.smem_bytes + KIB)
    by_registers = REGISTERS_PER_SM // (c.threads * 8 * np.ceil(c.registers / 8))
    together = np.minimum(np.maximum(1, np.minimum(by_memory, by_registers)), per_sm)
    issuers = np.where(pingpong, 1, c.consumers) * together

    m, n, row_bytes = c.tile_m, c.tile_n, c.tile_k * size
    if kind == "grouped":
        step = np.maximum(c.width_step, 1)
        n = np.where(c.width_step > 0, _covers(problem, step) * step / down, n)
        loaded_m, loaded_n = m, n
    else:  # rows beyond the edge are not loaded
        used = problem.batch * problem.m / down, problem.n / across
        loaded_m = np.where(exchange, used[1], used[0]) / c.cluster_m
        loaded_n = np.where(exchange, used[0], used[1]) / c.cluster_n
    outputs = loaded_m * loaded_n
    loaded_n = loaded_n * c.first.parts_n
    fetched = (loaded_m / c.cluster_n + loaded_n / c.cluster_m) * row_bytes

    arithmetic = 2 * m * n * c.tile_k / hardware.flops_per_clock(problem.dtype)
    if c.first.promotes or problem.dtype == "f64":
        # Nobody fills the tensor cores while a lone consumer adds or loads.
        arithmetic = arithmetic * np.where(issuers < 2, 1.35, 1)
    rereads = {"f32": 3, "f64": 4}.get(problem.dtype, 1) * m / 64
    limits = (
        arithmetic,
        m / 64 * row_bytes / 32 * fit.instruction_clocks / issuers,
        (m + rereads * n) * row_bytes / fit.smem_rate,
        fetched * np.minimum(blocks, sms) / fit.l2_rate,
        (loaded_m + loaded_n) * row_bytes / fit.inbound_rate,
        fit.latency / (c.stage_count - 1) / together,
    )
    step = _soft_max(limits, 8) + fetched * fit.fetch_energy + fit.step_clocks
    step += fit.fragment_clocks * (size > 2)
    steps = np.ceil(depth / c.tile_k / c.split_k)

    # Straight from registers, 16-bit outputs fill only half of each sector that they touch.
    rate = np.where((c.staged_store > 0) | (size > 2), fit.staged_rate, fit.direct_rate)
    ending = fit.ending_clocks + outputs / rate / c.split_k + c.partials_bytes / fit.partials_rate
    hidden = (pingpong | (together >= 2)) & (size <= 2)
    clocks = per_sm * steps * step + np.where(hidden, 0, (per_sm - 1) * ending)
    if kind == "trmm":
        clocks = np.maximum(clocks, problem.k / c.tile_k * step)
    clock_mhz = hardware.clock_mhz * fit.clock_share
    busy_us = clocks / clock_mhz * np.minimum(1, blocks / per_sm / hardware.sms) ** fit.idle_relief
    streaming_us = memory_us(problem, hardware) * fit.memory_share
    fixed_us = ending / clock_mhz + fit.launch_us + fit.cluster_us * (cluster > 1)
    time_us = _soft_max((busy_us, streaming_us), fit.overlap) + fixed_us
    # With one tile a block, ping-pong is a lone consumer and an idle one: nothing new to try.
    return np.asarray(time_us * np.where(pingpong & (per_sm <= 1), 1.1, 1))
