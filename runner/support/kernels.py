"""The kernels of kernels.cu and layer.cu, and the structures that they take."""

import ctypes
from ctypes import c_double, c_int32, c_int64, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from tiletune.codegen import nvrtc
from tiletune.errors import TiletuneError
from tiletune.runner.device import Device
from tiletune.runner.driver import Stream, call

POISON = 0xFF
TYPE_CODES = {"f16": 0, "bf16": 1, "f32": 2, "f64": 3, "s32": 4, "s8": 5, "e4m3": 6, "e5m2": 7}
TYPE_CODES |= {"u32": 8, "u8": 9, "e8m0": 10}
CODE_KINDS = {"int4": 1, "uint4": 1, "e2m1": 2}
PART_CODES = {None: 0, "lower": 1, "upper": 2}
REFERENCE_TILE, REFERENCES_AT_ONCE = 64, 12  # a kernel's parameters take 4 KiB at most
THREADS = 256
SOURCES = ("kernels.cu", "layer.cu")


def _members(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class Fill(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *_members(c_int64, "count set_stride seed order"),
        *_members(c_int32, "type part unit dense scales complex conjugate"),
        ("gain", c_double),
    )


class Factor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *_members(c_int64, "outer_stride k_stride batch_stride"),
        *_members(c_int32, "part unit outer_doubled k_doubled conjugate type"),
        ("scales", c_void_p),
        *_members(c_int64, "scale_outer_stride scale_k_stride"),
        *_members(c_int32, "outer_block k_block scale_type codes"),
        ("zeros", c_void_p),
    )


class Widen(ctypes.Structure):
    _fields_ = (
        ("packed", Factor),
        ("weights", c_void_p),
        *_members(c_int64, "n k"),
        ("type", c_int32),
    )


class Reference(ctypes.Structure):
    _fields_ = (
        *_members(Factor, "left right"),
        *_members(c_void_p, "c bias d"),
        *_members(c_double, "alpha beta"),
        *_members(c_int64, "m n k"),
        *_members(c_int32, "output_type blocks border_only"),
    )


class References(ctypes.Structure):
    _fields_ = (("each", Reference * REFERENCES_AT_ONCE),)


class ErrorStats(ctypes.Structure):
    _fields_ = (
        *_members(c_double, "error_squares reference_squares"),
        *_members(c_uint64, "outputs unwritten wrong stray last_bad"),
    )


class Compare(ctypes.Structure):
    _fields_ = (
        *_members(c_void_p, "output reference stats"),
        ("count", c_int64),
        *_members(c_double, "relative absolute overflow"),
        *_members(c_int32, "type complex"),
    )


class Checksum(ctypes.Structure):
    _fields_ = (*_members(c_void_p, "words total"), ("count", c_int64))


class Contend(ctypes.Structure):
    _fields_ = (("stop", c_void_p), ("duration_ns", c_uint64))


class PrepareRows(ctypes.Structure):
    _fields_ = (
        *_members(c_void_p, "source sources rows"),
        *_members(c_int64, "count width group"),
        *_members(c_int32, "source_type rounded_to quantizes"),
    )


class Activate(ctypes.Structure):
    _fields_ = (
        *_members(c_void_p, "products activated"),
        *_members(c_int64, "rows width"),
        *_members(c_int32, "activation rounded_to"),
    )


class Combine(ctypes.Structure):
    _fields_ = (
        *_members(c_void_p, "products rows weights d"),
        *_members(c_int64, "tokens hidden top_k"),
        ("rounded_to", c_int32),
    )


class Sweep(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_int64))


@cache
def compile_support(capability: int) -> bytes:
    source = "".join(Path(__file__).with_name(name).read_text() for name in SOURCES)
    compiled = nvrtc.compile_cubin(source, ["-std=c++17", f"-arch=sm_{capability}"])
    if compiled.binary is None:
        raise TiletuneError(
            f"NVRTC {nvrtc.version()} cannot build for sm{capability}; install a CUDA release "
            f"that knows this GPU. It said: {compiled.log[:400]}"
        )
    return compiled.binary


class Support:
    """Those kernels, loaded on a device, with the stream that everything runs on."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.stream = Stream(device.ordinal)
        self._module = call("cuModuleLoadData", compile_support(device.capability))

    def run(self, name: str, argument: ctypes.Structure, blocks: int, sets: int = 1) -> None:
        self.stream.launch(self.function(name), (blocks, sets), THREADS, argument)

    def function(self, name: str) -> Any:
        return call("cuModuleGetFunction", self._module, name.encode())

    def blocks_for(self, elements: int) -> int:
        """A grid for a kernel that strides over so many elements."""
        return max(1, min(-(-elements // THREADS), 8 * self.device.hardware.sms))
