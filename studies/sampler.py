"""Our Optuna sampler. It chooses whole legal rows, so no trial is illegal or a repeat."""

import math
import random
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from tiletune.space.config import Config
from tiletune.space.ranking import Candidate, predict
from tiletune.space.target import Hardware
from tiletune.studies.surrogate import Surrogate

# The share of the trials that has gone to new kernels by the end of each round. The rest try
# further launches. A round of nvcc takes as long as a thousand trials, so it gets only one.
CHEAP_ROUNDS = (0.3, 0.55, 0.75)
COSTLY_ROUNDS = (0.6,)
POOL = 1500  # the best-ranked kernels, among which the surrogate chooses
RELAUNCHED = 4  # the fastest kernels, whose other launches it may choose
CROWDING = 0.01  # within a round, as in the ranking
JITTER = 0.002  # the seed's part: it orders rows that the models cannot tell apart


class LegalRowSampler(BaseSampler):
    """Works in rounds, each a list of new kernels that can all be built at once.

    The first is the cost model's. Later ones, and the launches tried at the end, are chosen by
    the model as corrected by the trials so far. Every choice follows from those trials and the
    seed, so a resumed study goes on as the whole one would have.
    """

    def __init__(
        self, ranked: Sequence[Candidate], hardware: Hardware, trials: int, seed: int
    ) -> None:
        self._ranked, self._hardware, self._seed = ranked, hardware, seed
        self._pool = {c.config.kernel_name: c for c in ranked[: max(POOL, trials)]}
        cheap = all(c.space.family.launcher for c in self._pool.values())
        self._round_ends = [
            min(len(self._pool), math.ceil(trials * share))
            for share in (CHEAP_ROUNDS if cheap else COSTLY_ROUNDS)
        ]
        self._surrogate = Surrogate(list(self._pool.values()))
        self._launches: dict[str, dict[str, Candidate]] = {}
        self._tried: dict[str, set[str]] = {}
        self._timed: list[tuple[Candidate, float]] = []
        self._queue: list[Candidate] = []
        self._next: Candidate | None = None
        self.chosen: Candidate | None = None

    def plan_round(self) -> list[Config]:
        """The kernels that the next trials will ask for; none once the rounds are over."""
        wanted = next((end for end in self._round_ends if end > len(self._tried)), 0)
        untried = [c for name, c in self._pool.items() if name not in self._tried]
        if wanted and wanted != self._round_ends[0]:
            untried = self._by_hope(untried)
        self._queue = untried[: max(0, wanted - len(self._tried))]
        return [candidate.config for candidate in self._queue]

    @property
    def exhausted(self) -> bool:
        return self._choose() is None

    def observe(self, kernel_name: str, config_key: str, score_us: float | None) -> None:
        """Learn a trial's score, or that it failed."""
        self._tried.setdefault(kernel_name, set()).add(config_key)
        self._queue = [c for c in self._queue if c.config.kernel_name != kernel_name]
        self._next = None
        if score_us is None or (candidate := self._pool.get(kernel_name)) is None:
            return
        if candidate.config.key != config_key:
            candidate = self._launches_of(kernel_name).get(config_key)
        if candidate is not None:
            self._timed.append((candidate, score_us))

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

    def _choose(self) -> Candidate | None:
        if self._queue:
            return self._queue[0]
        if self._next is None:
            self._next = self._relaunch() or next(
                (c for c in self._ranked if c.config.kernel_name not in self._tried), None
            )
            if self._next is not None:
                self._pool.setdefault(self._next.config.kernel_name, self._next)
        return self._next

    def _relaunch(self) -> Candidate | None:
        """The most hopeful untried launch of the fastest kernels that still have one."""
        options: list[Candidate] = []
        fastest = sorted(self._timed, key=lambda trial: trial[1])
        kernels = 0
        for name in dict.fromkeys(candidate.config.kernel_name for candidate, _ in fastest):
            left = [c for key, c in self._launches_of(name).items() if key not in self._tried[name]]
            options += left
            if (kernels := kernels + bool(left)) == RELAUNCHED:
                break
        return self._by_hope(options)[0] if options else None

    def _by_hope(self, candidates: list[Candidate]) -> list[Candidate]:
        rng = random.Random(f"{self._seed}/{len(self._timed)}")
        hopes = self._surrogate.hopes_us(self._timed, candidates).tolist()
        order = sorted(range(len(hopes)), key=hopes.__getitem__)
        supplied: Counter[Hashable] = Counter()

        def crowded(index: int) -> float:
            candidate = candidates[index]
            supplied[niche := candidate.space.family.niche(candidate.config)] += 1
            return float(hopes[index] * (1 + CROWDING * supplied[niche] + JITTER * rng.random()))

        return [candidates[index] for index in sorted(order, key=crowded)]

    def _launches_of(self, name: str) -> dict[str, Candidate]:
        if name not in self._launches:
            space, kernel = self._pool[name].space, self._pool[name].config
            every = (predict(space, launch, self._hardware) for launch in space.launches(kernel))
            self._launches[name] = {candidate.config.key: candidate for candidate in every}
        return self._launches[name]
