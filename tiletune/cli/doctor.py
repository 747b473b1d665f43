"""`tune doctor`."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import typer

from tiletune.cli import options as o
from tiletune.errors import TiletuneError


def doctor(json: o.Json = False) -> None:
    """Check the GPU, driver, toolchains and cache, and say how to mend what is missing."""
    from tiletune.cli.printing import print_grid, print_json

    rows = []
    for name, check in _checks().items():
        try:
            rows.append({"check": name, "ok": True, "detail": check()})
        except TiletuneError as error:
            rows.append({"check": name, "ok": False, "detail": str(error)})
    if json:
        print_json(rows)
    else:
        cells = [(str(r["check"]), "ok" if r["ok"] else "missing", str(r["detail"])) for r in rows]
        print_grid(("check", "state", "detail"), cells)
    if _command_is_shadowed():
        print("Another program named `tune` is first on PATH; use `tiletune`.", file=sys.stderr)
    # Without a GPU tiletune still predicts, so only the other checks make a negative answer.
    if not all(row["ok"] for row in rows if row["check"] != "gpu"):
        raise typer.Exit(1)


def _checks() -> dict[str, Callable[[], str]]:
    from tiletune.codegen import nvrtc, toolchain
    from tiletune.codegen.cache import CACHE_VARIABLE, Cache
    from tiletune.runner.baselines import cublas
    from tiletune.runner.machine import find_machine
    from tiletune.system.resources import usable_cores, usable_memory_bytes

    machine = find_machine()
    device = machine.device

    def gpu() -> str:
        if device is None:
            raise TiletuneError(
                f"{machine.absence}, so runs only predict. To measure, use a machine with an "
                f"NVIDIA GPU and driver, and check CUDA_VISIBLE_DEVICES"
            )
        memory = f"{device.memory_bytes / 2**30:.0f} GiB"
        name = f"{len(machine.devices)} x " * (len(machine.devices) > 1) + device.name
        others = "".join(f"; also {each.name}, with --device" for each in machine.others)
        return f"{name}, sm{device.capability}, {memory}, driver for CUDA {device.driver}{others}"

    def nvcc() -> str:
        found = toolchain.find_nvcc(*machine.builds_for)
        return f"{found.version} at {found.path}"

    def cutlass() -> str:
        found = toolchain.find_cutlass()
        return f"{found.version} at {found.include}"

    def cache() -> str:
        root = (opened := Cache()).root
        if opened.read_only:
            raise TiletuneError(
                f"{root} is read-only, so new builds are not kept; set {CACHE_VARIABLE}"
            )
        kernels = len(list(root.glob("kernels/*.json")))
        size_mib = sum(path.stat().st_size for path in root.glob("files/*")) / 2**20
        free_gib = shutil.disk_usage(root).free / 2**30
        return f"{kernels:,} kernels in {size_mib:,.0f} MiB at {root}; {free_gib:,.0f} GiB free"

    return {
        "gpu": gpu,
        "nvcc": nvcc,
        "c++": lambda: toolchain.find_host_compiler()[1],
        "cutlass": cutlass,
        "nvrtc": nvrtc.version,
        "cublas": cublas.version,
        "cache": cache,
        "host": lambda: f"{usable_cores()} cores, {usable_memory_bytes() / 2**30:.0f} GiB free",
    }


def _command_is_shadowed() -> bool:
    """Ray and torchtune each install a command of the same name."""
    if (path := shutil.which("tune")) is None:
        return False
    with Path(path).open("rb") as script:
        return b"tiletune" not in script.read(4096)
