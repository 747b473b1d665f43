"""What runs inside a Dask worker. Each function is given the calling run's `Session`."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from distributed import get_worker

import tiletune
from tiletune.codegen import nvrtc
from tiletune.codegen.batching import file_memory_bytes
from tiletune.codegen.builder import Builder, Built
from tiletune.codegen.cache import Cache
from tiletune.codegen.render import templates_hash
from tiletune.codegen.toolchain import Toolchain, find_toolchain
from tiletune.errors import TiletuneError
from tiletune.runner.baselines import cublas
from tiletune.runner.device import Device, NoDevice, find_devices
from tiletune.runner.process.client import Launchable, Worker
from tiletune.runner.result import Comparison, Result, Standing
from tiletune.space.families import config_from_key, find_family
from tiletune.space.family import Family
from tiletune.space.problem import Problem
from tiletune.system.resources import MemoryBudget

LEASE_S = 20.0  # without a word from its run, a session ends

_threads = ThreadPoolExecutor(64)  # apart from Dask's, which builds may fill
_sessions: dict[str, "Session"] = {}
_guard = threading.Lock()


@dataclass(frozen=True)
class Reply:
    """Errors travel as values: raised, they would be logged, and pass for a lost connection."""

    value: Any = None
    refusal: str | None = None
    expired: bool = False


@dataclass(frozen=True)
class Survey:
    release: str
    devices: tuple[Device, ...] = ()
    cublas: str | None = None


@dataclass(frozen=True)
class Compiler:
    """How a worker builds. Two with one `identity` give a kernel the same hash."""

    toolchain: Toolchain
    identity: str


@dataclass(frozen=True)
class Missing:
    """The files to send before asking again."""

    names: tuple[str, ...]


class Session:
    """One run's compilers and timing processes here. They end with it, even after a SIGKILL."""

    def __init__(self, run: str) -> None:
        self.cache = Cache()
        self.heard = time.monotonic()
        self._run, self._ended = run, threading.Event()
        self._workers: dict[str, Worker] = {}
        self._builders: list[Builder] = []
        self._idle: dict[Toolchain, list[Builder]] = {}
        self._memory = MemoryBudget()
        self._first, self._warm = threading.Lock(), set[str]()
        threading.Thread(target=self._watch, daemon=True).start()

    def worker(self, key: str, device: Device) -> Worker:
        with _guard:
            self._require_alive()
            return self._workers.setdefault(f"{key}/{device.uuid}", Worker(device))

    @contextmanager
    def builder(self, toolchain: Toolchain, memory_bytes: int) -> Iterator[Builder]:
        """One with a single job, since Dask decides how many run at once."""
        with self._memory.lend(memory_bytes):
            with _guard:
                self._require_alive()
                if idle := self._idle.setdefault(toolchain, []):
                    builder = idle.pop()
                else:
                    self._builders.append(builder := Builder(toolchain, self.cache, jobs=1))
            try:
                yield builder
            finally:
                idle.append(builder)

    @contextmanager
    def after_first(self, family: Family[Any]) -> Iterator[None]:
        """A family's first build runs alone, or every thread would compile the same launcher."""
        with self._first:
            if family.launcher and family.name not in self._warm:
                yield
                self._warm.add(family.name)
                return
        yield

    def end(self) -> None:
        with _guard:
            if self._ended.is_set():
                return
            self._ended.set()
            del _sessions[self._run]
        for worker in self._workers.values():
            worker.close()
        for builder in self._builders:
            builder.close()

    def _watch(self) -> None:
        while not self._ended.wait(1.0):
            if time.monotonic() - self.heard > LEASE_S:
                self.end()

    def _require_alive(self) -> None:
        if self._ended.is_set():
            raise CancelledError


def answer(run: str, function: Callable[..., Any], *arguments: Any) -> Reply:
    try:
        with _guard:
            session = _sessions.get(run) or _sessions.setdefault(run, Session(run))
            session.heard = time.monotonic()
        return Reply(function(session, *arguments))
    except (TiletuneError, OSError) as error:
        return Reply(refusal=str(error))
    except CancelledError:
        return Reply(expired=True)


async def answer_aside(run: str, function: Callable[..., Any], *arguments: Any) -> Reply:
    """The worker's event loop must stay free."""
    return await asyncio.wrap_future(_threads.submit(answer, run, function, *arguments))


def renew(run: str) -> None:
    if session := _sessions.get(run):
        session.heard = time.monotonic()


def release() -> str:
    """Every process of a cluster must have the same."""
    return f"tiletune {tiletune.__version__} with templates {templates_hash()}"


def survey(session: Session) -> Survey:
    try:
        return Survey(release(), tuple(find_devices()), cublas.version())
    except NoDevice:
        return Survey(release())


def compiler(session: Session, capability: int, driver_major: int | None) -> Compiler:
    toolchain = find_toolchain(capability, driver_major)
    return Compiler(toolchain, f"{toolchain.identity} {nvrtc.version()} {release()}")


def kernel_hash(session: Session, toolchain: Toolchain, key: str, capability: int) -> str:
    with Builder(toolchain, session.cache, jobs=1) as builder:
        return builder.kernel_hash(config_from_key(key), capability)


def build(
    session: Session, toolchains: dict[str, Toolchain], keys: Sequence[str], capability: int
) -> tuple[str, list[Built], int]:
    """This worker's address, the kernels, and how many of them its cache had."""
    address = get_worker().address
    configs = [config_from_key(key) for key in keys]
    family = find_family(configs[0].family)
    memory_bytes = file_memory_bytes(configs)
    with session.after_first(family), session.builder(toolchains[address], memory_bytes) as builder:
        before = builder.counts().cached
        futures = builder.submit(configs, capability)
        return address, [future.result() for future in futures], builder.counts().cached - before


def read_files(session: Session, names: Sequence[str]) -> dict[str, bytes]:
    return session.cache.read_files(names)


def add_files(session: Session, files: dict[str, bytes]) -> None:
    session.cache.add_files(files)


def start(session: Session, key: str, device: Device) -> None:
    session.worker(key, device).start()


def trial(
    session: Session,
    key: str,
    device: Device,
    problem: Problem,
    kernel: Launchable,
    standing: Standing[Launchable] | None,
) -> Result | Missing:
    here = _here(session, [kernel, *([standing.anchor] if standing else [])])
    if isinstance(here, Missing):
        return here
    standing = standing and replace(standing, anchor=here[1])
    return session.worker(key, device).trial(problem, here[0], standing)


def compare(
    session: Session, key: str, device: Device, problem: Problem, kernels: Sequence[Launchable]
) -> Comparison | Missing:
    here = _here(session, kernels)
    return here if isinstance(here, Missing) else session.worker(key, device).compare(problem, here)


def _here(session: Session, kernels: Sequence[Launchable]) -> list[Launchable] | Missing:
    if names := session.cache.missing_files(artifact for artifact, _ in kernels):
        return Missing(tuple(names))
    return [(session.cache.located(artifact), options) for artifact, options in kernels]
