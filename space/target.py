"""Describes an architecture's limits (`Target`) and the speed of one GPU model (`Hardware`)."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from tiletune.errors import require_choice
from tiletune.space.dtypes import DTYPES
from tiletune.space.problem import Problem
from tiletune.space.workload import traffic_bytes

KIB = 1024
REGISTERS_PER_SM = 65536
GRID_LIMIT = 65535  # blocks along a grid's y and z

# The field of `Hardware` that holds each type's measured rate.
_RATE_FIELDS = {"f16": "f16_rate", "bf16": "f16_rate", "tf32": "tf32_rate", "f64": "f64_rate"}
_RATE_FIELDS |= {"e4m3": "fp8_rate", "e5m2": "fp8_rate", "s8": "s8_rate"}


@dataclass(frozen=True)
class Hardware:
    """The peak rates of one GPU model. Predicted times depend on it; legality never does.

    The fields that end in `_rate` are FLOPs per multiprocessor and clock. Each is set only where
    a measurement differed from the architecture's usual rate.
    """

    name: str
    arch: str
    sms: int
    clock_mhz: float
    bandwidth_gbs: float
    l2_bytes: int
    f16_rate: int | None = None
    tf32_rate: int | None = None
    fp8_rate: int | None = None
    s8_rate: int | None = None
    f64_rate: int | None = None

    def flops_per_clock(self, dtype: str) -> float:
        """Return one multiprocessor's peak on the fastest unit that multiplies `dtype`."""
        dtype = DTYPES[dtype].real
        if dtype == "f32":  # three tf32 products, or the CUDA cores if they are faster
            cuda_cores = 128 if self.arch in ("sm70", "sm75", "sm80") else 256
            return max(self.flops_per_clock("tf32") / 3, cuda_cores)
        half, double = _RATES[self.arch]
        measured: int | None = getattr(self, _RATE_FIELDS[dtype])
        return measured or (double if dtype == "f64" else half * 2 / DTYPES[dtype].size)

    def roofline_us(self, problem: Problem) -> float:
        """Return the time of the arithmetic or of the memory traffic, whichever is longer."""
        rate = self.flops_per_clock(problem.dtype) * self.sms * self.clock_mhz
        return max(problem.flops / rate, traffic_bytes(problem) / (self.bandwidth_gbs * 1e3))

    def with_rates(self, rates: Mapping[str, int]) -> Self:
        """Return this GPU with these rates, by type, and its architecture's for the other types."""
        fields: dict[str, Any] = dict.fromkeys(_RATE_FIELDS.values())
        usual = replace(self, **fields)
        for dtype, rate in rates.items():
            if rate != usual.flops_per_clock(dtype):
                fields[_RATE_FIELDS[dtype]] = rate
        return replace(self, **fields)

    def to_json(self) -> str:
        """Return the form that a study stores. Rates that are not set are left out."""
        return json.dumps({key: value for key, value in asdict(self).items() if value is not None})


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
        """The compute capability: 80 for sm80."""
        return capability(self.arch)

    @property
    def runs_arch_specific(self) -> bool:
        """Whether kernels that use this architecture's own instructions run where they are timed.

        For a later GPU that it does not know, such as sm107, CUTLASS builds a stub that faults.
        """
        return self.timed_on in (None, self.capability, *_SAME_INSTRUCTIONS.get(self.arch, ()))


def capability(arch: str) -> int:
    """Return the number in an architecture's name."""
    return int(arch.removeprefix("sm"))


# The later GPUs for which CUTLASS 4.2 enables an architecture's own instructions too
# (cute/arch/config.hpp).
_SAME_INSTRUCTIONS = {"sm100": (103, 110), "sm120": (121,)}

# The usual FLOPs per multiprocessor and clock: 16-bit tensor cores with f32 sums, and f64.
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
    """Return the target for a name such as `sm80`, `sm_80`, `Sm80` or `sm90a`."""
    name = str(arch).lower().replace("_", "").removesuffix("a")
    if name not in TARGETS:
        require_choice("architecture", arch, TARGETS)
    return TARGETS[name]


def nearest_target(device_capability: int) -> Target | None:
    """Return the newest target that is no newer than this compute capability."""
    older = [target for target in TARGETS.values() if target.capability <= device_capability]
    return older[-1] if older else None
