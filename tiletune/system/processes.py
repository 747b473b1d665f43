"""Child processes that cannot outlive us."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tiletune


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

    def start_python(
        self, module: str, *arguments: str, **options: Any
    ) -> "subprocess.Popen[bytes]":
        """Run a module of this very package, wherever it is and whatever the folder holds."""
        paths = [*filter(None, sys.path), str(Path(tiletune.__file__).parents[1])]
        return self.start(
            [sys.executable, "-P", "-m", module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
            **options,
        )

    def close(self) -> None:
        assert self._leader.stdin is not None
        self._leader.stdin.close()
        self._leader.wait()
