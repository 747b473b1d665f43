"""Compiles device code with NVRTC, in this process or in a pool of child processes."""

import ctypes
import os
from contextlib import suppress
from functools import cache

from cuda.bindings import nvrtc

from tiletune.codegen.nvcc import NICENESS, Compiled, arch_name
from tiletune.errors import TiletuneError
from tiletune.system.processes import Child, ProcessGroup, parent_connection

_MALLOC_THRESHOLDS = (-1, -3)  # glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD


def flags(capability: int) -> list[str]:
    """Return the options for a kernel that may use all the instructions of this architecture."""
    arch = arch_name(capability, arch_specific=True)
    return ["-std=c++17", f"-arch=sm_{arch}", "-default-device", "--ptxas-options=-v", "-w"]


@cache
def version() -> str:
    """Return the version of the NVRTC library that this process loads, such as `13.0`."""
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # the loader's exception types differ from release to release
        raise TiletuneError(
            "found no NVRTC library; run `pip install 'cuda-toolkit[nvrtc]'`"
        ) from error
    return f"{major}.{minor}"


def capabilities() -> list[int]:
    """Return the compute capabilities that NVRTC can build for."""
    return list(nvrtc.nvrtcGetSupportedArchs()[1])


def compile_cubin(source: str, options: list[str]) -> Compiled:
    """Compile one source file to a cubin, in this process."""
    if version() != "12.8":  # later ones would start the driver, and queue for its own cache
        options = [*options, "--no-cache"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            return Compiled(None, text)
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return Compiled(bytes(cubin), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Pool:
    """Gives each compiling thread a child process, since NVRTC's threads would share locks."""

    def __init__(self, processes: ProcessGroup) -> None:
        self._processes = processes
        self._idle: list[Child] = []

    def compile(self, source: str, capability: int) -> Compiled:
        """Compile one source file to a cubin. Several threads may call this at once."""
        try:
            child = self._idle.pop()
        except IndexError:
            child = self._processes.start_python(__name__)
        try:
            child.connection.send((source, flags(capability)))
            compiled: Compiled = child.connection.recv()
        except (EOFError, OSError):
            return Compiled(None, f"NVRTC's process ended with status {child.process.wait()}")
        self._idle.append(child)
        return compiled

    def close(self) -> None:
        while self._idle:
            self._idle.pop().stop()


def _serve() -> None:
    os.nice(NICENESS)
    for threshold in _MALLOC_THRESHOLDS:  # keep the heap, or each build would fault it in again
        ctypes.CDLL(None).mallopt(threshold, 32 << 20)
    with parent_connection() as parent, suppress(EOFError):
        while True:
            parent.send(compile_cubin(*parent.recv()))


if __name__ == "__main__":
    _serve()
