"""The connection to one worker process: sends requests, applies time-outs and explains a death."""

import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.runner.device import Device
from tiletune.runner.result import Result, Status
from tiletune.space.problem import Problem
from tiletune.system.processes import ProcessGroup

START_TIMEOUT_S = 180.0
LONG_WAIT_S = 15.0  # for the GPU's lock; after this the user is told

# No kernel causes these. They come from a person, a batch system, or a lack of memory.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Reply(Enum):
    """The kinds of message from the worker process. Each is sent in a pair with its value."""

    ANSWER = auto()
    ERROR = auto()  # the message of a `TiletuneError`
    FAULT = auto()  # the message of a CUDA error
    WAITING = auto()  # True when it starts to wait for the GPU's lock, and False when it has it


class RequestFailed(Exception):
    """The request made the process fault, crash or hang, so the process must be replaced."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.result = Result(status, message)


class ProcessKilled(Exception):
    """The process was killed from outside, so the request can be sent to a new one."""


class Channel:
    """Starts a worker process, which sets up the GPU at once, and sends it requests.

    Attributes:
        problem: The problem whose operands the process holds.
    """

    def __init__(self, device: Device, note: Callable[[str], None]) -> None:
        self.problem: Problem | None = None
        self._device, self._note = device, note
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._group = ProcessGroup()
        self._child = self._group.start_python("tiletune.runner.process.server", self._log)
        self._starting = True
        self._send(device)
        self._send(("start", ()))

    def request(self, timeout_s: float, method: str, *arguments: object) -> Any:
        """Call a method of the server, and return its answer."""
        if self._starting:
            self._starting = False
            self._receive(START_TIMEOUT_S)
        self._send((method, arguments))
        return self._receive(timeout_s)

    def kill(self) -> None:
        """Kill the process. A thread that is in `request` gets `ProcessKilled`."""
        self._group.close()

    def close(self) -> None:
        self.kill()
        self._child.stop()
        self._log.close()

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # a dead process is noticed by the next read
            self._child.connection.send(message)

    def _receive(self, timeout_s: float) -> Any:
        """Return the next answer. Time spent waiting for the GPU's lock does not count."""
        connection = self._child.connection
        while connection.poll(timeout_s):
            try:
                kind, value = connection.recv()
            except (EOFError, OSError):
                raise self._cause_of_death() from None
            if kind is Reply.ANSWER:
                return value
            if kind is Reply.ERROR:
                raise TiletuneError(value)
            if kind is Reply.FAULT:
                raise RequestFailed(Status.FAULT, value)
            if value and not connection.poll(LONG_WAIT_S):
                self._note(f"Waiting for another run to give up the {self._device.name}.")
                connection.poll(None)
        raise RequestFailed(Status.TIMEOUT, f"gave no answer within {timeout_s:.0f} s")

    def _cause_of_death(self) -> Exception:
        status = self._child.process.wait()
        if -status in _FROM_OUTSIDE:
            return ProcessKilled(signal.Signals(-status).name)
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        message = " ".join([f"the worker died with status {status}.", *last])
        return RequestFailed(Status.FAULT, message)
