"""The samplers that use no cost model: every row, a uniform sample, and Optuna's TPE."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from tiletune.space.config import Config, Value
from tiletune.space.enumeration import Space
from tiletune.studies.samplers.base import Allowance, RowSampler

LISTED_BATCH = 1024  # rows; their builds run ahead of their trials
TPE_BATCH = 4


class ListSampler(RowSampler):
    """Goes through rows in a given order, skipping those of an earlier run."""

    def __init__(
        self, spaces: Sequence[Space], rows: Iterable[Config], first: Iterable[Config] = ()
    ) -> None:
        super().__init__(spaces, first)
        self._rows = (row for row in rows if row not in self.scores_us)
        self._ahead: list[Config] = []

    def _propose(self, allowance: Allowance) -> list[Config]:
        self._ahead = [row for row in self._ahead if row not in self.scores_us]
        wanted = min(allowance.trials, LISTED_BATCH) - len(self._ahead)
        self._ahead += itertools.islice(self._rows, max(0, wanted))
        return self._ahead


def every_row(spaces: Sequence[Space]) -> Iterator[Config]:
    return (row for s in spaces for kernel in s.kernels for row in s.each_launch(kernel))


def shuffled_rows(spaces: Sequence[Space], seed: int) -> Iterator[Config]:
    """Yield every row once, at random. Equal spaces get the same order, and so share builds."""
    rng = random.Random(seed)
    slots = [space.launch_count for space in spaces]
    ends = list(itertools.accumulate(len(s.kernels) * s.launch_count for s in spaces))
    moved: dict[int, int] = {}  # a Fisher-Yates shuffle that stores only what it has touched
    for place in range(ends[-1]):
        drawn = rng.randrange(place, ends[-1])
        index, moved[drawn] = moved.get(drawn, drawn), moved.get(place, place)
        which = next(number for number, end in enumerate(ends) if index < end)
        kernel, slot = divmod(ends[which] - 1 - index, slots[which])
        launches = spaces[which].each_launch(spaces[which].kernels[kernel])
        yield from itertools.islice(launches, slot, slot + 1)


class TpeSampler(RowSampler):
    """Optuna's TPE picks each axis, and the trial goes to the nearest legal row not yet tried.

    Left to itself it would spend most trials on points that are illegal or repeats.
    """

    def __init__(self, spaces: Sequence[Space], seed: int, first: Iterable[Config] = ()) -> None:
        super().__init__(spaces, first)
        self._grids = {name: _Grid(space, seed) for name, space in self.spaces.items()}

    def observe(self, config: Config, score_us: float | None) -> None:
        super().observe(config, score_us)
        if self.holds(config):
            self._grids[config.family].learn(config, score_us)

    def _propose(self, allowance: Allowance) -> list[Config]:
        taken = set(self.scores_us)
        batch = []
        for grid in list(self._grids.values()) * TPE_BATCH:
            if row := grid.ask(taken):
                taken.add(row)
                batch.append(row)
        return batch


class _Grid:
    """One space as TPE sees it: a number's place among its axis's values, or a category."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._rng = space, np.random.default_rng(seed % 2**32)
        self._axes: dict[str, list[Value]] = {}
        self._distributions: dict[str, BaseDistribution] = {}
        for name, values in space.axes.items():
            if len(values) > 1:
                numbers = [value for value in values if type(value) is int]
                self._axes[name] = [*sorted(numbers)] if numbers else list(values)
                self._distributions[name] = (
                    IntDistribution(0, len(values) - 1)
                    if numbers
                    else CategoricalDistribution(range(len(values)))
                )
        self._launch = [
            name for name in space.family.config_type.names("launch") if name in self._axes
        ]
        self._compiled = [name for name in self._axes if name not in self._launch]
        self._kernels = self._places(space.kernels, self._compiled)
        self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed % 2**32))

    def learn(self, config: Config, score_us: float | None) -> None:
        places = {name: values.index(getattr(config, name)) for name, values in self._axes.items()}
        self._study.add_trial(
            optuna.trial.create_trial(
                params=places, distributions=self._distributions, value=score_us or math.inf
            )
        )

    def ask(self, taken: set[Config]) -> Config | None:
        trial = self._study.ask(self._distributions)
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)  # `learn` adds the real one
        for index in self._nearest(self._kernels, self._compiled, trial.params):
            rows = [
                r for r in self._space.each_launch(self._space.kernels[index]) if r not in taken
            ]
            if rows:
                places = self._places(rows, self._launch)
                return rows[self._nearest(places, self._launch, trial.params)[0]]
        return None

    def _places(self, configs: Sequence[Config], names: list[str]) -> np.ndarray:
        return np.array([[self._axes[n].index(getattr(c, n)) for n in names] for c in configs])

    def _nearest(self, places: np.ndarray, names: list[str], wanted: dict[str, int]) -> list[int]:
        spans = np.array([len(self._axes[name]) - 1 for name in names])
        distances = (np.abs(places - [wanted[name] for name in names]) / spans).sum(axis=1)
        order: list[int] = np.argsort(distances + 1e-6 * self._rng.random(len(places))).tolist()
        return order
