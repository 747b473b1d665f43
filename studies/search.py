"""The search itself: ask, evaluate, tell, and then a final among the best."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from tiletune.runner.evaluator import Evaluator
from tiletune.space.families import config_from_key
from tiletune.studies.progress import Progress
from tiletune.studies.records import Final, History, KernelRecord
from tiletune.studies.sampler import LegalRowSampler
from tiletune.studies.store import Study

FINALISTS = 4


@dataclass(frozen=True)
class Search:
    """One problem's share of a run. `trials` counts those of earlier runs too."""

    study: Study
    sampler: LegalRowSampler
    trials: int

    @property
    def remaining(self) -> int:
        return max(0, self.trials - len(self.study.history.screened))


def run_searches(searches: Sequence[Search], evaluator: Evaluator, progress: Progress) -> None:
    """Take the problems in turn, while the kernels of all of them are being built."""
    for search in searches:
        for trial in search.study.history.trials:
            time_us = trial.result.time_us if trial.result.ok else None
            search.sampler.observe(trial.kernel.kernel, trial.kernel.config, time_us)
    evaluator.prepare([c for each in searches for c in each.sampler.planned[: each.remaining]])
    progress.problems = len(searches)
    progress.trials = sum(search.remaining for search in searches)

    for search in searches:
        deadline = None
        if progress.deadline is not None:
            now = time.monotonic()
            deadline = now + (progress.deadline - now) / (len(searches) - progress.problems_done)
        _screen(search, evaluator, progress, deadline)
        _choose_winner(search.study, evaluator)
        progress.trials -= search.remaining
        progress.problems_done += 1
        progress.note(_outcome(search.study.history))


def _screen(
    search: Search, evaluator: Evaluator, progress: Progress, deadline: float | None
) -> None:
    study, sampler, problem = search.study, search.sampler, search.study.history.problem
    best_us = next((trial.result.time_us for trial in study.history.ranked), None)
    progress.problem, progress.best_us = problem, best_us
    while search.remaining and not sampler.exhausted:
        if deadline is not None and best_us is not None and time.monotonic() > deadline:
            return
        trial = study.ask(sampler)
        config = sampler.suggest(trial)
        built, result = evaluator.evaluate(problem, config, best_us)
        study.tell(trial, KernelRecord.of(config, built), result)
        sampler.observe(config.kernel_name, config.key, result.time_us if result.ok else None)
        if result.ok and (best_us is None or result.time_us < best_us):
            progress.best_us = best_us = result.time_us
        progress.trials_done += 1
        progress.trials_cost_s += result.cost_s


def _choose_winner(study: Study, evaluator: Evaluator) -> None:
    """Screening is too noisy to pick a winner. If every finalist fails, the next ones come up."""
    history = study.history
    while not history.settled and (finalists := history.ranked[:FINALISTS]):
        configs = [config_from_key(trial.kernel.config) for trial in finalists]
        comparison = evaluator.compare(history.problem, configs)
        numbers = tuple(trial.number for trial in finalists)
        study.add_final(Final(len(history.screened), numbers, comparison))


def _outcome(history: History) -> str:
    failed = sum(not trial.result.ok for trial in history.trials)
    tally = f"{len(history.screened)} trials, {failed} failed"
    if history.winner is None:
        first = next((trial.result for trial in history.trials), None)
        reason = f"; the first: {first.status}, {first.message}" if first else ""
        return f"{history.problem}: no working kernel ({tally}{reason})"
    return f"{history.problem}: {history.winner.result.time_us:,.1f} us ({tally})"
