"""The connection to a scheduler: which workers there are, and calls to them."""

import asyncio
import logging
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

import distributed

from tiletune.errors import TiletuneError
from tiletune.runner.cluster import remote

CONNECT_S = 10.0
PATIENCE_S = 300.0  # for a worker to take a lost one's place
POLL_S = 0.25
RENEW_S = remote.LEASE_S / 4
MOST_LOSSES = 5  # of workers, to one request

T = TypeVar("T")
_Client: Any = distributed.Client  # it has no annotations


class WorkerLost(Exception):
    """The request has no outcome, and can be made again."""


class Crew:
    """Any thread may use it. `workers` has Dask's description of each, by address."""

    def __init__(self, address: str, note: Callable[[str], None]) -> None:
        self.address, self.note = address, note
        self.workers: dict[str, dict[str, Any]] = {}
        self._run = uuid.uuid4().hex
        self._known: dict[Hashable, Any] = {}
        self._closed = threading.Event()
        self._failure: TiletuneError | None = None
        self._logger = logging.getLogger("distributed")
        self._level = self._logger.level
        self._logger.setLevel(logging.CRITICAL + 1)  # it prints tracebacks of what we handle
        try:
            if not address.strip():  # Dask would start a cluster of its own
                raise ValueError("the address is empty")
            self._client: Any = _Client(address, timeout=CONNECT_S, set_as_default=False)
            self._refresh()
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            self._logger.setLevel(self._level)
            raise TiletuneError(
                f"cannot reach a Dask scheduler at {address}: {error}. Check that it runs, and "
                f"write its address as tcp://HOST:PORT"
            ) from None
        threading.Thread(target=self._watch, daemon=True).start()

    def call(self, worker: str, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function of `remote` on one worker, outside Dask's queue of tasks.

        A trial is tied to its GPU and takes milliseconds, so a task's scheduling only slows it.
        """
        future = self._send([worker], remote.answer_aside, self._run, function, *arguments)
        while not wait([future], POLL_S).done:
            self._require_open()
            if worker not in self.workers:
                future.cancel()
                raise WorkerLost
        try:
            reply = future.result()[worker]
        except (OSError, CancelledError, RuntimeError):
            raise WorkerLost from None
        except (ImportError, AttributeError) as error:
            reply = remote.Reply(refusal=f"{error}; install {remote.release()} there")
        return self._opened(reply, worker)  # type: ignore[no-any-return]

    def task(self, workers: Sequence[str], function: Callable[..., T], *arguments: Any) -> T:
        """Run a function of `remote` as a Dask task, on whichever of these is free."""
        try:
            future = self._client.submit(
                remote.answer,
                *(self._run, function, *arguments),
                key=f"tiletune-{function.__name__}-{uuid.uuid4().hex}",
                workers=workers,
            )
            while True:
                self._require_open()
                with suppress(TimeoutError):
                    reply = future.result(timeout=4 * POLL_S)
                    break
                if self.workers.keys().isdisjoint(workers):  # Dask would wait for them for ever
                    future.cancel()
                    raise WorkerLost
        except (distributed.KilledWorker, OSError, CancelledError, RuntimeError):
            self._require_open()
            raise WorkerLost from None
        except ImportError as error:
            reply = remote.Reply(refusal=f"{error}; install {remote.release()} there")
        return self._opened(reply, "that builds")  # type: ignore[no-any-return]

    def ask_each(
        self, workers: Sequence[str], function: Callable[..., T], *arguments: Hashable
    ) -> dict[str, T | TiletuneError]:
        """Their answers or refusals, which are remembered. Lost workers are left out."""

        def ask(worker: str) -> None:
            try:
                self._known[worker, function, arguments] = self.call(worker, function, *arguments)
            except TiletuneError as refusal:
                self._known[worker, function, arguments] = refusal
            except WorkerLost:
                pass

        if new := [each for each in workers if (each, function, arguments) not in self._known]:
            pool = ThreadPoolExecutor(min(len(new), 32))
            try:
                list(pool.map(ask, new))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        self._require_open()
        keys = {worker: (worker, function, arguments) for worker in workers}
        return {worker: self._known[key] for worker, key in keys.items() if key in self._known}

    def wait_for(self, find: Callable[[], T | None], what: str, limit_s: float | None = None) -> T:
        """What `find` gives, as soon as it gives anything."""
        limit_s = limit_s or PATIENCE_S
        deadline, told = time.monotonic() + limit_s, False
        while not (found := find()):
            if time.monotonic() > deadline:
                raise TiletuneError(
                    f"the cluster at {self.address} has had no {what} for {limit_s:.0f} s; start "
                    f"one, and run the command again"
                )
            if not told:
                self.note(f"Waiting up to {limit_s:.0f} s for a {what}.")
                told = True
            self._closed.wait(POLL_S)
            self._require_open()
        return found

    def retry(self, attempt: Callable[[], T], what: str) -> T:
        for losses in range(MOST_LOSSES):
            try:
                return attempt()
            except WorkerLost:
                self._closed.wait(POLL_S * 2**losses)  # until the scheduler has noticed too
                self._require_open()
        raise TiletuneError(
            f"{MOST_LOSSES} workers in a row were lost while {what}; see their logs, and run the "
            f"command again"
        )

    def close(self) -> None:
        """End our compilers and timing processes on every worker."""
        self._closed.set()
        if self._failure is None and self.workers:
            ending = remote.answer_aside, self._run, remote.Session.end
            wait([self._send(list(self.workers), *ending, on_error="ignore")], timeout=3)
        with suppress(OSError):
            self._client.close(timeout=3)
        self._logger.setLevel(self._level)

    def _send(self, workers: list[str], *call: Any, **options: Any) -> Future[Any]:
        async def run() -> Any:
            return await self._client.run(*call, workers=workers, asynchronous=True, **options)

        if self._client.status == "closed":
            raise self._failure or CancelledError()
        return asyncio.run_coroutine_threadsafe(run(), self._client.loop.asyncio_loop)

    def _opened(self, reply: remote.Reply, worker: str) -> Any:
        if reply.expired:
            raise WorkerLost
        if reply.refusal is not None:
            raise TiletuneError(f"on the worker {worker}: {reply.refusal}")
        return reply.value

    def _refresh(self) -> None:
        ask = self._client.scheduler.identity
        self.workers = self._client.sync(ask, n_workers=-1, callback_timeout=60)["workers"]

    def _watch(self) -> None:
        renewed = time.monotonic()
        while not self._closed.wait(2 * POLL_S):
            try:
                self._refresh()
                if self.workers and time.monotonic() - renewed > RENEW_S:
                    self._send(list(self.workers), remote.renew, self._run, on_error="ignore")
                    renewed = time.monotonic()
            except Exception:  # Dask has many ways to say it
                self._failure = TiletuneError(
                    f"lost the Dask scheduler at {self.address}. Finished trials are kept; start "
                    f"it again, and the same command resumes"
                )
                return

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise CancelledError
        if self._failure is not None:
            raise self._failure
