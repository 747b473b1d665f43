"""Builds as Dask tasks. Their binaries are fetched by content hash into the cache here."""

import sys
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from tiletune.codegen.artifact import Artifact
from tiletune.codegen.batching import plan_files
from tiletune.codegen.builder import BuildCounts, Built
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import Toolchain
from tiletune.errors import TiletuneError
from tiletune.runner.cluster import remote
from tiletune.runner.cluster.crew import Crew
from tiletune.runner.cluster.roles import Roles
from tiletune.space.config import Config

MOST_TASKS = 256  # at the scheduler at once

_Job = tuple[Config, Future[Built]]


class ClusterBuilder:
    """A `Builder` for the toolchain that most of the workers have. The others build nothing."""

    def __init__(
        self, crew: Crew, roles: Roles, cache: Cache, capability: int, driver_major: int | None
    ) -> None:
        self._crew, self._roles, self._cache = crew, roles, cache
        self._wanted = capability, driver_major
        answers = crew.wait_for(
            lambda: crew.ask_each(roles.builders(), remote.compiler, *self._wanted), "worker"
        )
        found = [each for each in answers.values() if isinstance(each, remote.Compiler)]
        if not found:
            raise TiletuneError(f"no worker can build; {next(iter(answers.values()))}")
        shares = Counter(each.identity for each in found)
        chosen = max(found, key=lambda each: (shares[each.identity], each.identity))
        self.toolchain, self._identity = chosen.toolchain, chosen.identity
        if others := len(answers) - shares[chosen.identity]:
            crew.note(f"{others} of {len(answers)} workers have another toolchain, and are idle.")
        self._known: dict[tuple[str, int], Future[Built]] = {}
        self._tally: Counter[str] = Counter()
        self._guard = threading.Lock()
        self._pool = ThreadPoolExecutor(MOST_TASKS, thread_name_prefix="build")

    def submit(self, configs: Iterable[Config], capability: int) -> list[Future[Built]]:
        futures, missing = [], []
        with self._guard:
            for config in configs:
                if (key := (config.kernel_name, capability)) not in self._known:
                    self._known[key] = Future()
                    self._tally["pending"] += 1
                    missing.append(config)
                futures.append(self._known[key])
        if missing:
            workers = self._crew.workers
            threads = sum(workers[w]["nthreads"] for w in self._toolchains() if w in workers)
            # A worker splits a file that is too large for its memory.
            for file in plan_files(missing, max(1, threads), sys.maxsize):
                jobs = [(each, self._known[each.kernel_name, capability]) for each in file]
                self._pool.submit(self._run, jobs, capability)
        return futures

    def kernel_hash(self, config: Config, capability: int) -> str:
        def attempt() -> str:
            worker, toolchain = next(iter(self._await_toolchains().items()))
            return self._crew.call(worker, remote.kernel_hash, toolchain, config.key, capability)

        return self._crew.retry(attempt, "hashing a kernel")

    def counts(self) -> BuildCounts:
        with self._guard:
            return BuildCounts(**self._tally)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        for future in list(self._known.values()):
            future.cancel()

    def _toolchains(self) -> dict[str, Toolchain]:
        answers = self._crew.ask_each(self._roles.builders(), remote.compiler, *self._wanted)
        return {
            worker: each.toolchain
            for worker, each in answers.items()
            if isinstance(each, remote.Compiler) and each.identity == self._identity
        }

    def _await_toolchains(self) -> dict[str, Toolchain]:
        return self._crew.wait_for(self._toolchains, "worker with the run's toolchain")

    def _run(self, jobs: Sequence[_Job], capability: int) -> None:
        keys = [config.key for config, _ in jobs]
        try:
            kernels, cached = self._crew.retry(lambda: self._build(keys, capability), "building")
        except Exception as error:
            for _, future in jobs:
                with suppress(Exception):  # it was cancelled
                    future.set_exception(error)
            return
        sound = sum(isinstance(built, Artifact) for built in kernels)
        with self._guard:
            self._tally.update(
                pending=-len(jobs), failed=len(jobs) - sound, cached=cached, built=sound - cached
            )
        for (_, future), built in zip(jobs, kernels, strict=True):
            future.set_result(built)

    def _build(self, keys: list[str], capability: int) -> tuple[list[Built], int]:
        toolchains = self._await_toolchains()
        worker, kernels, cached = self._crew.task(
            list(toolchains), remote.build, toolchains, keys, capability
        )
        if names := self._cache.missing_files(k for k in kernels if isinstance(k, Artifact)):
            self._cache.add_files(self._crew.call(worker, remote.read_files, names))
        kernels = [self._cache.located(k) if isinstance(k, Artifact) else k for k in kernels]
        for built in kernels:
            self._cache.add(built)
        return kernels, cached
