"""The process that owns the GPU: `python -m tiletune.runner.process.server ORDINAL`.

It answers each JSON line on standard input with one on standard output. A fault poisons the
whole process's CUDA context, which is why this is not the process that holds the study.

Each request waits for its turn on the GPU. The turn is taken here, so that a run which is
suspended with Ctrl-Z holds nobody up.
"""

import json
import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from typing import Any

from tiletune.codegen.artifact import Artifact
from tiletune.errors import TiletuneError
from tiletune.runner.bench import Bench, Gpu
from tiletune.runner.device import Device, find_device
from tiletune.runner.driver import CudaError
from tiletune.runner.launch import Kernel, LaunchError
from tiletune.runner.process.gpu_lock import turn_on
from tiletune.runner.reference.kernels import compile_support
from tiletune.runner.result import Result, Standing, Status
from tiletune.space.problem import Problem


class _Server:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._gpu: Gpu | None = None
        self._bench: Bench | None = None

    def start(self) -> None:
        self._gpu = Gpu(self._device)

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
    device = find_device(int(sys.argv[1]))
    server = _Server(device)
    with suppress(TiletuneError):  # `start` reports it
        compile_support(device.capability)  # it is remembered, and needs no turn

    def say(**reply: Any) -> None:
        print(json.dumps(reply), file=replies, flush=True)

    for line in sys.stdin:
        request = json.loads(line)
        try:
            with turn_on(device, lambda flag: say(waiting=flag)):
                answer = getattr(server, request.pop("do"))(**request)
        except TiletuneError as error:
            say(refusal=str(error))
        except (CudaError, LaunchError) as error:
            say(fault=str(error))
        else:
            say(answer=answer)


if __name__ == "__main__":
    main()
