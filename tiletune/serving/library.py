"""Calling a bundle's C library, whose interface is codegen/templates/bundle/tiletune.h.j2."""

import ctypes
import itertools
import os
import threading
import warnings
import weakref
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import NamedTuple

from tiletune.errors import TiletuneError
from tiletune.formats.abi import Arguments, flags
from tiletune.serving.bundle import LIBRARY_FILE, withdrawn_kernels
from tiletune.space.problem import Problem
from tiletune.space.weight_formats import PACKED_LAYOUT

NO_DEVICE, WRONG_ARCHITECTURE, MISALIGNED = 2, 3, 5
LOOKUPS_ALONE = -1  # in place of a device


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("kind", "dtype", "layout")),
        *((name, c_int32) for name in ("m", "n", "k", "count")),
        ("flags", c_uint32),
        ("sizes", POINTER(c_int32)),
    )


class _Plan(ctypes.Structure):
    _fields_ = (("kernel", c_char_p), ("faster_vendor", c_char_p))


_SIGNATURES = {
    "open": (c_int, c_char_p, c_int, POINTER(c_void_p)),
    "warning": (c_char_p, c_void_p),
    "prepare": (c_int, c_void_p),
    "lookup": (c_void_p, c_void_p, POINTER(_Problem)),
    "workspace": (c_int, c_void_p, POINTER(Arguments), POINTER(c_size_t)),
    "launch": (c_int, c_void_p, POINTER(Arguments), c_void_p),
    "close": (None, c_void_p),
    "error": (c_char_p,),
}


class Plan(NamedTuple):
    """A `tiletune_plan`."""

    address: int
    kernel: str
    faster_vendor: str | None


class Library:
    """A checked bundle, opened on each device when that is first used."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        try:
            self._c = ctypes.CDLL(str(self._folder / LIBRARY_FILE))
            for name, (result, *parameters) in _SIGNATURES.items():
                function = getattr(self._c, f"tiletune_{name}")
                function.restype, function.argtypes = result, parameters
        except (OSError, AttributeError) as error:
            raise TiletuneError(
                f"cannot load {error}; export the bundle on a system like this one"
            ) from None
        self.launch = self._c.tiletune_launch
        self._opened: dict[int, c_void_p] = {}
        self._lock = threading.Lock()
        self.check(self._open(LOOKUPS_ALONE))
        self._withdrawn = withdrawn_kernels(self._folder)
        if self._withdrawn:
            warnings.warn(
                f"{folder} holds kernels that can give wrong results, such as "
                f"{min(self._withdrawn)}, so PyTorch computes their products. To get them back, "
                f"repeat the `tune run` command, and export the bundle again",
                stacklevel=2,
            )

    def check_architecture(self) -> None:
        """Refuse a machine that has GPUs, none of which the bundle has code for."""
        complaint = None
        for device in itertools.count():
            status = self._open(device)
            if status == NO_DEVICE:
                break
            if status != WRONG_ARCHITECTURE:
                return self.check(status)
            complaint = complaint or self._error()
        if complaint:
            raise TiletuneError(complaint)
        return None

    def plan(self, problem: Problem, device: int = LOOKUPS_ALONE) -> Plan | None:
        """For the problem's row-major form. On a device, the plan is ready to launch."""
        with self._lock:
            if device not in self._opened:
                self.check(self._open(device))
        p = problem.row_major
        sizes = (c_int32 * (3 * len(p.sizes)))(*itertools.chain(*p.sizes)) if p.sizes else None
        names = (p.kind.encode(), p.dtype.encode(), p.layout.encode())
        asked = _Problem(*names, p.m, p.n, p.k, p.groups or p.batch, flags(p), sizes)
        if not (address := self._c.tiletune_lookup(self._opened[device], asked)):
            return None
        found = _Plan.from_address(address)
        if found.kernel.decode() in self._withdrawn:
            return None
        if p.weight_format and (layout := self._c.tiletune_packed_layout()) != PACKED_LAYOUT:
            raise TiletuneError(
                f"the kernels of {self._folder} read packed layout {layout}, and this release "
                f"packs layout {PACKED_LAYOUT}; tune and export the bundle with this release"
            )
        if device != LOOKUPS_ALONE:
            self.check(self._c.tiletune_prepare(self._opened[device]))
        vendor = found.faster_vendor.decode() if found.faster_vendor else None
        return Plan(address, found.kernel.decode(), vendor)

    def workspace_bytes(self, plan: Plan, arguments: Arguments) -> int:
        size = c_size_t()
        self.check(self._c.tiletune_workspace(plan.address, arguments, byref(size)))
        return size.value

    def check(self, status: int) -> None:
        """Raise for what a function of the library returned, unless that is success."""
        if status:
            raise TiletuneError(self._error())

    def _error(self) -> str:
        return os.fsdecode(self._c.tiletune_error())

    def _open(self, device: int) -> int:
        handle = c_void_p()
        status: int = self._c.tiletune_open(os.fsencode(self._folder), device, byref(handle))
        if not status:
            self._opened[device] = handle
            weakref.finalize(self, self._c.tiletune_close, handle).atexit = False
            if warning := self._c.tiletune_warning(handle):
                warnings.warn(os.fsdecode(warning), stacklevel=2)
        return status
