"""Compiling device code with NVRTC, in this process or in a pool of helpers."""

import base64
import ctypes
import json
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache

from cuda.bindings import nvrtc

from tiletune.codegen.nvcc import NICENESS, Compiled
from tiletune.errors import TiletuneError
from tiletune.system.processes import ProcessGroup

_MALLOC_THRESHOLDS = (-1, -3)  # glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD


def flags(capability: int) -> list[str]:
    """The `a` opens the instructions that only this architecture has."""
    return ["-std=c++17", f"-arch=sm_{capability}a", "-default-device", "--ptxas-options=-v", "-w"]


@cache
def version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # the loader's own types differ from release to release
        raise TiletuneError(
            "found no NVRTC library; run `pip install 'cuda-toolkit[nvrtc]'`"
        ) from error
    return f"{major}.{minor}"


def compile_cubin(source: str, options: list[str]) -> Compiled:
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
    """A helper process for each thread that is compiling: NVRTC's own threads share locks."""

    def __init__(self, processes: ProcessGroup) -> None:
        self._processes = processes
        self._idle: list[subprocess.Popen[bytes]] = []

    def compile(self, source: str, capability: int) -> Compiled:
        try:
            helper = self._idle.pop()
        except IndexError:
            helper = self._processes.start_python(__name__, stderr=subprocess.DEVNULL)
        assert helper.stdin is not None and helper.stdout is not None
        try:
            helper.stdin.write(json.dumps([source, flags(capability)]).encode() + b"\n")
            helper.stdin.flush()
            cubin, log = json.loads(helper.stdout.readline())
        except (BrokenPipeError, ValueError):
            return Compiled(None, f"NVRTC's process ended with status {_stop(helper)}")
        self._idle.append(helper)
        return Compiled(cubin and base64.b64decode(cubin), log)

    def close(self) -> None:
        while self._idle:
            _stop(self._idle.pop())


def _stop(helper: "subprocess.Popen[bytes]") -> int:
    with suppress(BrokenPipeError), helper:  # leaving the block closes its pipes
        helper.kill()
    return helper.wait()


def _serve() -> None:
    os.nice(NICENESS)
    for threshold in _MALLOC_THRESHOLDS:  # or each build faults its heap in anew
        ctypes.CDLL(None).mallopt(threshold, 32 << 20)
    for line in sys.stdin:
        compiled = compile_cubin(*json.loads(line))
        cubin = compiled.binary and base64.b64encode(compiled.binary).decode()
        print(json.dumps([cubin, compiled.log]), flush=True)


if __name__ == "__main__":
    _serve()
