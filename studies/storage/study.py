"""One problem's study, as a search sees it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, distribution_to_json, json_to_distribution
from optuna.samplers import BaseSampler

from tiletune.errors import TiletuneError
from tiletune.runner.result import Result
from tiletune.space.problem import Problem
from tiletune.studies.records import Final, KernelRecord, TrialRecord
from tiletune.studies.storage.backend import HEADER, MALFORMED, Log, SavedStudy, SavedTrial

Writer = Callable[[], AbstractContextManager[Sequence[Log]]]
"""Lends the logs to one thread at a time. A history changes only while they are lent."""

_distribution = lru_cache(maxsize=4096)(json_to_distribution)


class Study:
    """Each change is kept when its call returns. One thread at a time may use a study.

    Optuna works in memory, from the first question until the final, and only finished trials
    are saved. So a run that dies leaves no trial running, and threads share no Optuna state.
    """

    def __init__(self, name: str, saved: SavedStudy, writer: Writer) -> None:
        self._name, self._saved, self._writer = name, saved, writer
        self._optuna: optuna.Study | None = None
        self._storage = optuna.storages.InMemoryStorage()
        self.header = saved.attributes[HEADER]
        self.history = saved.history()

    def ask(self, sampler: BaseSampler) -> optuna.Trial:
        if self._optuna is None:
            self._optuna = optuna.create_study(storage=self._storage, sampler=sampler)
            try:
                self._optuna.add_trials(map(_frozen, self._saved.trials))
            except MALFORMED:
                raise TiletuneError(
                    f"the parameters in the study of {self.history.problem} are damaged; "
                    f"restore it, or use another --out"
                ) from None
        self._optuna.sampler = sampler
        return self._optuna.ask()

    def tell(self, trial: optuna.Trial, kernel: KernelRecord, result: Result) -> None:
        assert self._optuna is not None
        held = self._storage.get_trial(trial._trial_id)  # the trial's own properties copy deeply
        ranges = {name: distribution_to_json(each) for name, each in held.distributions.items()}
        params = {
            n: each.to_internal_repr(held.params[n]) for n, each in held.distributions.items()
        }
        saved = SavedTrial(TrialRecord(len(self._saved.trials), kernel, result), params, ranges)
        with self._writer() as logs:
            for log in logs:
                log.add_trial(self._name, saved)
            self._saved.append(saved)
            self.history.screened.append(saved.record)
        held.distributions = {name: _distribution(text) for name, text in ranges.items()}
        self._optuna.tell(trial, saved.value, saved.state)

    def add_trial(
        self,
        params: Mapping[str, Any],
        distributions: Mapping[str, BaseDistribution],
        kernel: KernelRecord,
        result: Result,
    ) -> None:
        """Store a finished trial. `params` and `distributions` are as in an `optuna.Trial`."""
        ranges = {name: distribution_to_json(each) for name, each in distributions.items()}
        stored = {name: each.to_internal_repr(params[name]) for name, each in distributions.items()}
        saved = SavedTrial(TrialRecord(len(self._saved.trials), kernel, result), stored, ranges)
        with self._writer() as logs:
            for log in logs:
                log.add_trial(self._name, saved)
            self._saved.append(saved)
            self.history.screened.append(saved.record)

    def frozen_trials(self) -> list[optuna.trial.FrozenTrial]:
        """The stored trials in order, for `optuna.Study.add_trials`."""
        return [_frozen(trial) for trial in self._saved.trials]

    @property
    def trial_count(self) -> int:
        """How much of the problem's budget of trials is spent."""
        return len(self.history.screened)

    def relabel(self, problem: Problem) -> None:
        """Take the name and the weight that the same problem now has."""
        if problem.to_row() != self.history.problem.to_row():
            with self._writer() as logs:
                self.history.problem = problem
                self.header = self.header | {"problem": problem.to_row()}
                self._set(logs, HEADER, self.header)

    def add_final(self, final: Final) -> None:
        with self._writer() as logs:
            self.history.finals.append(final)
            self._set(logs, "finals", [asdict(each) for each in self.history.finals])
        self._optuna, self._storage = None, optuna.storages.InMemoryStorage()

    def add_target_hash(self, kernel: str, kernel_hash: str) -> None:
        if self.history.target_hashes.get(kernel) != kernel_hash:
            with self._writer() as logs:
                self.history.target_hashes[kernel] = kernel_hash
                self._set(logs, "target_hashes", self.history.target_hashes)

    def _set(self, logs: Sequence[Log], key: str, value: Any) -> None:
        for log in logs:
            log.set_attribute(self._name, key, value)


def _frozen(trial: SavedTrial) -> optuna.trial.FrozenTrial:
    ranges = {name: _distribution(text) for name, text in trial.distributions.items()}
    params = {name: ranges[name].to_external_repr(value) for name, value in trial.params.items()}
    return optuna.trial.create_trial(
        state=trial.state, value=trial.value, params=params, distributions=ranges
    )
