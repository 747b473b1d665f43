"""Architectures: what they allow (`Target`) and how fast one of their GPUs is (`Hardware`)."""

from dataclasses import dataclass

from tiletune.errors import require_choice
from tiletune.space.dtypes import DTYPES
from tiletune.space.problem import Problem
from tiletune.space.workload import traffic_bytes

KIB = 1024
REGISTERS_PER_SM = 65536
GRID_LIMIT = 65535  # blocks along a grid's y and z


@dataclass(frozen=True)
class Hardware:
    """One GPU model, at its nominal rates. Speed depends on it; legality never does."""

    name: str
    arch: str
    sms: int
    clock_mhz: float
    bandwidth_gbs: float
    l2_bytes: int

    def flops_per_clock(self, dtype: str) -> float:
        """One multiprocessor's peak on the fastest unit that multiplies `dtype`."""
        dtype = DTYPES[dtype].real
        half, double = _RATES[self.arch]
        if dtype == "f64":
            return double
        if dtype == "f32":  # three tf32 products, or the ordinary cores if they are faster
            return max(half / 6, 128 if self.arch in ("sm70", "sm75", "sm80") else 256)
        return half * 2 / DTYPES[dtype].size

    def roofline_us(self, problem: Problem) -> float:
        """The time of the arithmetic or of the memory traffic, whichever is longer."""
        rate = self.flops_per_clock(problem.dtype) * self.sms * self.clock_mhz
        return max(problem.flops / rate, traffic_bytes(problem) / (self.bandwidth_gbs * 1e3))


@dataclass(frozen=True)
class Target:
    """An architecture's limits.

    Attributes:
        smem_bytes: The most shared memory that one block can have.
        typical: The GPU that the cost model assumes when none is present.
        timed_on: The compute capability of the GPU that will run the kernels, if there is one.
    """

    arch: str
    smem_bytes: int
    threads_per_sm: int
    typical: Hardware
    timed_on: int | None = None

    @property
    def capability(self) -> int:
        """80 for sm80."""
        return capability(self.arch)


def capability(arch: str) -> int:
    """The number in an architecture's name."""
    return int(arch.removeprefix("sm"))


# FLOPs per multiprocessor and clock: 16-bit tensor cores with f32 sums, and f64.
_RATES = {
    "sm70": (1024, 64),
    "sm75": (1024, 4),
    "sm80": (2048, 128),
    "sm86": (1024, 4),
    "sm89": (1024, 4),
    "sm90": (4096, 256),
    "sm100": (8192, 128),
    "sm120": (1024, 4),
}

TARGETS = {
    arch: Target(arch, smem_kib * KIB, threads, Hardware(name, arch, sms, mhz, gbs, l2_mib << 20))
    for arch, smem_kib, threads, name, sms, mhz, gbs, l2_mib in (
        ("sm70", 96, 2048, "V100", 80, 1530, 900, 6),
        ("sm75", 64, 1024, "T4", 40, 1590, 320, 4),
        ("sm80", 163, 2048, "A100", 108, 1410, 2039, 40),
        ("sm86", 99, 1536, "A40", 84, 1740, 696, 6),
        ("sm89", 99, 1536, "L40S", 142, 2520, 864, 96),
        ("sm90", 227, 2048, "H100", 132, 1980, 3352, 50),
        ("sm100", 227, 2048, "B200", 148, 1965, 8000, 126),
        ("sm120", 99, 1536, "RTX PRO 6000", 188, 2617, 1792, 128),
    )
}


def find_target(arch: str) -> Target:
    """The target of a name such as `sm80`, `sm_80`, `Sm80` or `sm90a`."""
    name = str(arch).lower().replace("_", "").removesuffix("a")
    if name not in TARGETS:
        require_choice("architecture", arch, TARGETS)
    return TARGETS[name]


def nearest_target(device_capability: int) -> Target | None:
    """The newest target that a GPU of this compute capability can stand for."""
    older = [target for target in TARGETS.values() if target.capability <= device_capability]
    return older[-1] if older else None
