"""Where a run builds and times: on this machine, or on a cluster."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec

from tiletune.codegen.builder import Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import find_toolchain
from tiletune.errors import TiletuneError
from tiletune.runner.device import Device, NoDevice
from tiletune.runner.evaluator import Builds, Evaluator, LiveEvaluator, Trials
from tiletune.runner.machine import Machine, find_machine
from tiletune.runner.process.client import Worker
from tiletune.runner.rates import unmeasured_rates


def require_extra(module: str, extra: str, option: str) -> None:
    """Raise unless the module that an option needs is installed."""
    if find_spec(module) is None:
        raise TiletuneError(
            f'{option} needs {module}; run `pip install ".[{extra}]"` in tiletune\'s checkout'
        )


class Site:
    """This machine. Whatever it starts ends with `stack`."""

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

    def builder(self, cache: Cache, capability: int, driver_major: int | None) -> Builds:
        return self._stack.enter_context(Builder(find_toolchain(capability, driver_major), cache))

    def workers(self, machine: Machine, cache: Cache) -> list[Trials]:
        """One for each of the machine's GPUs."""
        return [self._stack.enter_context(Worker(each, self._note)) for each in machine.devices]


class ClusterSite(Site):
    """The workers of a Dask scheduler. This machine needs no GPU and no compiler."""

    def __init__(self, stack: ExitStack, note: Callable[[str], None], scheduler: str) -> None:
        require_extra("distributed", "cluster", "--scheduler")
        from tiletune.runner.cluster.crew import Crew
        from tiletune.runner.cluster.roles import Roles

        super().__init__(stack, note)
        self._crew = stack.enter_context(closing(Crew(scheduler, note)))
        self._roles = Roles(self._crew)
        self._seats = self._roles.seats()

    def machine(self, arch: str, require_gpu: bool, model: str | None) -> Machine:
        def devices() -> list[Device]:
            if not self._seats:
                raise NoDevice("no worker of the cluster has one")
            return list({seat.device.uuid: seat.device for seat in self._seats}.values())

        machine = find_machine(arch, require_gpu, model, devices)
        versions = (seat.cublas for seat in self._seats if seat.device == machine.device)
        return replace(machine, cublas=next(versions, None))

    def builder(self, cache: Cache, capability: int, driver_major: int | None) -> Builds:
        from tiletune.runner.cluster.builds import ClusterBuilder

        builder = ClusterBuilder(self._crew, self._roles, cache, capability, driver_major)
        return self._stack.enter_context(closing(builder))

    def workers(self, machine: Machine, cache: Cache) -> list[Trials]:
        from tiletune.runner.cluster.timing import ClusterWorker, Seating

        like = next(seat for seat in self._seats if seat.device == machine.device)
        seating = Seating(self._crew, self._roles, like)
        return [ClusterWorker(seating, cache) for _ in machine.devices]


@contextmanager
def live_evaluators(machine: Machine, note: Callable[[str], None]) -> Iterator[list[Evaluator]]:
    """One for each of this machine's GPUs."""
    with ExitStack() as stack:
        site, cache = Site(stack, note), Cache()
        builder = stack.enter_context(Builder(machine.toolchain(), cache))
        yield [LiveEvaluator(builder, worker) for worker in site.workers(machine, cache)]
