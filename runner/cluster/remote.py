"""The functions that run on a Dask worker. Each takes the calling run's `Session` first."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any

import distributed

import tiletune
from tiletune.codegen import nvrtc
from tiletune.codegen.artifact import Artifact
from tiletune.codegen.batching import file_memory_bytes
from tiletune.codegen.builder import Builder, Built
from tiletune.codegen.render import templates_hash
from tiletune.codegen.toolchain import Toolchain, find_toolchain
from tiletune.errors import TiletuneError
from tiletune.runner.baselines import cublas
from tiletune.runner.cluster.session import Session
from tiletune.runner.device import Device, NoDevice
from tiletune.runner.libraries import require_libraries, require_nvrtc
from tiletune.runner.machine import local_devices
from tiletune.runner.process.client import Launchable, Worker
from tiletune.runner.result import Comparison, Control, Result
from tiletune.space.families import config_from_key, find_family
from tiletune.space.problem import Problem

_secede: Callable[[], None] = distributed.secede  # gives the task's thread back to Dask's pool


@dataclass(frozen=True)
class Call:
    """A call of one of this module's functions, with the name of the session to give it."""

    session: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def as_task(self) -> Any:
        """Make the call inside a Dask task."""
        try:
            return self._make(distributed.get_worker())
        except CancelledError:  # the worker is shutting down, or the run has ended
            raise distributed.Reschedule from None

    async def in_thread(self, dask_worker: Any) -> Any:
        """Make the call for `Client.run`, without blocking the worker's event loop."""
        return await asyncio.to_thread(self._make, dask_worker)

    def _make(self, worker: Any) -> Any:
        if self.session not in worker.plugins:
            raise CancelledError
        try:
            return self.function(worker.plugins[self.session], *self.arguments)
        except (TiletuneError, OSError) as error:  # an OSError would pass for a lost connection
            raise TiletuneError(f"on the worker {worker.address}: {error}") from None


@dataclass(frozen=True)
class Survey:
    """What a worker has.

    Attributes:
        unusable: Why its GPUs cannot time, if they cannot.
    """

    release: str
    devices: tuple[Device, ...] = ()
    cublas: str | None = None
    unusable: str | None = None


@dataclass(frozen=True)
class Compiler:
    """A worker's toolchain. Two with the same `identity` give a kernel the same hash."""

    toolchain: Toolchain
    identity: str


@dataclass(frozen=True)
class BuildResult:
    """The kernels of one source file, their binaries by name, and how many were cached."""

    kernels: list[Built]
    files: dict[str, bytes]
    cached: int


@dataclass(frozen=True)
class GpuRequest:
    """Says which timing process a task is for, and brings the binaries that it has not had."""

    key: str
    device: Device
    files: Mapping[str, bytes]


def release() -> str:
    """Describe this copy of tiletune. Every process of a cluster must have the same."""
    return f"tiletune {tiletune.__version__} with templates {templates_hash()}"


def survey(session: Session) -> Survey:
    """Describe this worker's GPUs."""
    try:
        devices = tuple(local_devices())
    except NoDevice:
        return Survey(release())
    session.has_gpu = True
    try:
        for device in devices:
            require_libraries(device)
    except TiletuneError as error:
        return Survey(release(), devices, unusable=str(error))
    return Survey(release(), devices, cublas.version())


def compiler(session: Session, capability: int, driver_major: int | None) -> Compiler:
    """Find this worker's toolchain for the run's GPUs."""
    toolchain = find_toolchain(capability, driver_major)
    require_nvrtc(driver_major)
    return Compiler(toolchain, f"{toolchain.identity} {nvrtc.version()} {release()}")


def kernel_hash(
    session: Session, toolchains: Mapping[str, Toolchain], key: str, capability: int
) -> str:
    """Return a kernel's hash. `toolchains` has that of each allowed worker, by address."""
    with Builder(toolchains[session.address], session.cache, jobs=1) as builder:
        return builder.kernel_hash(config_from_key(key), capability)


def build(
    session: Session, toolchains: Mapping[str, Toolchain], keys: Sequence[str], capability: int
) -> BuildResult:
    """Build the kernels of one source file."""
    if session.has_gpu:  # trials must not wait for a thread; the build resource is still held
        _secede()
    configs = [config_from_key(key) for key in keys]
    with (
        session.first_build_alone(find_family(configs[0].family)),
        session.builder(toolchains[session.address], file_memory_bytes(configs)) as builder,
    ):
        before = builder.counts().cached
        kernels = [future.result() for future in builder.submit(configs, capability)]
        cached = builder.counts().cached - before
    artifacts = [each for each in kernels if isinstance(each, Artifact)]
    files = session.cache.read_files({name for each in artifacts for name in each.file_names})
    return BuildResult(kernels, files, cached)


def start(session: Session, request: GpuRequest) -> None:
    """Start a timing process, without waiting for it."""
    _open(session, request).start()


def trial(
    session: Session,
    request: GpuRequest,
    problem: Problem,
    kernel: Launchable,
    control: Control[Launchable] | None,
) -> Result:
    """Run `Worker.trial`."""
    worker = _open(session, request)
    if control is not None:
        control = replace(control, kernel=_located(session, control.kernel))
    return worker.trial(problem, _located(session, kernel), control)


def compare(
    session: Session, request: GpuRequest, problem: Problem, kernels: Sequence[Launchable]
) -> Comparison:
    """Run `Worker.compare`."""
    worker = _open(session, request)
    return worker.compare(problem, [_located(session, each) for each in kernels])


def _open(session: Session, request: GpuRequest) -> Worker:
    _secede()  # a worker may have more GPUs than threads
    session.cache.add_files(request.files)
    return session.worker(request.key, request.device)


def _located(session: Session, kernel: Launchable) -> Launchable:
    artifact, options = kernel
    return session.cache.located(artifact), options
