"""Chooses one GPU's rows from results that were merged from several GPU models."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.formats.fleet import Gpu

Row = Mapping[str, Any]


def rows_for_gpu(rows: Sequence[Row], device: str | None = None) -> Sequence[Row]:
    """The rows of the GPU that `device` names, or else of one that is here; failing that, all.

    Args:
        device: A GPU model's name, or a part of it that no other has, in either case.
    """
    gpus = list(dict.fromkeys(map(Gpu.of, rows)))
    names = list(dict.fromkeys(gpu.device or "" for gpu in gpus))
    if device is not None:
        wanted = str(device).lower()
        found = [name for name in names if wanted == name.lower()]
        if len(found := found or [name for name in names if wanted in name.lower()]) != 1:
            raise TiletuneError(f"device is {device!r}; it must name one of {names}")
    elif len(gpus) < 2:
        return rows
    else:
        found = names if len(names) == 1 else [name for name in _local_names() if name in names]
    if not found:
        return rows
    # A model that was tuned for several targets takes the newest, as a bundle's library does.
    own = (gpu for gpu in gpus if (gpu.device or "") == found[0])
    chosen = max(own, key=lambda gpu: (len(gpu.arch), gpu.arch))
    return [row for row in rows if Gpu.of(row) == chosen]


def require_same_gpu(rows: Sequence[Row]) -> None:
    """Refuse to choose among the rows of several GPUs."""
    if len(gpus := dict.fromkeys(map(Gpu.of, rows))) > 1:
        raise TiletuneError(
            f"this problem was tuned on {' and '.join(map(str, gpus))}, and none of them is "
            f"here; choose one with tiletune.load(..., device=NAME)"
        )


def _local_names() -> list[str]:
    """The models of the visible GPUs. It makes no CUDA context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    names: list[str] = []
    handle, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    while not (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(handle), len(names))
        or driver.cuDeviceGetName(name, len(name), handle)
    ):
        names.append(name.value.decode())
    return names
