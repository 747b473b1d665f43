"""Building kernels in parallel, several to a file, through the cache."""

import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from tiletune.codegen import nvcc, nvrtc
from tiletune.codegen.artifact import Artifact, BuildFailure
from tiletune.codegen.cache import Cache, content_hash
from tiletune.codegen.host import parallel_jobs
from tiletune.codegen.processes import ProcessGroup
from tiletune.codegen.render import render, render_launcher
from tiletune.codegen.toolchain import Toolchain
from tiletune.errors import TiletuneError
from tiletune.space.config import Config
from tiletune.space.families import FAMILIES, find_family
from tiletune.space.family import Family

Built = Artifact | BuildFailure


@dataclass(frozen=True)
class BuildCounts:
    """Kernels by what became of them."""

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
        self.jobs = jobs or parallel_jobs(max(f.build_memory_bytes for f in FAMILIES.values()))
        self._identity = toolchain.identity
        self._cache = cache
        self._known: dict[tuple[str, int], _Job] = {}
        self._processes = ProcessGroup()
        self._pool = ThreadPoolExecutor(self.jobs, thread_name_prefix="build")
        self._nvrtc = nvrtc.Pool(self._processes)
        self._launcher_lock = threading.Lock()
        self._closed = False

    def submit(self, configs: Iterable[Config], capability: int) -> list[Future[Built]]:
        """Start building for a compute capability, the earlier configurations first."""
        futures = []
        missing: dict[tuple[str, str], list[_Job]] = defaultdict(list)
        for config in configs:
            job = self._known.get((config.kernel_name, capability))
            if job is None:
                job = _Job(config, capability, self.kernel_hash(config, capability))
                self._known[config.kernel_name, capability] = job
                if found := self._cache.find(job.hash):
                    job.cached = True
                    job.future.set_result(found)
                else:
                    missing[config.family, config.problem].append(job)
            futures.append(job.future)
        for family, batch in self._batches(missing):
            self._pool.submit(self._run, family, batch)
        return futures

    def kernel_hash(self, config: Config, capability: int) -> str:
        """The kernel's address in the cache. Its neighbours in a file have no part in it."""
        family = find_family(config.family)
        parts = [render(family, [config]), self._identity, *nvcc.flags(capability)]
        if family.launcher:
            parts += [render_launcher(family.launcher), nvrtc.version(), *nvrtc.flags(capability)]
        return content_hash(*parts)

    def counts(self) -> BuildCounts:
        tally: dict[str, int] = defaultdict(int)
        for job in list(self._known.values()):
            if not job.future.done():
                tally["pending"] += 1
            elif job.future.exception() or isinstance(job.future.result(), BuildFailure):
                tally["failed"] += 1
            else:
                tally["cached" if job.cached else "built"] += 1
        return BuildCounts(**tally)

    def close(self) -> None:
        """Stop at once. Finished kernels stay in the cache."""
        self._closed = True
        self._processes.close()
        self._pool.shutdown(cancel_futures=True)
        self._nvrtc.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _batches(
        self, groups: Mapping[tuple[str, str], list[_Job]]
    ) -> Iterator[tuple[Family[Any], list[_Job]]]:
        """As few files as fill whole rounds of the pool: each costs a parse of the headers."""
        files = {
            key: math.ceil(len(jobs) / find_family(key[0]).kernels_per_file)
            for key, jobs in groups.items()
        }
        for _ in range(-sum(files.values()) % self.jobs):  # split the fullest for the idle cores
            files[max(files, key=lambda key: len(groups[key]) / files[key])] += 1
        for key, jobs in groups.items():
            bounds = {len(jobs) * index // files[key] for index in range(files[key] + 1)}
            for start, end in itertools.pairwise(sorted(bounds)):
                yield find_family(key[0]), jobs[start:end]

    def _run(self, family: Family[Any], batch: Sequence[_Job]) -> None:
        try:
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
            compiled = nvcc.compile_library(self.toolchain, source, capability, self._processes)
        if compiled.binary is not None:
            share_s = (time.monotonic() - started) / len(batch)
            library = self._cache.add_file(compiled.binary, ".cubin" if family.launcher else ".so")
            image = None
            if family.launcher:
                library, image = self._launcher(family.launcher, capability), library
            for job in batch:
                name = job.config.kernel_name
                resources = nvcc.resources(compiled.log, name)
                self._finish(job, Artifact(name, job.hash, library, *resources, share_s, image))
        elif len(batch) > 1:  # halve the file until the kernels at fault stand alone
            self._build(family, batch[: len(batch) // 2])
            self._build(family, batch[len(batch) // 2 :])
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

    def _launcher(self, template: str, capability: int) -> str:
        """The path of a family's host library. The first build to need it builds it."""
        source = render_launcher(template)
        key = content_hash(source, self._identity, *nvcc.flags(capability))
        with self._launcher_lock:
            if isinstance(found := self._cache.find(key), Artifact):
                return found.library
            compiled = nvcc.compile_library(self.toolchain, source, capability, self._processes)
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
