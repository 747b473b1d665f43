"""Describes a caller's array for a launch, and finds the stream to launch on.

The DLPack structure is read here because cuda.core's `StridedMemoryView` has no fp8 types, and
needs a recent cuda-bindings, which engines pin.
"""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

from tiletune.errors import TiletuneError

_ON_A_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged
_LEGACY_STREAM = 1  # DLPack's name for stream 0
# By DLDataTypeCode and bits.
_DTYPES = {
    **{(0, bits): f"s{bits}" for bits in (8, 32, 64)},
    **{(2, bits): f"f{bits}" for bits in (16, 32, 64)},
    **{(1, 8): "u8", (1, 32): "u32", (4, 16): "bf16", (5, 64): "cf32", (5, 128): "cf64"},
    **{(10, 8): "e4m3", (12, 8): "e5m2"},
}
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        *((name, c_int32) for name in ("device_type", "device_id", "ndim")),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *((name, POINTER(c_int64)) for name in ("shape", "strides")),
        ("byte_offset", c_uint64),
    )


class Form(NamedTuple):
    """All of an array but its address.

    Attributes:
        strides: In elements.
        dtype: Our name for its type, if we have one.
        device: Such as `cuda:0`.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    element_bytes: int
    device: str


def is_torch_tensor(array: object) -> bool:
    """Whether it is one. PyTorch is never imported to find out."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def current_stream(array: Any, device: int) -> int:
    """The stream on which the array's library is working now, if it says."""
    if is_torch_tensor(array):
        on_a_gpu = array.is_cuda  # if not, the plan refuses it
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device)) if on_a_gpu else 0
    if stream := getattr(array, "__cuda_array_interface__", {}).get("stream"):
        return int(stream)
    raise TiletuneError(
        f"out is a {type(array).__name__}, which names no CUDA stream; give a GPU array, and "
        f"stream=, the handle of the stream to launch on (0 is the default stream)"
    )


def describe(name: str, array: Any, stream: int) -> tuple[int, Form]:
    """Returns its address and form by DLPack, which also has `stream` wait for its pending work."""
    if not (hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__")):
        raise TiletuneError(
            f"{name} is a {type(array).__name__}; give a PyTorch tensor, or a GPU array that "
            f"supports DLPack, as those of CuPy and JAX do"
        )
    try:
        kind, number = array.__dlpack_device__()
        # The capsule is left unconsumed, so it frees its own structure when this function ends.
        capsule = array.__dlpack__(stream=(stream or _LEGACY_STREAM) if kind in _ON_A_GPU else None)
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TiletuneError(
            f"{name} cannot be read through DLPack ({error}); give a plain array on one GPU"
        ) from None
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed_strides(shape)
    bits = tensor.bits * tensor.lanes
    known = _DTYPES.get((tensor.code, bits)) if tensor.lanes == 1 else None
    dtype = known or f"DLPack's type {tensor.code} of {bits} bits"
    device = f"cuda:{number}" if kind in _ON_A_GPU else "cpu" if kind == 1 else "another device"
    return tensor.data + tensor.byte_offset, Form(shape, strides, dtype, bits // 8, device)


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Those of a contiguous, row-major array."""
    strides = [1]
    for size in reversed(shape):
        strides.insert(0, strides[0] * size)
    return tuple(strides[1:])
