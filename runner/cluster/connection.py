"""The connection to a Dask scheduler: lists its workers, and runs tasks on them."""

import asyncio
import logging
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import dask.config
import distributed
from distributed.client import ClosedClientError

from tiletune.errors import TiletuneError
from tiletune.runner.cluster import remote
from tiletune.runner.cluster.session import EndWithClient, Session

CONNECT_S = 10.0
PATIENCE_S = 300.0  # for a new worker to take a lost one's place
POLL_S = 0.25
MOST_LOSSES = 5  # of all the workers that a task was allowed on

T = TypeVar("T")
_Client: Any = distributed.Client  # it has no annotations
_CONNECTION_ERRORS = (OSError, CancelledError, RuntimeError, ClosedClientError)


class _WorkersLost(Exception):
    """Every worker that could have answered has left the cluster."""


class ClusterConnection:
    """One run's Dask client. Any thread may use it.

    Attributes:
        workers: Dask's description of each worker, by address. It is kept up to date.
    """

    def __init__(self, address: str, note: Callable[[str], None]) -> None:
        self.address, self.note = address, note
        self.workers: dict[str, dict[str, Any]] = {}
        self._session = f"tiletune-{uuid.uuid4().hex}"
        self._answers: dict[Hashable, dict[str, Any]] = {}
        self._asking = threading.Lock()
        self._closed, self._scheduler_lost = threading.Event(), False
        with ExitStack() as self._cleanup:
            self._silence_dask()
            self._connect()
            self._start_sessions()
            self._cleanup = self._cleanup.pop_all()
        threading.Thread(target=self._watch_workers, daemon=True).start()

    def run_task(
        self, place: Callable[[], tuple[Sequence[str], tuple[Any, ...]]], **options: Any
    ) -> Any:
        """Run a function of `remote` as a Dask task, and return its result.

        Dask chooses among the allowed workers, and moves the task to another if one dies. If none
        of them is left, Dask would wait for ever, so the task is placed again.

        Args:
            place: Returns the allowed workers, and the function followed by its arguments.
            options: Dask's `resources` and `priority`.
        """
        for _ in range(MOST_LOSSES):
            workers, (function, *arguments) = place()
            key = f"tiletune-{function.__name__}-{uuid.uuid4().hex}"
            call = remote.Call(self._session, function, tuple(arguments))
            try:
                future = self._client.submit(call.as_task, key=key, workers=workers, **options)
                return self._await(workers, self._client.gather, future)
            except _WorkersLost:
                future.cancel()
            except distributed.KilledWorker:  # Dask has moved it as often as it allows
                break
            except _CONNECTION_ERRORS:
                self._closed.wait(4 * POLL_S)  # for `_watch_workers` to see the cause
                self._require_open()
        raise TiletuneError(
            f"several workers in a row were lost during one {function.__name__} task; see their "
            f"logs, and run the command again"
        )

    def ask_each(
        self, workers: Sequence[str], function: Callable[..., T], *arguments: Hashable
    ) -> dict[str, T | TiletuneError]:
        """Return each worker's answer or error. Each is asked once; lost ones are left out."""
        with self._asking:
            known = self._answers.setdefault((function, arguments), {})
            if new := [each for each in workers if each not in known]:
                call = remote.Call(self._session, function, arguments)
                with suppress(_WorkersLost, *_CONNECTION_ERRORS):
                    answers = self._await(
                        new, self._client.run, call.in_thread, workers=new, on_error="return"
                    )
                    for worker, answer in answers.items():
                        if isinstance(answer, ImportError | AttributeError):
                            known[worker] = _other_release(answer)
                        elif isinstance(answer, TiletuneError) or not isinstance(answer, Exception):
                            known[worker] = answer
        self._require_open()
        return {worker: known[worker] for worker in workers if worker in known}

    def wait_for(self, find: Callable[[], T | None], what: str, limit_s: float | None = None) -> T:
        """Call `find` until it returns something, and return that. `what` names it for the user."""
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

    def close(self) -> None:
        """Disconnect. The scheduler then cancels the run's tasks, and ends its sessions."""
        self._closed.set()
        with suppress(OSError):
            self._cleanup.close()

    def _await(
        self, needed: Sequence[str], method: Callable[..., Any], /, *arguments: Any, **options: Any
    ) -> Any:
        """Call a method of the client, and wait for as long as one of the `needed` workers lives.

        The client's own time-outs would cancel a transfer that is under way.
        """

        async def call() -> Any:
            return await method(*arguments, asynchronous=True, **options)

        self._require_open()
        pending = asyncio.run_coroutine_threadsafe(call(), self._client.loop.asyncio_loop)
        while not wait([pending], POLL_S).done:
            self._require_open()
            if self.workers.keys().isdisjoint(needed):
                raise _WorkersLost
        return pending.result()

    def _silence_dask(self) -> None:
        """Stop Dask from printing tracebacks of losses that we handle, and advice on binaries."""
        for logger in map(logging.getLogger, ("distributed", "distributed.client")):
            self._cleanup.callback(self._restore_logger, logger, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        threshold = {"distributed.admin.large-graph-warning-threshold": "1GB"}
        self._cleanup.enter_context(dask.config.set(threshold))

    def _restore_logger(self, logger: logging.Logger, level: int) -> None:
        if not self._scheduler_lost:  # or the client would log its last try to reconnect
            logger.setLevel(level)

    def _connect(self) -> None:
        try:
            if not self.address.strip():  # Dask would start a cluster of its own
                raise ValueError("the address is empty")
            self._client: Any = _Client(self.address, timeout=CONNECT_S, set_as_default=False)
            self._cleanup.callback(self._client.close, timeout=3)
            self._list_workers()
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise TiletuneError(
                f"cannot reach a Dask scheduler at {self.address}: {error}. Check that it runs, "
                f"and write its address as tcp://HOST:PORT"
            ) from None

    def _start_sessions(self) -> None:
        try:
            self._client.register_plugin(EndWithClient(self._session, self._client.id))
            self._client.register_plugin(Session(self._session))
        except (ImportError, AttributeError) as error:
            raise _other_release(error) from None
        except OSError as error:
            raise TiletuneError(
                f"lost a machine of the cluster while starting: {error}; run the command again"
            ) from None

    def _list_workers(self) -> None:
        """Ask the scheduler. `Client.scheduler_info` would hide that it is gone."""
        ask = self._client.scheduler.identity
        self.workers = self._client.sync(ask, n_workers=-1, callback_timeout=60)["workers"]

    def _watch_workers(self) -> None:
        while not self._closed.wait(2 * POLL_S):
            try:
                self._list_workers()
            except Exception:  # Dask has many ways to say it
                self._scheduler_lost = True
                return

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise CancelledError
        self._scheduler_lost |= self._client.status != "running"
        if self._scheduler_lost:
            raise TiletuneError(
                f"lost the Dask scheduler at {self.address}. Finished trials are kept; start it "
                f"again, and the same command resumes"
            )


def _other_release(error: Exception) -> TiletuneError:
    return TiletuneError(
        f"a machine of the cluster said: {error}; install {remote.release()} on the scheduler "
        f"and on every worker"
    )
