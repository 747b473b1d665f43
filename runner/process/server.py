"""The worker process that owns a GPU. `channel.Channel` starts it.

It first receives its `Device`, and then requests: the name of a method of `_Server`, with the
arguments. A fault ruins the CUDA context of a whole process, which is why this is not the process
that holds the study.

Each request holds the GPU's lock. The lock is taken here and not in the parent, so that a run
which is suspended with Ctrl-Z blocks no other run.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from tiletune.errors import TiletuneError
from tiletune.runner.bench import Bench, Gpu
from tiletune.runner.device import Device
from tiletune.runner.driver import CudaError
from tiletune.runner.launch import Kernel, LaunchError
from tiletune.runner.process.channel import Reply
from tiletune.runner.process.client import Launchable
from tiletune.runner.process.gpu_lock import gpu_lock
from tiletune.runner.result import Comparison, Control, Result, Status
from tiletune.runner.support.kernels import compile_support
from tiletune.space.problem import Problem
from tiletune.system.processes import parent_connection


class _Server:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._gpu: Gpu | None = None
        self._bench: Bench | None = None

    def start(self) -> None:
        self._gpu = Gpu(self._device)

    def load(self, problem: Problem) -> None:
        assert self._gpu is not None
        if self._bench is not None:
            self._bench.close()
            self._bench = None
        self._bench = Bench(self._gpu, problem)

    def trial(self, kernel: Launchable, control: Control[Launchable] | None) -> Result:
        assert self._bench is not None
        started = time.monotonic()
        try:
            opened = None
            if control is not None:
                opened = Control(_open(control.kernel), control.kernel_us, control.best_us)
            result = self._bench.trial(_open(kernel), opened)
        except LaunchError as error:
            result = Result(Status.LAUNCH_FAILED, str(error))
        return replace(result, cost_s=time.monotonic() - started)

    def compare(self, kernels: Sequence[Launchable]) -> Comparison:
        assert self._bench is not None
        return self._bench.compare([_open(kernel) for kernel in kernels])


def _open(kernel: Launchable) -> Kernel:
    artifact, options = kernel
    return _opened(artifact, tuple(options))


_opened = cache(Kernel)  # the bench recognises its reference kernel by identity


def main() -> None:
    parent = parent_connection()
    device: Device = parent.recv()
    server = _Server(device)
    with suppress(TiletuneError):  # `start` reports it
        compile_support(device.capability)  # cached, so it is not compiled under the lock

    while True:
        method, arguments = parent.recv()
        try:
            with gpu_lock(device, lambda waiting: parent.send((Reply.WAITING, waiting))):
                reply = Reply.ANSWER, getattr(server, method)(*arguments)
        except TiletuneError as error:
            reply = Reply.ERROR, str(error)
        except (CudaError, LaunchError) as error:
            reply = Reply.FAULT, str(error)
        parent.send(reply)


if __name__ == "__main__":
    main()
