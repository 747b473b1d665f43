"""Turning configurations into results."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Protocol

from tiletune.codegen.artifact import Artifact
from tiletune.codegen.builder import BuildCounts, Built
from tiletune.codegen.toolchain import Toolchain
from tiletune.runner.device import Device
from tiletune.runner.process.client import Launchable
from tiletune.runner.result import Comparison, Result, Standing, Status
from tiletune.space.config import Config
from tiletune.space.problem import Problem


class Evaluator(Protocol):
    """What a search needs from the machine."""

    def prepare(self, configs: Sequence[Config]) -> None:
        """Start on whatever these will need, in this order, without waiting for it."""

    def evaluate(
        self, problem: Problem, config: Config, standing: Standing[Config] | None
    ) -> tuple[Built, Result]:
        """Build, verify and screen. There is no standing until a first kernel has worked."""

    def compare(self, problem: Problem, configs: Sequence[Config]) -> Comparison:
        """Time configurations that passed `evaluate` in turns with the baseline."""


class Builds(Protocol):
    """A `Builder`, here or on a cluster."""

    toolchain: Toolchain

    def submit(self, configs: Iterable[Config], capability: int) -> list[Future[Built]]: ...

    def kernel_hash(self, config: Config, capability: int) -> str: ...

    def counts(self) -> BuildCounts: ...


class Trials(Protocol):
    """A `Worker`, here or on a cluster."""

    device: Device

    def start(self) -> object: ...

    def trial(
        self, problem: Problem, kernel: Launchable, standing: Standing[Launchable] | None
    ) -> Result: ...

    def compare(self, problem: Problem, kernels: Sequence[Launchable]) -> Comparison: ...


class LiveEvaluator:
    """Builds for one GPU, and runs on it."""

    def __init__(self, builder: Builds, worker: Trials) -> None:
        self._builder, self._worker = builder, worker

    def prepare(self, configs: Sequence[Config]) -> None:
        if configs:
            self._worker.start()
            self._builder.submit(configs, self._worker.device.capability)

    def evaluate(
        self, problem: Problem, config: Config, standing: Standing[Config] | None
    ) -> tuple[Built, Result]:
        built = self._built(config)
        if not isinstance(built, Artifact):
            return built, Result(Status.COMPILE_FAILED, built.message)
        against = None
        if standing is not None:
            anchor = self._launchable(standing.anchor)
            against = Standing(anchor, standing.anchor_us, standing.best_us)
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
