"""What our Optuna samplers share. They choose whole legal rows: none is illegal or a repeat."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from tiletune.space.config import Config
from tiletune.space.enumeration import Space


@dataclass(frozen=True)
class Allowance:
    """What a batch may take.

    Attributes:
        trials: Those that the problem has left.
        built: The kernels that the run has asked the compiler for. They cost nothing more.
        build_s: The cores' seconds for other kernels.
    """

    trials: int
    built: set[str]
    build_s: float


def axis_parameters(space: Space) -> dict[str, BaseDistribution]:
    """Return an Optuna parameter for each axis that has several values.

    A stored study may not change a parameter's list of choices, though it may change a range. So
    numbers are ranges, and a list of words has its choices in its name, after the axis's own.
    """
    parameters: dict[str, BaseDistribution] = {}
    for axis in space.family.config_type.names("axis", "launch"):
        choices: Any = space.axes[axis]
        if len(choices) == 1:
            continue
        if all(isinstance(choice, bool) for choice in choices):
            parameters[axis] = CategoricalDistribution((False, True))
        elif all(isinstance(choice, int) for choice in choices):
            parameters[axis] = IntDistribution(min(choices), max(choices))
        else:
            name = f"{axis} of {'/'.join(map(str, choices))}"
            parameters[name] = CategoricalDistribution(choices)
    return parameters


def trial_parameters(
    spaces: Sequence[Space], config: Config
) -> tuple[dict[str, Any], dict[str, BaseDistribution]]:
    """Return the Optuna parameters and distributions under which a configuration is stored."""
    space = next(space for space in spaces if space.family.name == config.family)
    distributions = axis_parameters(space)
    return {name: getattr(config, name.partition(" ")[0]) for name in distributions}, distributions


class RowSampler(BaseSampler):
    """Plans batches of rows, whose kernels can all be built at once.

    Attributes:
        scores_us: Of each row that was tried; None if it failed.
    """

    def __init__(self, spaces: Sequence[Space], first: Iterable[Config] = ()) -> None:
        self.spaces = {space.family.name: space for space in spaces}
        self.scores_us: dict[Config, float | None] = {}
        self._first = [config for config in dict.fromkeys(first) if self.holds(config)]
        self._chosen: Config | None = None

    def holds(self, config: Config) -> bool:
        return config.family in self.spaces and self.spaces[config.family].holds(config)

    def plan(self, allowance: Allowance) -> list[Config]:
        """The rows of the next trials; none when nothing is left that is worth one."""
        batch = [config for config in self._first if config not in self.scores_us]
        batch += [config for config in self._propose(allowance) if config not in batch]
        return batch[: allowance.trials]

    def observe(self, config: Config, score_us: float | None) -> None:
        """Learn a trial's score, or that it failed."""
        self.scores_us[config] = score_us

    def suggest(self, trial: optuna.Trial, config: Config) -> None:
        """Record a planned row's searched axes as a trial's parameters."""
        self._chosen, axes = config, self.spaces[config.family].axes
        for name, value in config.values("axis", "launch").items():
            choices: Any = axes[name]
            if len(choices) == 1:
                continue
            if isinstance(value, bool):
                trial.suggest_categorical(name, (False, True))
            elif isinstance(value, int):  # unlike a list of choices, a range may change on resume
                trial.suggest_int(name, min(choices), max(choices))
            else:
                trial.suggest_categorical(f"{name} of {'/'.join(map(str, choices))}", choices)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}  # families have different axes, so each is answered as it is asked for

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        return getattr(self._chosen, param_name.partition(" ")[0])

    @abstractmethod
    def _propose(self, allowance: Allowance) -> list[Config]:
        """Untried rows, the most promising first."""
