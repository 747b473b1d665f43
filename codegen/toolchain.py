"""Finds nvcc, the host compiler and CUTLASS's headers."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from tiletune.codegen.cache import content_hash
from tiletune.errors import TiletuneError

NVCC_VARIABLE = "TILETUNE_NVCC"
OLDEST_IN_CUDA_13 = 75  # compute capability


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str
    capabilities: frozenset[int]

    @property
    def release(self) -> tuple[int, ...]:
        """The major and minor version: (12, 8) for 12.8.93."""
        return tuple(map(int, self.version.split(".")[:2]))

    @property
    def major(self) -> int:
        return self.release[0]


@dataclass(frozen=True)
class Cutlass:
    include: Path
    version: str


@dataclass(frozen=True)
class Toolchain:
    """Everything that turns a source file into a library."""

    nvcc: Nvcc
    host_compiler: Path
    host_version: str
    cutlass: Cutlass

    @property
    def versions(self) -> dict[str, str]:
        return {
            "nvcc": self.nvcc.version,
            "host_compiler": self.host_version,
            "cutlass": self.cutlass.version,
        }

    @property
    def identity(self) -> str:
        """A hash that changes whenever the same source might give another binary."""
        return content_hash(*self.versions.values(), _headers_hash(self.cutlass.include))


def find_toolchain(capability: int, driver_major: int | None = None) -> Toolchain:
    """Find a toolchain for this compute capability, whose binaries this driver can run."""
    return Toolchain(find_nvcc(capability, driver_major), *find_host_compiler(), find_cutlass())


def newest_cuda(capability: int, driver_major: int | None) -> int | None:
    """Return the newest major version of CUDA that suits this GPU and driver; None for any."""
    return min(12, driver_major or 12) if capability < OLDEST_IN_CUDA_13 else driver_major


def find_nvcc(capability: int, driver_major: int | None = None) -> Nvcc:
    """Find the first suitable nvcc: CUDA_HOME's, then that of NVIDIA's wheel, then the system's."""
    unsuitable = []
    for path in dict.fromkeys(_nvcc_paths()):
        if (nvcc := _describe_nvcc(path)) is None:
            continue
        if capability not in nvcc.capabilities:
            unsuitable.append(f"{path} ({nvcc.version}) cannot build for sm{capability}")
        elif driver_major is not None and nvcc.major > driver_major:
            unsuitable.append(
                f"{path} ({nvcc.version}) is newer than the CUDA {driver_major} driver"
            )
        else:
            return nvcc
    needs_12 = (newest_cuda(capability, driver_major) or 13) < 13
    if chosen := os.environ.get(NVCC_VARIABLE):  # which overrides CUDA_HOME
        if not unsuitable:
            raise TiletuneError(f"{NVCC_VARIABLE} is {chosen}, which is no working nvcc; unset it")
        needed = "CUDA 12" if needs_12 else "newer CUDA"
        remedy = f"Set {NVCC_VARIABLE} to the nvcc of a {needed} toolkit"
    elif needs_12:
        remedy = (
            "NVIDIA's wheels for CUDA 12 have no nvcc, so set CUDA_HOME to a CUDA 12 toolkit, or "
            "run `conda install -c conda-forge cuda-nvcc=12`"
        )
    else:
        remedy = (
            "Run `pip install --upgrade 'cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.*'`, or set "
            "CUDA_HOME to a CUDA toolkit that knows this GPU"
        )
    raise TiletuneError(f"{'; '.join(unsuitable) or 'found no nvcc'}. {remedy}")


def find_host_compiler() -> tuple[Path, str]:
    """Find the C++ compiler that nvcc drives, and its version."""
    name = os.environ.get("CXX") or "g++"
    path = shutil.which(name)
    if path is None or not (version := _output(path, "--version")):
        raise TiletuneError(
            f"found no C++ compiler {name!r}, which nvcc needs; install g++, or set CXX"
        )
    return Path(path), version.splitlines()[0]


def find_cutlass() -> Cutlass:
    """Find the headers under CUTLASS_PATH, or else those of NVIDIA's wheel."""
    if chosen := os.environ.get("CUTLASS_PATH"):
        folders = [Path(chosen).absolute() / "include", Path(chosen).absolute()]
        problem = f"CUTLASS_PATH is {chosen}, which has no include/cutlass/version.h; unset it"
    else:
        folders = _wheel_paths("nvidia-cutlass", "cutlass_library/source/include")
        problem = "found no CUTLASS headers; run `pip install nvidia-cutlass`, or set CUTLASS_PATH"
    for include in folders:
        if (header := include / "cutlass/version.h").is_file():
            parts = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header.read_text())
            return Cutlass(include, ".".join(parts))
    raise TiletuneError(problem)


def _nvcc_paths() -> Iterator[Path]:
    if chosen := os.environ.get(NVCC_VARIABLE):
        yield Path(shutil.which(chosen) or chosen).absolute()
        return
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Path(home).absolute() / "bin/nvcc"
    yield from _wheel_paths("nvidia-cuda-nvcc", "nvidia/cu13/bin/nvcc")
    for folder in os.get_exec_path():  # all of them: a CUDA 12 for sm70 may be behind a newer one
        if on_path := shutil.which("nvcc", path=folder):
            yield Path(on_path).resolve()
    yield from sorted(Path("/usr/local").glob("cuda*/bin/nvcc"))


def _wheel_paths(distribution: str, relative: str) -> list[Path]:
    try:
        return [Path(str(metadata.distribution(distribution).locate_file(relative)))]
    except metadata.PackageNotFoundError:
        return []


@cache
def _describe_nvcc(path: Path) -> Nvcc | None:
    version = re.search(r"\bV(\d+\.\d+\.\d+)", _output(str(path), "--version"))
    if version is None:
        return None
    codes = re.findall(r"sm_(\d+)", _output(str(path), "--list-gpu-code"))
    return Nvcc(path, version[1], frozenset(map(int, codes)))


@cache
def _headers_hash(include: Path) -> str:
    """Hash the headers, since a checkout may be edited without a change of version."""
    headers = sorted(path for path in include.rglob("*") if path.suffix in (".h", ".hpp", ".inl"))
    return content_hash(*(path.read_bytes() for path in headers))


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
