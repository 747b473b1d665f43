"""Turns configurations into results: builds each kernel, then verifies and times it."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Protocol

from tiletune.codegen.artifact import Artifact
from tiletune.codegen.builder import BuildCounts, Built
from tiletune.codegen.toolchain import Toolchain
from tiletune.runner.device import Device
from tiletune.runner.process.client import Launchable
from tiletune.runner.result import Comparison, Control, Result, Status
from tiletune.space.config import Config
from tiletune.space.problem import Problem


class Evaluator(Protocol):
    """The interface through which a search tries configurations."""

    def prepare(self, configs: Sequence[Config]) -> None:
        """Start to build these, in this order, and return at once."""

    def evaluate(
        self, problem: Problem, config: Config, control: Control[Config] | None
    ) -> tuple[Built, Result]:
        """Build, verify and briefly time a kernel. `control` is None until one has worked."""

    def compare(self, problem: Problem, configs: Sequence[Config]) -> Comparison:
        """Time configurations that passed `evaluate`, interleaved with the baseline."""


class BuildService(Protocol):
    """Builds kernels: a `Builder`, or its counterpart on a cluster."""

    toolchain: Toolchain

    def submit(self, configs: Iterable[Config], capability: int) -> list[Future[Built]]: ...

    def kernel_hash(self, config: Config, capability: int) -> str: ...

    def counts(self) -> BuildCounts: ...


class TrialRunner(Protocol):
    """Verifies and times kernels on one GPU: a `Worker`, or its counterpart on a cluster."""

    device: Device

    def start(self) -> object: ...

    def trial(
        self, problem: Problem, kernel: Launchable, control: Control[Launchable] | None
    ) -> Result: ...

    def compare(self, problem: Problem, kernels: Sequence[Launchable]) -> Comparison: ...


class LiveEvaluator:
    """An `Evaluator` that builds kernels for one GPU, and runs them on it."""

    def __init__(self, builder: BuildService, worker: TrialRunner) -> None:
        self._builder, self._worker = builder, worker

    def prepare(self, configs: Sequence[Config]) -> None:
        if configs:
            self._worker.start()
            self._builder.submit(configs, self._worker.device.capability)

    def evaluate(
        self, problem: Problem, config: Config, control: Control[Config] | None
    ) -> tuple[Built, Result]:
        built = self._built(config)
        if not isinstance(built, Artifact):
            return built, Result(Status.COMPILE_FAILED, built.message)
        against = None
        if control is not None:
            fixed = self._launchable(control.kernel)
            against = Control(fixed, control.kernel_us, control.best_us)
        return built, self._worker.trial(problem, self._launchable(config), against)

    def compare(self, problem: Problem, configs: Sequence[Config]) -> Comparison:
        self.prepare(configs)
        return self._worker.compare(problem, [self._launchable(config) for config in configs])

    def _launchable(self, config: Config) -> Launchable:
        built = self._built(config)
        assert isinstance(built, Artifact), "it was built once, from the same source"
        return built, config.launch_options

    def _built(self, config: Config) -> Built:
        return self._builder.submit([config], self._worker.device.capability)[0].result()
