"""Calling a built kernel, through the interface in codegen/templates/abi.h."""

import ctypes
from collections.abc import Sequence
from ctypes import c_double, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

from tiletune.codegen.artifact import Artifact


class Product(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("m", "n", "k")),
        *((name, c_void_p) for name in ("a", "b", "c", "d")),
        *((name, c_int64) for name in ("lda", "ldb", "ldc", "ldd")),
    )


class Arguments(ctypes.Structure):
    _fields_ = (
        ("product", Product),
        *((name, c_int32) for name in ("batch", "groups")),
        *((name, c_int64) for name in ("stride_a", "stride_b", "stride_c", "stride_d")),
        *((name, c_double) for name in ("alpha", "beta")),
        *((name, c_void_p) for name in ("bias", "offsets", "products", "workspace")),
        ("options", c_int32 * 8),
    )


class _Opened(ctypes.Structure):
    _fields_ = (("sms", c_int32), ("resident_blocks", c_int32))


class LaunchError(Exception):
    """A kernel could not be opened or launched."""


class Kernel:
    """A kernel with its launch options, opened on the current device."""

    def __init__(self, artifact: Artifact, options: Sequence[int] = ()) -> None:
        self._options = (c_int32 * 8)(*options)
        self._opened = _Opened()
        try:
            library = _library(artifact.library)
            open_kernel = library[f"{artifact.name}_open"]
            self._workspace = library[f"{artifact.name}_workspace"]
            self._launch = library[f"{artifact.name}_launch"]
        except (OSError, AttributeError) as error:
            raise LaunchError(f"cannot load the kernel: {error}") from None
        self._workspace.restype = c_size_t
        _check("opening the kernel", open_kernel(ctypes.byref(self._opened)))

    def workspace_bytes(self, arguments: Arguments) -> int:
        arguments.options = self._options
        return int(self._workspace(ctypes.byref(self._opened), ctypes.byref(arguments)))

    def launch(self, arguments: Arguments, stream: int) -> None:
        """Enqueue the kernel. `arguments.workspace` must hold `workspace_bytes`."""
        arguments.options = self._options
        code = self._launch(ctypes.byref(self._opened), ctypes.byref(arguments), c_void_p(stream))
        _check("the launch", code)


@cache
def _library(path: str) -> Any:
    return ctypes.CDLL(path)


_COMMON_ERRORS = {
    1: "invalid value",
    9: "invalid configuration",
    35: "the driver is older than the compiler",
    209: "no code for this GPU",
    701: "too many registers or threads",
    801: "not supported",
}


def _check(what: str, code: int) -> None:
    if code:
        meaning = f" ({_COMMON_ERRORS[code]})" if code in _COMMON_ERRORS else ""
        raise LaunchError(f"{what} failed with CUDA error {code}{meaning}")
