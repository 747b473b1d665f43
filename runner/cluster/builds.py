"""Runs builds as Dask tasks, and stores the binaries that they return in the cache here."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from tiletune.codegen.artifact import Artifact
from tiletune.codegen.batching import plan_files
from tiletune.codegen.builder import BuildCounts, Built
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import Toolchain
from tiletune.errors import TiletuneError
from tiletune.runner.cluster import remote
from tiletune.runner.cluster.connection import ClusterConnection
from tiletune.runner.cluster.session import BUILD_RESOURCE
from tiletune.runner.cluster.workers import WorkerRoles
from tiletune.space.config import Config

MOST_TASKS = 256  # at the scheduler at once

T = TypeVar("T")
_Job = tuple[Config, Future[Built]]


class ClusterBuilder:
    """A `Builder` for the toolchain that most of the workers have. The others build nothing."""

    def __init__(
        self,
        connection: ClusterConnection,
        roles: WorkerRoles,
        cache: Cache,
        capability: int,
        driver_major: int | None,
    ) -> None:
        self._connection, self._roles, self._cache = connection, roles, cache
        self._wanted = capability, driver_major
        answers = connection.wait_for(self._compilers, "worker")
        found = [each for each in answers.values() if isinstance(each, remote.Compiler)]
        if not found:
            raise TiletuneError(f"no worker can build; {next(iter(answers.values()))}")
        shares = Counter(each.identity for each in found)
        chosen = max(found, key=lambda each: (shares[each.identity], each.identity))
        self.toolchain, self._identity = chosen.toolchain, chosen.identity
        if idle := len(answers) - shares[chosen.identity]:
            connection.note(
                f"{idle} of {len(answers)} workers have another toolchain, and are idle."
            )
        self._known: dict[tuple[str, int], Future[Built]] = {}
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(MOST_TASKS, thread_name_prefix="build")

    def submit(self, configs: Iterable[Config], capability: int) -> list[Future[Built]]:
        futures, missing = [], []
        with self._lock:
            for config in configs:
                if (key := (config.kernel_name, capability)) not in self._known:
                    self._known[key] = Future()
                    self._counts["pending"] += 1
                    missing.append(config)
                futures.append(self._known[key])
        if missing:
            workers = self._connection.workers
            threads = sum(workers[w]["nthreads"] for w in self._toolchains() if w in workers)
            # A worker splits a file that is too large for its memory.
            for file in plan_files(missing, max(1, threads), sys.maxsize):
                jobs = [(each, self._known[each.kernel_name, capability]) for each in file]
                self._pool.submit(self._build, jobs, capability)
        return futures

    def kernel_hash(self, config: Config, capability: int) -> str:
        return self._run(remote.kernel_hash, config.key, capability, priority=1)

    def counts(self) -> BuildCounts:
        with self._lock:
            return BuildCounts(**self._counts)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for future in list(self._known.values()):
            future.cancel()

    def _compilers(self) -> dict[str, remote.Compiler | TiletuneError]:
        return self._connection.ask_each(self._roles.builders(), remote.compiler, *self._wanted)

    def _toolchains(self) -> dict[str, Toolchain]:
        """Return the run's toolchain as each worker that has it finds it, by address."""
        return {
            worker: each.toolchain
            for worker, each in self._compilers().items()
            if isinstance(each, remote.Compiler) and each.identity == self._identity
        }

    def _run(self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Run a task on any worker that has the run's toolchain."""

        def place() -> tuple[list[str], tuple[Any, ...]]:
            found = self._connection.wait_for(self._toolchains, "worker with the run's toolchain")
            return list(found), (function, found, *arguments)

        result: T = self._connection.run_task(place, **options)
        return result

    def _build(self, jobs: Sequence[_Job], capability: int) -> None:
        keys = [config.key for config, _ in jobs]
        try:
            result = self._run(remote.build, keys, capability, resources={BUILD_RESOURCE: 1})
            kernels = self._store(result)
        except Exception as error:
            for _, future in jobs:
                with suppress(InvalidStateError):  # it was cancelled
                    future.set_exception(error)
            return
        good, cached = sum(isinstance(each, Artifact) for each in kernels), result.cached
        with self._lock:
            self._counts.update(
                pending=-len(jobs), failed=len(jobs) - good, cached=cached, built=good - cached
            )
        for (_, future), built in zip(jobs, kernels, strict=True):
            future.set_result(built)

    def _store(self, result: remote.BuildResult) -> list[Built]:
        """Put a worker's kernels in the cache here, and return them with their paths in it."""
        self._cache.add_files(result.files)
        kernels = [self._cache.located(k) if isinstance(k, Artifact) else k for k in result.kernels]
        for built in kernels:
            self._cache.add(built)
        return kernels
