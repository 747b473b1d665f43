"""Checks that the CUDA libraries in this environment can run on a GPU and its driver.

A plain `pip install` takes the newest CUDA wheels, whatever the driver. A library runs only on a
driver of its own major version or a later one, and CUDA 13 has dropped the GPUs before sm75.
"""

from contextlib import suppress
from importlib import metadata

from tiletune.codegen import nvrtc
from tiletune.codegen.toolchain import newest_cuda
from tiletune.errors import TiletuneError
from tiletune.runner.baselines import cublas
from tiletune.runner.device import Device

OLDEST_CUDA = 12
LIBRARIES = ("cuda-bindings", "NVRTC", "cuBLAS")

# From CUDA 13 on these wheels have no suffix such as `-cu12`. Installing the older ones therefore
# leaves them in place, and the loader would go on preferring them.
_UNSUFFIXED_WHEELS = ("nvidia-cublas", "nvidia-cuda-nvrtc")


def library_version(name: str) -> str:
    """Return the version of one of `LIBRARIES`, as this process would load it."""
    if name == "NVRTC":
        return nvrtc.version()
    return cublas.version() if name == "cuBLAS" else metadata.version(name)


def require_libraries(device: Device, *names: str) -> None:
    """Raise, with the command that mends it, unless these (by default all) suit the GPU."""
    if device.driver_major < OLDEST_CUDA:
        raise TiletuneError(
            f"the driver is for CUDA {device.driver}, and tiletune needs CUDA {OLDEST_CUDA} or "
            f"later; update the NVIDIA driver"
        )
    newest = newest_cuda(device.capability, device.driver_major) or device.driver_major
    versions = {name: library_version(name) for name in names or LIBRARIES}
    if too_new := [f"{name} {each}" for name, each in versions.items() if _major(each) > newest]:
        limit = f"the CUDA {device.driver} driver"
        if newest < device.driver_major:
            limit = f"an sm{device.capability} GPU"
        raise TiletuneError(
            f"{', '.join(too_new)} {'are' if too_new[1:] else 'is'} too new for {limit}; "
            f"run `{_downgrade_command(newest)}`"
        )
    if "NVRTC" in versions and device.capability not in nvrtc.capabilities():
        raise TiletuneError(
            f"NVRTC {versions['NVRTC']} cannot build for sm{device.capability}; run "
            f"`pip install --upgrade {_requirements(newest)}`"
        )


def require_nvrtc(driver_major: int | None) -> None:
    """Raise unless the cubins that NVRTC builds here run on another machine's driver."""
    if driver_major is not None and _major(nvrtc.version()) > driver_major:
        raise TiletuneError(
            f"NVRTC {nvrtc.version()} is too new for the GPUs' CUDA {driver_major} driver; run "
            f"`{_downgrade_command(driver_major)}`"
        )


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _requirements(major: int) -> str:
    return f"'cuda-toolkit[nvrtc,cublas]=={major}.*' 'cuda-python=={major}.*'"


def _downgrade_command(major: int) -> str:
    installed = []
    for wheel in _UNSUFFIXED_WHEELS:
        with suppress(metadata.PackageNotFoundError):
            if _major(metadata.version(wheel)) > major:
                installed.append(wheel)
    removal = f"pip uninstall -y {' '.join(installed)} && " if installed else ""
    return f"{removal}pip install {_requirements(major)}"
