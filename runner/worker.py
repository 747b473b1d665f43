"""The process that owns the GPU: `python -m tiletune.runner.worker ORDINAL`.

It answers each JSON line on standard input with one on standard output. A fault poisons the
whole process's CUDA context, which is why this is not the process that holds the study.
"""

import json
import os
import sys
import time
from dataclasses import asdict, replace
from functools import cache
from typing import Any

from tiletune.codegen.artifact import Artifact
from tiletune.errors import TiletuneError
from tiletune.runner.bench import Bench, Gpu
from tiletune.runner.device import find_device
from tiletune.runner.driver import CudaError
from tiletune.runner.launch import Kernel, LaunchError
from tiletune.runner.result import Result, Standing, Status
from tiletune.space.problem import Problem


class _Server:
    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._gpu: Gpu | None = None
        self._bench: Bench | None = None

    def start(self) -> None:
        self._gpu = Gpu(find_device(self._ordinal))

    def load(self, problem: dict[str, Any]) -> None:
        assert self._gpu is not None
        if self._bench is not None:
            self._bench.close()
            self._bench = None
        self._bench = Bench(self._gpu, Problem.from_row(problem))

    def trial(self, kernel: list[Any], standing: list[Any] | None) -> dict[str, Any]:
        assert self._bench is not None
        started = time.monotonic()
        try:
            against = Standing(_open(standing[0]), *standing[1:]) if standing else None
            result = self._bench.trial(_open(kernel), against)
        except LaunchError as error:
            result = Result(Status.LAUNCH_FAILED, str(error))
        return asdict(replace(result, cost_s=time.monotonic() - started))

    def compare(self, kernels: list[list[Any]]) -> dict[str, Any]:
        assert self._bench is not None
        return asdict(self._bench.compare([_open(kernel) for kernel in kernels]))


def _open(kernel: list[Any]) -> Kernel:
    artifact, options = kernel
    return _opened(Artifact(**artifact), tuple(options))


_opened = cache(Kernel)  # the bench knows its anchor by identity


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a kernel or a library prints must not be taken for a reply
    server = _Server(int(sys.argv[1]))
    for line in sys.stdin:
        request = json.loads(line)
        try:
            reply = {"answer": getattr(server, request.pop("do"))(**request)}
        except TiletuneError as error:
            reply = {"refusal": str(error)}
        except (CudaError, LaunchError) as error:
            reply = {"fault": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
