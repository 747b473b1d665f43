"""Runs nvcc, and reads errors and register counts from its log."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tiletune.codegen.toolchain import Toolchain
from tiletune.system.processes import ProcessGroup

TIMEOUT_S = 900
NICENESS = 5  # the process that times kernels comes first
LOADS_CUBINS_SINCE = (12, 8)  # the runtime's cudaLibraryLoadData


@dataclass(frozen=True)
class Compiled:
    """The result of a compiler run: the binary, or None if it failed, and the log."""

    binary: bytes | None
    log: str


def arch_name(capability: int, arch_specific: bool = False) -> str:
    """Return what follows `sm_`. The suffix `a`, for an architecture's own instructions, is
    accepted only from sm90 on.
    """
    return f"{capability}a" if arch_specific and capability >= 90 else str(capability)


def flags(capability: int | None, arch_specific: bool = False) -> list[str]:
    """Return the options that affect the binary. Paths are not among them.

    Without a capability they are for host code alone, which is the same for every GPU.
    """
    code = "--pre-include=cuda_runtime_api.h"
    if capability is not None:
        arch = arch_name(capability, arch_specific)
        code = f"-gencode=arch=compute_{arch},code=sm_{arch}"
    return [
        "-std=c++17",
        "-O1",  # of the host code; device code is always fully optimised
        "-DNDEBUG",
        "--expt-relaxed-constexpr",
        code,
        "-cudart=static",
        "-Xptxas=-v",
        # Two libraries may instantiate one template, and must not share its static variables.
        "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing",
        "-Xlinker=--exclude-libs=ALL,--strip-all",
        "-w",
    ]


def compile_library(
    toolchain: Toolchain,
    source: str,
    capability: int | None,
    processes: ProcessGroup,
    arch_specific: bool = False,
    in_halves: bool = False,
) -> Compiled:
    """Compile one source file to a shared library.

    Without a capability the source has no device code, and nvcc's passes for that are skipped.

    With `in_halves`, nvcc builds only a cubin, and the host compiler reads the same source by
    itself (templates/cutlass3x/halves.h). CUTLASS does not promise that this works, so if the
    host half fails to compile, an ordinary build follows.
    """
    with tempfile.TemporaryDirectory(prefix="tiletune-", ignore_cleanup_errors=True) as folder:
        command = [
            *("nice", f"-n{NICENESS}", str(toolchain.nvcc.path)),
            *flags(capability, arch_specific),
            f"-ccbin={toolchain.host_compiler}",
            f"-I{toolchain.cutlass.include}",
            f"-L{toolchain.nvcc.path.parents[1] / 'lib'}",  # the wheel has no lib64
        ]

        def run(name: str, output: str, *options: str) -> Compiled:
            Path(folder, name).write_text(source)
            return _run([*command, *options, name, "-o", output], Path(folder, output), processes)

        if capability is None:
            return run("host.cpp", "host.so", "-shared")
        if in_halves and toolchain.nvcc.release >= LOADS_CUBINS_SINCE:
            device = run("kernels.cu", "kernels.cubin", "-cubin")
            if device.binary is None:
                return device
            host = run("host.cpp", "kernels.so", "-shared", "-Xcompiler=-fpermissive")
            if host.binary is not None:
                return Compiled(host.binary, device.log)
        return run("kernels.cu", "kernels.so", "-shared")


def _run(command: Sequence[str], output: Path, processes: ProcessGroup) -> Compiled:
    process = processes.start(
        command,
        cwd=output.parent,
        env={**os.environ, "TMPDIR": str(output.parent)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    try:
        log = process.communicate(timeout=TIMEOUT_S)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return Compiled(None, f"nvcc did not finish within {TIMEOUT_S} s")
    if process.returncode:
        return Compiled(None, log or f"nvcc ended with status {process.returncode}")
    return Compiled(output.read_bytes(), log)


def diagnostic(log: str) -> str | None:
    """Return the first error in the source, or None if the build failed for another reason."""
    found = re.search(r"^\S*?([\w.]+\(\d+\): (?:catastrophic )?error\b.*)$", log, re.MULTILINE)
    found = found or re.search(
        r"^(ptxas .*(?:\berror\s+:|\bfatal\s+: \(C\d+\)).*)$", log, re.MULTILINE
    )
    if found is None or re.search(r"No space left|out of memory|error while writing", log):
        return None
    return found[1].strip()[:400]


def resources(log: str, kernel: str) -> tuple[int | None, int | None]:
    """Return the registers and the spilled bytes that ptxas reports for a kernel."""
    pattern = rf"entry function '{kernel}'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    found = re.search(pattern, log, re.DOTALL)
    return (int(found[2]), int(found[1])) if found else (None, None)
