"""Our Optuna sampler. It chooses whole legal rows, so no trial is illegal or a repeat."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from tiletune.space.config import Config
from tiletune.space.ranking import Candidate, predict
from tiletune.space.target import Hardware

NEW_KERNEL_SHARE = 0.6  # of the trials; the others try more launches of the best kernels
REVISIT = 0.01  # each launch tried makes a kernel's next one look this much slower
JITTER = 0.005  # the seed's part: it orders launches that the model cannot tell apart


class LegalRowSampler(BaseSampler):
    """First the cost model's best kernels, one launch each. Then further launches of them, in
    the order of the model's estimate corrected by what each kernel really took.

    Which kernels are built depends on no measurement, so all of them can be built at once, and
    a second run finds all of them in the cache.
    """

    def __init__(
        self, ranked: Sequence[Candidate], hardware: Hardware, trials: int, seed: int
    ) -> None:
        self._ranked = list(ranked)
        self._planned = math.ceil(trials * NEW_KERNEL_SHARE)
        self._by_kernel = {c.config.kernel_name: c for c in self._ranked[:trials]}
        self._hardware = hardware
        self._seed = seed
        self._tried: dict[str, dict[str, float | None]] = defaultdict(dict)
        self._launches: dict[str, list[Candidate]] = {}
        self.chosen: Candidate | None = None

    @property
    def planned(self) -> list[Config]:
        """The kernels that are certain to be asked for, in order."""
        return [candidate.config for candidate in self._untried(self._ranked[: self._planned])]

    @property
    def exhausted(self) -> bool:
        return self._choose() is None

    def observe(self, kernel_name: str, config_key: str, time_us: float | None) -> None:
        """Learn a trial's time, or that it failed."""
        self._tried[kernel_name][config_key] = time_us

    def suggest(self, trial: optuna.Trial) -> Config:
        """Record the chosen row's searched axes as the trial's parameters, and return the row."""
        assert self.chosen is not None
        config, axes = self.chosen.config, self.chosen.space.axes
        for name, value in config.values("axis", "launch").items():
            choices: Any = axes[name]
            if len(choices) == 1:
                continue
            if isinstance(value, bool):
                trial.suggest_categorical(name, (False, True))
            elif isinstance(value, int):  # unlike a list of choices, a range may change on resume
                trial.suggest_int(name, min(choices), max(choices))
            else:
                trial.suggest_categorical(f"{name} of {'/'.join(choices)}", choices)
        return config

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self.chosen = self._choose()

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
        assert self.chosen is not None
        return getattr(self.chosen.config, param_name.partition(" ")[0])

    def _untried(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [c for c in candidates if c.config.kernel_name not in self._tried]

    def _choose(self) -> Candidate | None:
        if planned := self._untried(self._ranked[: self._planned]):
            return planned[0]
        options = [option for name in self._tried for option in self._further_launches(name)]
        if options:
            return min(options, key=lambda option: option[0])[1]
        rest = (c for c in self._ranked if c.config.kernel_name not in self._tried)
        candidate = next(rest, None)
        if candidate is not None:
            self._by_kernel[candidate.config.kernel_name] = candidate
        return candidate

    def _further_launches(self, name: str) -> list[tuple[float, Candidate]]:
        """A working kernel's untried launches, each with its corrected estimate."""
        times = {key: us for key, us in self._tried[name].items() if us is not None}
        if not times or name not in self._by_kernel:
            return []
        if name not in self._launches:
            space, kernel = self._by_kernel[name].space, self._by_kernel[name].config
            rng = random.Random(f"{self._seed}/{name}")
            self._launches[name] = [
                Candidate(c.config, space, c.predicted_us * (1 + JITTER * rng.random()))
                for c in (predict(space, one, self._hardware) for one in space.launches(kernel))
            ]
        launches = self._launches[name]
        ratios = [times[c.config.key] / c.predicted_us for c in launches if c.config.key in times]
        correction = min(ratios, default=1.0) * (1 + REVISIT * len(self._tried[name]))
        untried = (c for c in launches if c.config.key not in self._tried[name])
        return [(c.predicted_us * correction, c) for c in untried]
