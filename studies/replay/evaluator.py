"""Recorded times in place of a GPU. What was not recorded is not available."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tiletune.codegen.artifact import Artifact, BuildFailure
from tiletune.codegen.builder import Built
from tiletune.errors import TiletuneError
from tiletune.runner.result import Comparison, Control, Result, Status
from tiletune.space.config import Config
from tiletune.space.enumeration import Pruning, Space
from tiletune.space.families import find_family
from tiletune.space.problem import Problem
from tiletune.space.ranking import predict
from tiletune.space.target import Hardware, find_target
from tiletune.studies.records import History, TrialRecord


@dataclass(frozen=True)
class RecordedSpace(Space):
    """The rows of one family that a study timed, by the name of their kernel."""

    rows: Mapping[str, list[Config]] = field(default_factory=dict)

    def allows(self, config: Config) -> bool:
        return config in self.rows.get(config.kernel_name, ())

    holds = allows

    def each_launch(self, kernel: Config) -> Iterator[Config]:
        return iter(self.rows[kernel.kernel_name])

    def promising_launch(self, kernel: Config, hardware: Hardware) -> Config:
        if len(rows := self.launches(kernel)) == 1:
            return rows[0]
        times_us = predict(self.family, rows, self.problem, hardware)
        return rows[times_us.index(min(times_us))]


def recorded_spaces(history: History) -> list[Space]:
    """Sorted, so that nothing can be learned from the order in which the rows were tried."""
    families: dict[str, dict[str, list[Config]]] = defaultdict(lambda: defaultdict(list))
    for trial in sorted(history.screened, key=lambda trial: trial.kernel.config):
        if (config := trial.kernel.known_config) is None:
            raise TiletuneError(
                f"the study of {history.problem} is of the family {trial.kernel.family!r}, which "
                f"is unknown here; replay it from a program that has added that family"
            )
        families[config.family][config.kernel_name].append(config)
    spaces: list[Space] = []
    problem, target = history.problem.row_major, find_target(history.environment["arch"])
    for name, rows in families.items():
        family, configs = find_family(name), [c for some in rows.values() for c in some]
        axes = {
            axis: tuple(dict.fromkeys(getattr(config, axis) for config in configs))
            for axis in family.config_type.names("axis", "launch")
        }
        kernels = tuple(some[0] for some in rows.values())
        spaces.append(RecordedSpace(family, problem, target, axes, kernels, Pruning(), (), rows))
    return spaces


class RecordedEvaluator:
    """Answers with each trial's own result. It has no baseline, which needs a final."""

    def __init__(self, histories: Iterable[History]) -> None:
        self._trials: dict[Problem, dict[str, TrialRecord]] = {
            history.problem: {trial.kernel.config: trial for trial in history.trials}
            for history in histories
        }

    def prepare(self, configs: Sequence[Config]) -> None:
        """Nothing is built."""

    def evaluate(
        self, problem: Problem, config: Config, control: Control[Config] | None
    ) -> tuple[Built, Result]:
        trial = self._trials[problem][config.key]
        kernel, result = trial.kernel, trial.result
        if result.status is Status.COMPILE_FAILED:
            return BuildFailure(kernel.kernel, kernel.kernel_hash, result.message or ""), result
        resources = kernel.registers, kernel.spill_bytes
        return Artifact(kernel.kernel, kernel.kernel_hash, "", *resources, 0.0), result

    def compare(self, problem: Problem, configs: Sequence[Config]) -> Comparison:
        return Comparison(tuple(self._trials[problem][config.key].result for config in configs))
