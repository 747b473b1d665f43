"""Compiling device code in this process, with NVRTC."""

from cuda.bindings import nvrtc

from tiletune.codegen.nvcc import Compiled
from tiletune.errors import TiletuneError


def version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # the loader's own types differ from release to release
        raise TiletuneError(
            "found no NVRTC library; run `pip install 'cuda-toolkit[nvrtc]'`"
        ) from error
    return f"{major}.{minor}"


def compile_cubin(source: str, options: list[str]) -> Compiled:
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
