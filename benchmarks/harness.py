"""Running tuned kernels again in this process, beside whatever they are compared with."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache

from tiletune import Problem
from tiletune.codegen.artifact import Artifact
from tiletune.codegen.builder import Builder, Built
from tiletune.codegen.cache import Cache
from tiletune.runner.bench import Bench, Gpu
from tiletune.runner.device import find_device
from tiletune.runner.launch import Kernel
from tiletune.runner.machine import find_machine
from tiletune.runner.process.gpu_lock import gpu_lock
from tiletune.space.config import Config


@cache
def gpu() -> Gpu:
    return Gpu(find_device())


@contextmanager
def bench_for(problem: Problem) -> Iterator[Bench]:
    """Runs on the same GPU wait until it is closed."""
    with gpu_lock(gpu().support.device), closing(Bench(gpu(), problem)) as bench:
        yield bench


def build(configs: Sequence[Config]) -> list[Built]:
    """For the GPU that is here, all at once."""
    machine = find_machine(require_gpu=True)
    assert machine.device is not None
    with Builder(machine.toolchain(), Cache()) as builder:
        return [future.result() for future in builder.submit(configs, machine.device.capability)]


def open_kernels(configs: Sequence[Config]) -> list[Kernel]:
    gpu()
    kernels = []
    for config, built in zip(configs, build(configs), strict=True):
        assert isinstance(built, Artifact), built
        kernels.append(Kernel(built, config.launch_options))
    return kernels
