"""Asks an Optuna study for a round of trials, and tells it their results."""

from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from tiletune.space.config import Config
from tiletune.studies.samplers.base import Allowance, RowSampler

_NO_FAMILY = None  # a second choice, since Optuna does not ask its sampler where there is only one


class Proposal(NamedTuple):
    """A running trial, with the configuration that its parameters describe."""

    trial: optuna.Trial
    config: Config
    params: dict[str, Any]
    distributions: dict[str, BaseDistribution]


class RoundStudy:
    """One problem's Optuna study, in memory.

    Only finished trials are stored, by the caller. So a run that dies leaves no trial running, and
    threads share no state of Optuna's.
    """

    def __init__(self, sampler: RowSampler) -> None:
        self.sampler = sampler
        self._study = optuna.create_study(sampler=sampler)

    def ask_round(self, allowance: Allowance) -> list[Proposal]:
        """Return the next round's trials; none if no row is left that is worth one."""
        self.sampler.start_round(allowance)
        proposals: list[Proposal] = []
        while len(proposals) < allowance.trials:
            trial = self._study.ask()
            try:
                proposals.append(self._suggest(trial))
            except optuna.TrialPruned:
                self._study.tell(trial, state=TrialState.PRUNED)
                break
        return proposals

    def tell(self, proposal: Proposal, score_us: float | None) -> None:
        """Finish a trial with its score, or as failed."""
        state = TrialState.FAIL if score_us is None else TrialState.COMPLETE
        self._study.tell(proposal.trial, score_us, state)

    def _suggest(self, trial: optuna.Trial) -> Proposal:
        family = str(trial.suggest_categorical("family", (*self.sampler.spaces, _NO_FAMILY)))
        distributions = self.sampler.parameters[family]
        params: dict[str, Any] = {}
        for name, each in distributions.items():
            if isinstance(each, IntDistribution):
                params[name] = trial.suggest_int(name, each.low, each.high)
            elif isinstance(each, CategoricalDistribution):
                params[name] = trial.suggest_categorical(name, each.choices)
        axes = {name.partition(" ")[0]: value for name, value in params.items()}
        config = self.sampler.spaces[family].kernels[0].changed(axes)
        return Proposal(trial, config, params, distributions)
