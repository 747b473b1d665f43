"""Finds this machine's GPUs and describes them, without creating a CUDA context."""

from contextlib import suppress
from dataclasses import dataclass

from cuda.bindings import driver as cu

from tiletune.runner.driver import CudaError, call
from tiletune.space.target import Hardware, nearest_target


@dataclass(frozen=True)
class Device:
    """One GPU, as the driver describes it. `rates.with_measured_rates` completes `hardware`."""

    ordinal: int
    capability: int
    memory_bytes: int
    smem_bytes: int
    pci_bus_id: str
    uuid: str  # the same in every process and container
    driver_version: int  # 13000 for CUDA 13.0
    hardware: Hardware
    rates_error: str | None = None  # why its rates could not be measured

    @property
    def name(self) -> str:
        return self.hardware.name

    @property
    def kind(self) -> tuple[object, ...]:
        """The GPU's model and driver. Times are comparable only between GPUs of one kind."""
        return self.hardware.with_rates({}), self.capability, self.driver_version

    @property
    def driver_major(self) -> int:
        return self.driver_version // 1000

    @property
    def driver(self) -> str:
        """The newest CUDA version that the driver supports, such as `13.0`."""
        return f"{self.driver_major}.{self.driver_version % 1000 // 10}"


class NoDevice(Exception):
    """No GPU can be used. The message says why."""


def find_devices() -> list[Device]:
    """Return every visible GPU that can be used. Raise `NoDevice` if there is none."""
    devices = []
    with suppress(Exception):  # `find_device` says what is wrong
        call("cuInit", 0)
        for ordinal in range(call("cuDeviceGetCount")):
            with suppress(NoDevice):
                devices.append(find_device(ordinal))
    return devices or [find_device()]


def find_device(ordinal: int = 0) -> Device:
    """Describe the GPU with this ordinal. Raise `NoDevice` if it cannot be used."""
    try:
        call("cuInit", 0)
        handle = call("cuDeviceGet", ordinal)
    except CudaError as error:
        if error.name == "CUDA_ERROR_NO_DEVICE":
            raise NoDevice("the driver shows no device") from None
        raise NoDevice(f"the driver answers {error.name}") from None
    except Exception as error:  # the loader's exception types differ from release to release
        raise NoDevice("no NVIDIA driver is installed") from error

    def attribute(name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, handle))

    def text(function: str) -> str:
        return bytes(call(function, 128, handle)).partition(b"\0")[0].decode()

    name = text("cuDeviceGetName")
    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    if (target := nearest_target(capability)) is None:
        raise NoDevice(f"the {name} is sm{capability}, and tiletune starts at sm70")
    transfers_per_s = 2e3 * attribute("MEMORY_CLOCK_RATE")  # kHz, on both edges
    bandwidth_gbs = transfers_per_s * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8e9
    return Device(
        ordinal=ordinal,
        capability=capability,
        memory_bytes=int(call("cuDeviceTotalMem", handle)),
        smem_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        pci_bus_id=text("cuDeviceGetPCIBusId"),
        uuid=bytes(call("cuDeviceGetUuid", handle).bytes).hex(),
        driver_version=int(call("cuDriverGetVersion")),
        hardware=Hardware(
            name=name,
            arch=target.arch,
            sms=attribute("MULTIPROCESSOR_COUNT"),
            clock_mhz=attribute("CLOCK_RATE") / 1e3 or target.typical.clock_mhz,
            bandwidth_gbs=bandwidth_gbs or target.typical.bandwidth_gbs,
            l2_bytes=attribute("L2_CACHE_SIZE"),
        ),
    )
