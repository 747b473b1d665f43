"""The search itself: ask, evaluate, tell, and then a final among the best."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from tiletune.runner.evaluator import Evaluator
from tiletune.runner.result import Standing
from tiletune.space.config import Config
from tiletune.space.families import config_from_key, find_family
from tiletune.studies.progress import Progress
from tiletune.studies.records import Final, History, KernelRecord, TrialRecord
from tiletune.studies.sampler import LegalRowSampler
from tiletune.studies.store import Study

FASTEST_FINALISTS, OTHER_FINALISTS = 3, 3


@dataclass(frozen=True)
class Search:
    """One problem's share of a run. `trials` counts those of earlier runs too."""

    study: Study
    sampler: LegalRowSampler
    trials: int

    @property
    def remaining(self) -> int:
        return max(0, self.trials - len(self.study.history.screened))


def run_searches(
    searches: Sequence[Search], evaluators: Sequence[Evaluator], progress: Progress
) -> None:
    """The problems take turns, round by round, so that one's builds overlap the others' trials."""
    evaluator = evaluators[0]
    for search in searches:
        for trial in search.study.history.trials:
            score_us = trial.result.score_us if trial.result.ok else None
            search.sampler.observe(trial.kernel.kernel, trial.kernel.config, score_us)
    progress.trials = sum(search.remaining for search in searches)
    plans = [_plan(search) for search in searches]
    evaluator.prepare([config for plan in plans for config in plan])

    turns = deque((search, len(plan)) for search, plan in zip(searches, plans, strict=True))
    while turns:
        search, planned = turns.popleft()
        deadline = None
        if progress.deadline is not None:  # an equal share of what is left
            deadline = time.monotonic() + (progress.deadline - time.monotonic()) / (len(turns) + 1)
        _screen(search, planned, evaluator, progress, deadline)
        in_time = progress.deadline is None or time.monotonic() < progress.deadline
        if in_time and (plan := _plan(search)):
            evaluator.prepare(plan)
            turns.append((search, len(plan)))
            continue
        _screen(search, search.remaining, evaluator, progress, deadline)
        _choose_winner(search.study, evaluator)
        progress.trials -= search.remaining
        progress.note(_outcome(search.study.history))


def _plan(search: Search) -> list[Config]:
    return search.sampler.plan_round()[: search.remaining] if search.remaining else []


def _screen(
    search: Search, count: int, evaluator: Evaluator, progress: Progress, deadline: float | None
) -> None:
    """Run so many trials. Past the deadline, only a problem with no working kernel goes on."""
    study, sampler, history = search.study, search.sampler, search.study.history
    for _ in range(count):
        working = [trial for trial in history.trials if trial.result.ok]
        progress.problem = history.problem
        progress.best_us = min((trial.result.time_us for trial in working), default=None)
        if sampler.exhausted or (working and deadline is not None and time.monotonic() > deadline):
            return
        standing = None
        if working:
            anchor, best_us = working[0], min(trial.result.score_us for trial in working)
            standing = Standing(
                config_from_key(anchor.kernel.config), anchor.result.score_us, best_us
            )
        trial = study.ask(sampler)
        config = sampler.suggest(trial)
        built, result = evaluator.evaluate(history.problem, config, standing)
        study.tell(trial, KernelRecord.of(config, built), result)
        sampler.observe(config.kernel_name, config.key, result.score_us if result.ok else None)
        progress.trials_done += 1
        progress.trials_cost_s += result.cost_s


def _choose_winner(study: Study, evaluator: Evaluator) -> None:
    """Screening is too noisy to pick a winner. If every finalist fails, the next ones come up."""
    history = study.history
    while not history.settled and (finalists := _finalists(history)):
        configs = [config_from_key(trial.kernel.config) for trial in finalists]
        comparison = evaluator.compare(history.problem, configs)
        numbers = tuple(trial.number for trial in finalists)
        study.add_final(Final(len(history.screened), numbers, comparison))


def _finalists(history: History) -> list[TrialRecord]:
    """The fastest kernels, and then the fastest of other niches, each with its best launch.

    Screening is in short bursts. Under the sustained load of a final the power cap bites harder,
    and another shape of tile may win.
    """
    best_launches = {trial.kernel.kernel: trial for trial in reversed(history.ranked)}
    chosen: list[TrialRecord] = []
    niches = set()
    for trial in sorted(best_launches.values(), key=lambda trial: trial.result.score_us):
        config = config_from_key(trial.kernel.config)
        niche = (config.family, find_family(config.family).niche(config))
        if len(chosen) < FASTEST_FINALISTS or niche not in niches:
            chosen.append(trial)
            niches.add(niche)
    return chosen[: FASTEST_FINALISTS + OTHER_FINALISTS]


def _outcome(history: History) -> str:
    failed = sum(not trial.result.ok for trial in history.trials)
    tally = f"{len(history.screened)} trials, {failed} failed"
    if history.winner is None:
        first = next((trial.result for trial in history.trials), None)
        reason = f"; the first: {first.status}, {first.message}" if first else ""
        return f"{history.problem}: no working kernel ({tally}{reason})"
    return f"{history.problem}: {history.winner.result.time_us:,.1f} us ({tally})"
