"""One life of a worker process: requests, answers, time-outs, and how it died."""

import json
import select
import signal
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.runner.device import Device
from tiletune.runner.result import Result, Status
from tiletune.space.problem import Problem
from tiletune.system.processes import ProcessGroup

START_TIMEOUT_S = 180.0
LONG_WAIT_S = 15.0  # for a turn on the GPU; then the user is told

# No kernel causes these. They come from a person, a batch system, or a lack of memory.
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Lost(Exception):
    """The process is of no more use, and the request is to blame."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.result = Result(status, message)


class Killed(Exception):
    """The process was ended from outside, which says nothing about the request."""


class Channel:
    """The process starts to set up the GPU at once. `problem` is the one that it has loaded."""

    def __init__(self, device: Device, note: Callable[[str], None]) -> None:
        self.problem: Problem | None = None
        self._device, self._note = device, note
        self._cleanup = ExitStack()
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._group = ProcessGroup()
        self._child = self._cleanup.enter_context(
            self._group.start_python(
                "tiletune.runner.process.server", str(device.ordinal), stderr=self._log, bufsize=0
            )
        )
        self._unread = b""
        self._starting = True
        self._send({"do": "start"})

    def ask(self, timeout_s: float, **request: Any) -> Any:
        if self._starting:
            self._starting = False
            self._receive(START_TIMEOUT_S)
        self._send(request)
        return self._receive(timeout_s)

    def kill(self) -> None:
        """Any thread may call this. One that is in `ask` gets `Killed`."""
        self._group.close()

    def close(self) -> None:
        self.kill()
        self._cleanup.close()

    def _send(self, request: dict[str, Any]) -> None:
        assert self._child.stdin is not None
        data = json.dumps(request).encode() + b"\n"
        with suppress(BrokenPipeError):  # its death shows when we read
            while data:
                data = data[self._child.stdin.write(data) :]

    def _receive(self, timeout_s: float) -> Any:
        """The time-out runs from the moment when the worker has its turn."""
        while (reply := self._read(timeout_s)) is not None and "waiting" in reply:
            if self._read(LONG_WAIT_S) is None:
                self._note(f"Waiting for another run to give up the {self._device.name}.")
                self._read(None)
        if reply is None:
            raise Lost(Status.TIMEOUT, f"gave no answer within {timeout_s:.0f} s")
        if "refusal" in reply:
            raise TiletuneError(reply["refusal"])
        if "fault" in reply:
            raise Lost(Status.FAULT, reply["fault"])
        return reply["answer"]

    def _read(self, timeout_s: float | None) -> Any:
        """The next line's object, or None if none comes in time."""
        assert self._child.stdout is not None
        while b"\n" not in self._unread:
            if not select.select([self._child.stdout], [], [], timeout_s)[0]:
                return None
            if not (chunk := self._child.stdout.read(1 << 16)):
                raise self._death()
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    def _death(self) -> Exception:
        status = self._child.wait()
        if -status in _FROM_OUTSIDE:
            return Killed(signal.Signals(-status).name)
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return Lost(Status.FAULT, " ".join([f"the worker died with status {status}.", *last]))
