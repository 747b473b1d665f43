"""Child processes that cannot outlive us."""

import subprocess
from collections.abc import Sequence
from typing import Any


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
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(command, process_group=self._leader.pid, **options)

    def close(self) -> None:
        assert self._leader.stdin is not None
        self._leader.stdin.close()
        self._leader.wait()
