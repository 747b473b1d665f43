"""How many compilers this machine can run at once."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores that we may run on, within a container's quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no file, or "max"
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory_bytes() -> int:
    """The free memory, within a container's limit."""
    memory: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        memory = min(memory, int((_CGROUP / "memory.max").read_text()))
    return memory


def parallel_jobs(bytes_each: int) -> int:
    return max(1, min(usable_cores(), usable_memory_bytes() // bytes_each))
