"""`tune doctor`: checks the GPU, the CUDA libraries, the compilers and the cache."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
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
    # A run works without a GPU and without its rates, so only the other checks decide the status.
    if not all(row["ok"] for row in rows if row["check"] not in ("gpu", "rates")):
        raise typer.Exit(1)


def _checks() -> dict[str, Callable[[], str]]:
    """Return the checks by name. Each describes what it found, or raises with the remedy."""
    from tiletune.codegen import toolchain
    from tiletune.codegen.cache import CACHE_VARIABLE, Cache
    from tiletune.runner.libraries import library_version, require_libraries
    from tiletune.runner.machine import find_machine
    from tiletune.runner.rates import unmeasured_rates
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

    def rates() -> str:
        assert device is not None
        if device.rates_error is not None:
            raise TiletuneError(unmeasured_rates(device))
        hardware = device.hardware
        clocks_per_ps = hardware.sms * hardware.clock_mhz / 1e6
        peaks = ", ".join(
            f"{dtype} {hardware.flops_per_clock(dtype) * clocks_per_ps:,.4g}"
            for dtype in ("bf16", "tf32", "f64")
        )
        return f"peak TFLOP/s at {hardware.clock_mhz:.0f} MHz: {peaks}"

    def library(name: str) -> str:
        if device is not None:
            require_libraries(device, name)
        return library_version(name)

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
        **({"rates": rates} if device else {}),
        "nvcc": nvcc,
        "c++": lambda: toolchain.find_host_compiler()[1],
        "cutlass": cutlass,
        "nvrtc": partial(library, "NVRTC"),
        "cublas": partial(library, "cuBLAS"),
        "bindings": partial(library, "cuda-bindings"),
        "cache": cache,
        "host": lambda: f"{usable_cores()} cores, {usable_memory_bytes() / 2**30:.0f} GiB free",
    }


def _command_is_shadowed() -> bool:
    """Say whether `tune` is another program's. Ray and torchtune each install one."""
    if (path := shutil.which("tune")) is None:
        return False
    with Path(path).open("rb") as script:
        return b"tiletune" not in script.read(4096)
