"""Reads the GPU's clock, and detects throttling and other programs' load. It changes nothing."""

import math
import resource
import time
from typing import Any

import pynvml
from cuda.bindings import driver as cu

from tiletune.runner.driver import Memory, call
from tiletune.runner.result import Result

OTHER_LOAD = "other_load"
PROBES = 4
DELAYED_S = 300e-6  # a probe takes about 10 us on an idle GPU, and a time slice over 1 ms
RECENT_S = 1.0

# NVML's reasons for a clock below its maximum, leaving out idleness and users' own settings.
_THROTTLES = {
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x20: "thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}


class Clocks:
    """Reads the state of the GPU whose context is current."""

    def __init__(self, pci_bus_id: str) -> None:
        self._stream = call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._word = Memory().allocate(4)
        self._handle: Any = None
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
        except pynvml.NVMLError:
            self._handle = None  # some containers hide NVML; the clock stays null
        self._delays = -math.inf, -math.inf  # when the last two were seen
        self._is_delayed()  # the first is slow

    def read(self) -> tuple[int | None, str | None]:
        """Return the clock in MHz, and what slowed the GPU. Our own work must have finished."""
        clock_mhz, reasons = self._throttling()
        if self._shared():
            reasons.append(OTHER_LOAD)
        return clock_mhz, ",".join(reasons) if reasons or clock_mhz else None

    def _throttling(self) -> tuple[int | None, list[str]]:
        if self._handle is None:
            return None, []
        try:
            clock_mhz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
            mask = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
        except pynvml.NVMLError:
            return None, []
        return clock_mhz, [name for bit, name in _THROTTLES.items() if mask & bit]

    def _shared(self) -> bool:
        """Detect another program's work, which makes a tiny operation wait for its time slice.

        NVML's list of processes would not tell: it counts idle ones, and a container hides the
        others. Work in bursts escapes most probes, so two recent delays count as well.
        """
        delayed, now = any(self._is_delayed() for _ in range(PROBES)), time.monotonic()
        if delayed:
            self._delays = self._delays[1], now
        return delayed or now - self._delays[0] < RECENT_S

    def _is_delayed(self) -> bool:
        """Time one tiny operation. A delay counts only if this thread kept its core meanwhile."""
        switches, started = _context_switches(), time.perf_counter()
        call("cuMemsetD32Async", self._word, 0, 1, self._stream)
        call("cuStreamSynchronize", self._stream)
        return time.perf_counter() - started > DELAYED_S and _context_switches() == switches


def _context_switches() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


def met_other_load(result: Result) -> bool:
    """Say whether another program used the GPU while this result was timed."""
    return OTHER_LOAD in (result.throttle or "")
