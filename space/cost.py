"""The pieces that the families' cost models share: tile waste, waves and occupancy."""

import math
from dataclasses import dataclass
from functools import lru_cache

from tiletune.space.problem import Problem
from tiletune.space.target import KIB, REGISTERS_PER_SM, TARGETS, Hardware
from tiletune.space.workload import size_counts, traffic_bytes

ACHIEVED_BANDWIDTH = 0.9  # of the nominal rate, as a plain copy reaches it


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def soft_max(*terms: float, sharpness: float = 4) -> float:
    """Return the time of activities that overlap imperfectly: a little more than the longest."""
    return float(sum(term**sharpness for term in terms) ** (1 / sharpness))


@dataclass(frozen=True)
class Tiling:
    """How output tiles cover an average launch.

    Attributes:
        depth: The k that an average tile runs through.
        longest: The k that the longest tile runs through.
        rows, columns: The part of an average tile that lies inside the output.
    """

    tiles: float
    depth: float
    longest: int
    rows: float
    columns: float


@lru_cache(maxsize=8192)
def tiling(problem: Problem, rows: int, columns: int) -> Tiling:
    """Cover the output with tiles of `rows` by `columns`."""
    tiles = depth = used_rows = used_columns = 0.0
    for (m, n, k), count in size_counts(problem):
        down, across = ceil_div(m, rows), ceil_div(n, columns)
        tiles += count * down * across
        depth += count * down * across * k
        used_rows += count * m * across
        used_columns += count * n * down
    depth /= tiles
    if problem.kind == "trmm":  # a tile stops at the diagonal
        depth = min(depth, (depth + (rows if problem.side == "left" else columns)) / 2)
    return Tiling(tiles, depth, problem.k, used_rows / tiles, used_columns / tiles)


def resident_blocks(hardware: Hardware, threads: int, registers: int, smem_bytes: int) -> int:
    """Return how many blocks one multiprocessor holds at a time."""
    target = TARGETS[hardware.arch]
    by_memory = (target.smem_bytes + KIB) // (smem_bytes + KIB)  # the driver keeps 1 KiB a block
    by_registers = REGISTERS_PER_SM // (threads * 8 * math.ceil(registers / 8))
    return max(1, min(by_memory, by_registers, target.threads_per_sm // threads, 16))


def memory_us(problem: Problem, hardware: Hardware) -> float:
    """Return the time that the problem's unavoidable traffic takes."""
    return traffic_bytes(problem) / (hardware.bandwidth_gbs * 1e3 * ACHIEVED_BANDWIDTH)
