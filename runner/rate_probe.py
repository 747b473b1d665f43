"""Measures how many FLOPs a multiprocessor's tensor cores do in one clock, for each type.

The kernels count the multiprocessor's own clocks, so a power cap or a locked clock does not change
the result. Each block of several short launches gives a sample. The upper quartile is taken, which
leaves out the blocks that another program slowed or interrupted.

`rates.py` runs this module as a child process, which keeps the CUDA context out of the caller.
"""

import ctypes
import statistics
import struct
from pathlib import Path

from tiletune.codegen import nvrtc
from tiletune.errors import TiletuneError
from tiletune.runner.device import Device
from tiletune.runner.driver import CudaError, Memory, Stream, call
from tiletune.system.processes import parent_connection

SOURCE = Path(__file__).with_suffix(".cu")
THREADS = 512
LAUNCHES = 8  # of each kernel; one takes about 40 us on an H100

# sm70's parts all have the same rates. On sm100 only tcgen05 instructions reach the peak of the
# narrower types, and the probe has none. Where f64 is missing, it has no tensor cores.
_TYPES = {
    "sm75": ("f16", "s8"),
    "sm80": ("f16", "tf32", "s8", "f64"),
    "sm86": ("f16", "tf32", "s8"),
    "sm89": ("f16", "tf32", "e4m3", "s8"),
    "sm90": ("f16", "tf32", "e4m3", "s8", "f64"),
    "sm100": ("f64",),
    "sm120": ("f16", "tf32", "e4m3", "s8"),
}


class _Arguments(ctypes.Structure):
    _fields_ = (("results", ctypes.c_void_p), ("zero", ctypes.c_uint32))


def measured_types(arch: str) -> tuple[str, ...]:
    """Return the types whose rates can be measured on this architecture."""
    return _TYPES.get(arch, ())


def compile_probe(capability: int) -> bytes:
    """Compile the probe's kernels to a cubin."""
    compiled = nvrtc.compile_cubin(SOURCE.read_text(), nvrtc.flags(capability))
    if compiled.binary is None:
        raise TiletuneError(f"NVRTC {nvrtc.version()} said: {compiled.log.strip()[:400]}")
    return compiled.binary


def measure(device: Device) -> dict[str, float]:
    """Return the FLOPs per multiprocessor and clock, by type. This creates a CUDA context."""
    cubin = compile_probe(device.capability)
    stream, memory, blocks = Stream(device.ordinal), Memory(), device.hardware.sms
    module = call("cuModuleLoadData", cubin)
    launch_bytes = 16 * blocks
    results = memory.allocate(LAUNCHES * launch_bytes)
    rates = {}
    for dtype in measured_types(device.hardware.arch):
        function = call("cuModuleGetFunction", module, dtype.encode())
        for launch in range(LAUNCHES):
            arguments = _Arguments(results + launch * launch_bytes, 0)
            stream.launch(function, (blocks, 1), THREADS, arguments)
        counts = struct.iter_unpack("QQ", stream.download(results, LAUNCHES * launch_bytes))
        samples = [flops / max(1, clocks) for flops, clocks in counts]
        rates[dtype] = statistics.quantiles(samples, n=4)[-1]
        if not rates[dtype]:
            raise TiletuneError(f"the {dtype} probe gave a wrong product")
    memory.close()
    return rates


if __name__ == "__main__":
    with parent_connection() as parent:
        try:
            parent.send(measure(parent.recv()))
        except (TiletuneError, CudaError) as error:
            parent.send(str(error))
