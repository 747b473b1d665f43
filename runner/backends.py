"""Gives a run its GPUs, builder and timing workers, on this machine or on a Dask cluster."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec

from tiletune.codegen.builder import Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import find_toolchain
from tiletune.errors import TiletuneError
from tiletune.runner.device import Device, NoDevice
from tiletune.runner.evaluator import BuildService, Evaluator, LiveEvaluator, TrialRunner
from tiletune.runner.machine import Machine, find_machine
from tiletune.runner.process.client import Worker
from tiletune.runner.rates import unmeasured_rates


def require_extra(module: str, extra: str, option: str) -> None:
    """Raise unless the module that an option needs is installed."""
    if find_spec(module) is None:
        raise TiletuneError(
            f'{option} needs {module}; run `pip install ".[{extra}]"` in tiletune\'s checkout'
        )


class LocalBackend:
    """Builds and times on this machine. Whatever it starts is stopped when `stack` closes."""

    def __init__(self, stack: ExitStack, note: Callable[[str], None]) -> None:
        self._stack, self._note = stack, note

    def machine(self, arch: str, require_gpu: bool, model: str | None) -> Machine:
        """Choose the target and the GPUs, and check that the CUDA libraries suit them."""
        machine = find_machine(arch, require_gpu, model)
        if machine.device is not None:
            machine.toolchain()
        return self._with_notes(machine)

    def _with_notes(self, machine: Machine) -> Machine:
        if machine.device is not None and machine.device.rates_error is not None:
            self._note(unmeasured_rates(machine.device))
        return machine

    def builder(self, cache: Cache, capability: int, driver_major: int | None) -> BuildService:
        """Start a builder whose binaries run on this compute capability and driver."""
        return self._stack.enter_context(Builder(find_toolchain(capability, driver_major), cache))

    def workers(self, machine: Machine, cache: Cache) -> list[TrialRunner]:
        """Return a timing worker for each of the machine's GPUs."""
        return [self._stack.enter_context(Worker(each, self._note)) for each in machine.devices]


class DaskBackend(LocalBackend):
    """Builds and times on the workers of a Dask scheduler. This machine needs no GPU or nvcc."""

    def __init__(self, stack: ExitStack, note: Callable[[str], None], scheduler: str) -> None:
        require_extra("distributed", "cluster", "--scheduler")
        from tiletune.runner.cluster.connection import ClusterConnection
        from tiletune.runner.cluster.workers import WorkerRoles

        super().__init__(stack, note)
        self._connection = stack.enter_context(closing(ClusterConnection(scheduler, note)))
        self._roles = WorkerRoles(self._connection)
        self._slots = self._roles.gpu_slots()

    def machine(self, arch: str, require_gpu: bool, model: str | None) -> Machine:
        def devices() -> list[Device]:
            if not self._slots:
                raise NoDevice("no worker of the cluster has one")
            return list({slot.device.uuid: slot.device for slot in self._slots}.values())

        machine = find_machine(arch, require_gpu, model, devices)
        versions = (slot.cublas for slot in self._slots if slot.device == machine.device)
        return self._with_notes(replace(machine, cublas=next(versions, None)))

    def builder(self, cache: Cache, capability: int, driver_major: int | None) -> BuildService:
        from tiletune.runner.cluster.builds import ClusterBuilder

        builder = ClusterBuilder(self._connection, self._roles, cache, capability, driver_major)
        return self._stack.enter_context(closing(builder))

    def workers(self, machine: Machine, cache: Cache) -> list[TrialRunner]:
        from tiletune.runner.cluster.trials import ClusterWorker, GpuPool

        like = next(slot for slot in self._slots if slot.device == machine.device)
        pool = GpuPool(self._connection, self._roles, like)
        return [ClusterWorker(pool, cache) for _ in machine.devices]


@contextmanager
def live_evaluators(machine: Machine, note: Callable[[str], None]) -> Iterator[list[Evaluator]]:
    """Provide an evaluator for each of this machine's GPUs."""
    with ExitStack() as stack:
        backend, cache = LocalBackend(stack, note), Cache()
        builder = stack.enter_context(Builder(machine.toolchain(), cache))
        yield [LiveEvaluator(builder, worker) for worker in backend.workers(machine, cache)]
