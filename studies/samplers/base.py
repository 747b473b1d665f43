"""The base of our Optuna samplers, which choose whole rows: configurations that are legal and new.

A sampler that chose each axis by itself would spend half of its trials on illegal or repeated ones.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from tiletune.space.config import Config
from tiletune.space.enumeration import Space


@dataclass(frozen=True)
class Allowance:
    """The limits on one round of trials.

    Attributes:
        trials: The trials that the problem has left.
        built: The kernels that the run has already sent to the compiler. They cost nothing more.
        build_s: The core-seconds that other kernels may take to build.
    """

    trials: int
    built: AbstractSet[str]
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
    """Chooses a row at each `study.ask()`, and learns its score at each `study.tell()`.

    Trials come in rounds, so that their kernels can be built together. When a round has no more
    rows, the first suggestion of the next trial raises `optuna.TrialPruned`.

    Attributes:
        scores_us: The score of each row that was tried, or None if it failed.
    """

    def __init__(self, spaces: Sequence[Space], first: Iterable[Config] = ()) -> None:
        """`first` are tried before the sampler's own choices, as far as they are in `spaces`."""
        self.spaces = {space.family.name: space for space in spaces}
        self.scores_us: dict[Config, float | None] = {}
        self.parameters = {name: axis_parameters(space) for name, space in self.spaces.items()}
        self._first = [config for config in dict.fromkeys(first) if self.holds(config)]
        self._round: Iterator[Config] = iter(())
        self._running: dict[int, Config | None] = {}  # by the trial's number

    def holds(self, config: Config) -> bool:
        """Return whether a configuration is a row of one of the spaces."""
        return config.family in self.spaces and self.spaces[config.family].holds(config)

    def start_round(self, allowance: Allowance) -> None:
        """Set the limits for the trials that are asked for next."""
        self._round = self._rows_of_round(allowance)

    def observe(self, config: Config, score_us: float | None) -> None:
        """Learn a row's score, or that it failed."""
        self.scores_us[config] = score_us

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._running[trial.number] = next(self._round, None)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return {}  # the parameters depend on the family, which is itself a parameter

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
        if (config := self._running[trial.number]) is None:
            raise optuna.TrialPruned("the round has no more rows")
        return getattr(config, param_name.partition(" ")[0])

    def after_trial(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        state: TrialState,
        values: Sequence[float] | None,
    ) -> None:
        if (config := self._running.pop(trial.number, None)) is not None:
            self.observe(config, values[0] if values else None)

    def _rows_of_round(self, allowance: Allowance) -> Iterator[Config]:
        first = [config for config in self._first if config not in self.scores_us]
        yield from first
        yield from (config for config in self._propose(allowance) if config not in first)

    @abstractmethod
    def _propose(self, allowance: Allowance) -> list[Config]:
        """Return untried rows, the most promising first; none if no row is worth a trial."""
