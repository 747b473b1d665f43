"""The Dask plugins that own a run's processes on each worker, and end them with the run."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from distributed import SchedulerPlugin, WorkerPlugin

from tiletune.codegen.builder import Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import Toolchain
from tiletune.runner.device import Device
from tiletune.runner.process.client import Worker
from tiletune.space.family import Family
from tiletune.system.resources import MemoryBudget

BUILD_RESOURCE = "tiletune-build"  # a worker has one for each of its threads, and a build takes one


class Session(WorkerPlugin):
    """One run's compilers and timing processes on one Dask worker.

    Dask sets it up on every worker, including those that join later.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    async def setup(self, worker: Any) -> None:
        self.address: str = worker.address
        self.has_gpu = False
        self._lock, self._ended = threading.Lock(), False
        self._workers: dict[str, Worker] = {}
        self._builders: list[Builder] = []
        self._idle: dict[Toolchain, list[Builder]] = {}
        self._memory = MemoryBudget()
        self._first_build, self._built_families = threading.Lock(), set[str]()
        if BUILD_RESOURCE not in worker.state.total_resources:
            await worker.set_resources(**{BUILD_RESOURCE: worker.state.nthreads})

    def teardown(self, worker: Any) -> None:
        with self._lock:
            self._ended = True
        for gpu_worker in self._workers.values():
            gpu_worker.close()
        for builder in self._builders:
            builder.close()

    @cached_property
    def cache(self) -> Cache:
        return Cache()

    def worker(self, key: str, device: Device) -> Worker:
        """Return the timing process that the caller with this key has on a GPU."""
        with self._lock:
            self._require_running()
            return self._workers.setdefault(f"{key}/{device.uuid}", Worker(device))

    @contextmanager
    def builder(self, toolchain: Toolchain, memory_bytes: int) -> Iterator[Builder]:
        """Lend a builder once memory is free. It has one job: Dask decides how many run at once."""
        with self._memory.lend(memory_bytes):
            with self._lock:
                self._require_running()
                if idle := self._idle.setdefault(toolchain, []):
                    builder = idle.pop()
                else:
                    self._builders.append(builder := Builder(toolchain, self.cache, jobs=1))
            try:
                yield builder
            finally:
                idle.append(builder)

    @contextmanager
    def first_build_alone(self, family: Family[Any]) -> Iterator[None]:
        """Run a family's first build alone, or every thread would compile the same launcher."""
        with self._first_build:
            if family.launcher and family.name not in self._built_families:
                yield
                self._built_families.add(family.name)
                return
        yield

    def _require_running(self) -> None:
        if self._ended:
            raise CancelledError


class EndWithClient(SchedulerPlugin):
    """Removes a run's `Session` from every worker when its client disconnects, or is killed."""

    def __init__(self, name: str, client: str) -> None:
        self.name, self._client = name, client

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            scheduler.loop.add_callback(self._end, scheduler)

    async def _end(self, scheduler: Any) -> None:
        if self.name in scheduler.plugins:
            scheduler.remove_plugin(self.name)
        if self.name in scheduler.worker_plugins:
            await scheduler.unregister_worker_plugin(None, self.name)
