"""Starts child processes that cannot outlive this one, and connects to them."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

import tiletune


@dataclass(frozen=True)
class Child:
    """A Python child process, and our end of the connection to it."""

    process: "subprocess.Popen[bytes]"
    connection: Connection

    def stop(self) -> int:
        """Kill the process if it is still running, and return its exit status."""
        self.process.kill()
        self.connection.close()
        return self.process.wait()


def parent_connection() -> Connection:
    """In a process started by `ProcessGroup.start_python`, return the connection to its parent."""
    return Connection(os.dup(0))


class ProcessGroup:
    """Children that are all killed when the group is closed, or when this process dies.

    The group's leader is a shell that waits for the end of a pipe from us, and then kills its
    own group. The kernel closes that pipe even after a SIGKILL, and the signal also reaches
    grandchildren, such as the tools that nvcc runs.
    """

    def __init__(self) -> None:
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "read line; kill -9 0"], stdin=subprocess.PIPE, process_group=0
        )

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Start a command in the group. The options are those of `subprocess.Popen`."""
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(command, process_group=self._leader.pid, **options)

    def start_python(self, module: str, log: IO[bytes] | int = subprocess.DEVNULL) -> Child:
        """Run a module of this copy of tiletune. Whatever it prints goes to `log`.

        `multiprocessing.Process` would import the user's main script again, and could not join
        the group.
        """
        paths = [*filter(None, sys.path), str(Path(tiletune.__file__).parents[1])]
        ours, theirs = Pipe()
        with theirs:
            process = self.start(
                [sys.executable, "-P", "-m", module],
                stdin=theirs.fileno(),
                stdout=log,
                stderr=log,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
            )
        return Child(process, ours)

    def close(self) -> None:
        """Kill every process in the group. Any thread may call this."""
        assert self._leader.stdin is not None
        self._leader.stdin.close()
        self._leader.wait()
