"""Calling a built kernel, through the interface in codegen/templates/abi.h."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int32, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from tiletune.codegen.artifact import Artifact
from tiletune.formats.abi import Arguments, OpenedKernel


class LaunchError(Exception):
    """A kernel could not be opened or launched."""


class Kernel:
    """A kernel with its launch options, opened on the current device."""

    def __init__(self, artifact: Artifact, options: Sequence[int] = ()) -> None:
        self.name = artifact.name
        self._options = (c_int32 * 8)(*options)
        self._opened, self._workspace, self._launch = _open(artifact)

    def workspace_bytes(self, arguments: Arguments) -> int:
        arguments.options = self._options
        return int(self._workspace(ctypes.byref(self._opened), ctypes.byref(arguments)))

    def launch(self, arguments: Arguments, stream: int) -> None:
        """Enqueue the kernel. `arguments.workspace` must hold `workspace_bytes`."""
        arguments.options = self._options
        code = self._launch(ctypes.byref(self._opened), ctypes.byref(arguments), c_void_p(stream))
        _check("the launch", code)


@cache  # a cubin stays loaded, so each is loaded once
def _open(artifact: Artifact) -> tuple[OpenedKernel, Any, Any]:
    opened, prefix = OpenedKernel(name=artifact.name.encode()), artifact.name
    try:
        if artifact.image is not None:
            opened.image, prefix = Path(artifact.image).read_bytes(), "image"
        library = _library(artifact.library)
        start, workspace, launch = (
            library[f"{prefix}_{function}"] for function in ("open", "workspace", "launch")
        )
    except (OSError, AttributeError) as error:
        raise LaunchError(f"cannot load the kernel: {error}") from None
    workspace.restype = c_size_t
    _check("opening the kernel", start(ctypes.byref(opened)))
    return opened, workspace, launch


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
