"""Running nvcc, and reading what it says."""

import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tiletune.codegen.processes import ProcessGroup
from tiletune.codegen.toolchain import Toolchain

TIMEOUT_S = 900
NICENESS = 5  # the process that times kernels comes first


@dataclass(frozen=True)
class Compiled:
    """A compiler's answer: the binary, or None, and what it printed."""

    binary: bytes | None
    log: str


def flags(capability: int) -> list[str]:
    """The options that shape the binary. Paths are not among them."""
    return [
        "-std=c++17",
        "-O1",  # of the host code; device code is always fully optimised
        "-DNDEBUG",
        "--expt-relaxed-constexpr",
        f"-gencode=arch=compute_{capability},code=sm_{capability}",
        "-shared",
        "-cudart=static",
        "-Xptxas=-v",
        # Two libraries may instantiate one template, and must not share its static variables.
        "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing",
        "-Xlinker=--exclude-libs=ALL,--strip-all",
        "-w",
    ]


def compile_library(
    toolchain: Toolchain, source: str, capability: int, processes: ProcessGroup
) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="tiletune-", ignore_cleanup_errors=True) as folder:
        Path(folder, "kernels.cu").write_text(source)
        command = [
            *("nice", f"-n{NICENESS}", str(toolchain.nvcc.path)),
            *flags(capability),
            f"-ccbin={toolchain.host_compiler}",
            f"-I{toolchain.cutlass.include}",
            f"-L{toolchain.nvcc.path.parents[1] / 'lib'}",  # the wheel has no lib64
            *("kernels.cu", "-o", "kernels.so"),
        ]
        process = processes.start(
            command,
            cwd=folder,
            env={**os.environ, "TMPDIR": folder},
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
        return Compiled(Path(folder, "kernels.so").read_bytes(), log)


def diagnostic(log: str) -> str | None:
    """The first complaint about the source. None means that the failure had another cause."""
    found = re.search(r"^\S*?([\w.]+\(\d+\): (?:catastrophic )?error\b.*)$", log, re.MULTILINE)
    found = found or re.search(r"^(ptxas .*\berror\s+:.*)$", log, re.MULTILINE)
    if found is None or re.search(r"No space left|out of memory|error while writing", log):
        return None
    return found[1].strip()[:400]


def resources(log: str, kernel: str) -> tuple[int | None, int | None]:
    """The registers and the spilled bytes that ptxas reports for a kernel."""
    pattern = rf"entry function '{kernel}'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    found = re.search(pattern, log, re.DOTALL)
    return (int(found[2]), int(found[1])) if found else (None, None)
