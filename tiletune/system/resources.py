"""Works out how many compilers this machine's cores and memory allow at once."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Count the cores that we may run on, within a container's quota."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no file, or "max"
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory_bytes() -> int:
    """Return the free memory, within a container's limit."""
    memory: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        memory = min(memory, int((_CGROUP / "memory.max").read_text()))
    return memory


def parallel_jobs(bytes_each: int) -> int:
    """Return how many jobs of this size can run at once, and at least 1."""
    return max(1, min(usable_cores(), usable_memory_bytes() // bytes_each))


class MemoryBudget:
    """Shares the free memory among compilers. One that needs more than all of it runs alone."""

    def __init__(self) -> None:
        self.total_bytes = usable_memory_bytes()
        self._lent_bytes = 0
        self._returned = threading.Condition()

    @contextmanager
    def lend(self, size: int) -> Iterator[None]:
        """Wait until so many bytes are free, and reserve them for the block."""
        with self._returned:
            self._returned.wait_for(
                lambda: not self._lent_bytes or self._lent_bytes + size <= self.total_bytes
            )
            self._lent_bytes += size
        try:
            yield
        finally:
            with self._returned:
                self._lent_bytes -= size
                self._returned.notify_all()
