"""Builds kernels in parallel, several to a file, and keeps them in the cache."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from tiletune.codegen import nvcc, nvrtc
from tiletune.codegen.artifact import Artifact, BuildFailure
from tiletune.codegen.batching import file_memory_bytes, plan_files
from tiletune.codegen.cache import Cache, content_hash
from tiletune.codegen.render import render, render_launcher
from tiletune.codegen.toolchain import Toolchain
from tiletune.errors import TiletuneError
from tiletune.space.config import Config
from tiletune.space.families import find_family
from tiletune.space.family import Family
from tiletune.system.processes import ProcessGroup
from tiletune.system.resources import MemoryBudget, parallel_jobs

Built = Artifact | BuildFailure


@dataclass(frozen=True)
class BuildCounts:
    """The number of kernels in each state."""

    built: int = 0
    cached: int = 0
    failed: int = 0
    pending: int = 0


@dataclass
class _Job:
    config: Config
    capability: int
    hash: str
    cached: bool = False
    future: Future[Built] = field(default_factory=Future)


class Builder:
    """Builds each kernel once, however often and for however many problems it is asked for."""

    def __init__(self, toolchain: Toolchain, cache: Cache, jobs: int | None = None) -> None:
        self.toolchain = toolchain
        self.jobs = jobs or parallel_jobs(Family.build_memory_bytes)
        self._memory = MemoryBudget()
        self._identity = toolchain.identity
        self._cache = cache
        self._known: dict[tuple[str, int], _Job] = {}
        self._processes = ProcessGroup()
        self._pool = ThreadPoolExecutor(self.jobs, thread_name_prefix="build")
        self._nvrtc = nvrtc.Pool(self._processes)
        self._launcher_lock = threading.Lock()
        self._launchers_begun: set[str] = set()
        self._submitting = threading.Lock()
        self._closed = False

    def submit(self, configs: Iterable[Config], capability: int) -> list[Future[Built]]:
        """Start building for a compute capability, the earlier configurations first."""
        futures, missing = [], []
        with self._submitting:
            for config in configs:
                job = self._known.get((config.kernel_name, capability))
                if job is None:
                    job = _Job(config, capability, self.kernel_hash(config, capability))
                    self._known[config.kernel_name, capability] = job
                    if found := self._cache.find(job.hash):
                        job.cached = True
                        job.future.set_result(found)
                    else:
                        missing.append(config)
                futures.append(job.future)
            if self._closed:
                self._cancel()
                return futures
            for file in plan_files(missing, self.jobs, self._memory.total_bytes):
                batch = [self._known[config.kernel_name, capability] for config in file]
                family = find_family(file[0].family)
                if family.launcher and family.launcher not in self._launchers_begun:
                    self._launchers_begun.add(family.launcher)
                    # Beside the first kernels, and not after them. They report its failure.
                    self._pool.submit(self._launcher, family.launcher)
                self._pool.submit(self._run, family, batch)
        return futures

    def kernel_hash(self, config: Config, capability: int) -> str:
        """Return the kernel's key in the cache. It does not depend on the others in its file."""
        family = find_family(config.family)
        parts = [render(family, [config]), self._identity]
        parts += nvcc.flags(capability, family.arch_specific)
        if family.launcher:
            parts += [render_launcher(family.launcher), nvrtc.version(), *nvrtc.flags(capability)]
        return content_hash(*parts)

    def counts(self) -> BuildCounts:
        counts: dict[str, int] = defaultdict(int)
        for job in list(self._known.values()):
            if not job.future.done() or job.future.cancelled():
                counts["pending"] += 1
            elif job.future.exception() or isinstance(job.future.result(), BuildFailure):
                counts["failed"] += 1
            else:
                counts["cached" if job.cached else "built"] += 1
        return BuildCounts(**counts)

    def close(self) -> None:
        """Stop at once. Finished kernels stay in the cache, and the others are cancelled."""
        with self._submitting:
            self._closed = True
        self._processes.close()
        self._pool.shutdown(cancel_futures=True)
        self._nvrtc.close()
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _cancel(self) -> None:
        for job in list(self._known.values()):
            if not job.future.done() and job.future.cancel():
                job.future.set_running_or_notify_cancel()  # wakes `wait` and `as_completed` too

    def _run(self, family: Family[Any], batch: Sequence[_Job]) -> None:
        try:
            with self._memory.lend(file_memory_bytes([job.config for job in batch])):
                self._build(family, batch)
        except Exception as error:
            for job in batch:
                if not job.future.done():
                    job.future.set_exception(error)

    def _build(self, family: Family[Any], batch: Sequence[_Job], retries: int = 1) -> None:
        if self._closed:
            return
        started = time.monotonic()
        source = render(family, [job.config for job in batch])
        capability = batch[0].capability
        if family.launcher:
            compiled = self._nvrtc.compile(source, capability)
        else:
            compiled = nvcc.compile_library(
                self.toolchain,
                source,
                capability,
                self._processes,
                family.arch_specific,
                family.in_halves,
            )
        if compiled.binary is not None:
            share_s = (time.monotonic() - started) / len(batch)
            library = self._cache.add_file(compiled.binary, ".cubin" if family.launcher else ".so")
            image = None
            if family.launcher:
                library, image = self._launcher(family.launcher), library
            for job in batch:
                name = job.config.kernel_name
                resources = nvcc.resources(compiled.log, name)
                self._finish(job, Artifact(name, job.hash, library, *resources, share_s, image))
        elif len(batch) > 1:
            for part in _split_failed(batch, compiled.log):
                self._build(family, part)
        elif message := nvcc.diagnostic(compiled.log):
            self._finish(
                batch[0], BuildFailure(batch[0].config.kernel_name, batch[0].hash, message)
            )
        elif retries:  # not the kernel's fault, so it must not be remembered against it
            self._build(family, batch, retries - 1)
        elif not self._closed:
            raise TiletuneError(
                f"the compiler failed twice, and not because of the kernel: "
                f"{compiled.log.strip()[-600:]}\nCheck memory and disk space, and run `tune doctor`"
            )

    def _launcher(self, template: str) -> str:
        """Return the path of a family's host library, and build it if the cache lacks it."""
        source = render_launcher(template)
        key = content_hash(source, self._identity, *nvcc.flags(None))
        with self._launcher_lock:
            if isinstance(found := self._cache.find(key), Artifact):
                return found.library
            compiled = nvcc.compile_library(self.toolchain, source, None, self._processes)
            if compiled.binary is None and not self._closed:  # the compiler may have been killed
                compiled = nvcc.compile_library(self.toolchain, source, None, self._processes)
            if compiled.binary is None:
                raise TiletuneError(
                    f"cannot build the launcher: {compiled.log.strip()[-600:]}\nRun `tune doctor`"
                )
            library = self._cache.add_file(compiled.binary, ".so")
            self._cache.add(Artifact("launcher", key, library, None, None, 0.0))
            return library

    def _finish(self, job: _Job, built: Built) -> None:
        self._cache.add(built)
        job.future.set_result(built)


def _split_failed(batch: Sequence[_Job], log: str) -> list[Sequence[_Job]]:
    """Split a file that failed, to isolate the kernels at fault. The log often names them."""
    named = [job for job in batch if job.config.kernel_name in log]
    others = [job for job in batch if job not in named]
    if named and others:
        return [others, *([job] for job in named)]
    return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
