"""Reading the GPU's clock and throttling. They are recorded, and never changed."""

from typing import Any

import pynvml

# NVML's reasons for a clock below its maximum, leaving out idleness and users' own settings.
_THROTTLES = {
    0x04: "power_cap",
    0x08: "hardware_slowdown",
    0x20: "thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}


class Clocks:
    def __init__(self, pci_bus_id: str) -> None:
        self._handle: Any = None
        try:
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(pci_bus_id)
        except pynvml.NVMLError:
            self._handle = None  # some containers hide NVML; the columns stay null

    def read(self) -> tuple[int | None, str | None]:
        """The multiprocessors' clock in MHz, and the reasons for any throttling."""
        if self._handle is None:
            return None, None
        try:
            clock_mhz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
            mask = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
        except pynvml.NVMLError:
            return None, None
        return clock_mhz, ",".join(name for bit, name in _THROTTLES.items() if mask & bit)
