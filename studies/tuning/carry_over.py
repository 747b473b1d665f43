"""After an upgrade: verifying and timing the fastest kernels of the outdated studies again."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from tiletune.errors import TiletuneError
from tiletune.runner.evaluator import Evaluator
from tiletune.runner.result import Control
from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.families import FAMILIES
from tiletune.space.problem import Problem
from tiletune.space.rules import broken_rules
from tiletune.space.target import Target
from tiletune.studies.records import Final, History, KernelRecord, TrialRecord
from tiletune.studies.samplers.base import trial_parameters
from tiletune.studies.search.finalists import finalists
from tiletune.studies.search.progress import Progress
from tiletune.studies.storage.store import Store, Study

RETIMED = 12  # working configurations of a problem: as many as the largest final holds


def carry_over(
    store: Store,
    spaces: Mapping[Problem, Sequence[Space]],
    target: Target,
    evaluator: Evaluator,
    progress: Progress,
) -> list[Study]:
    """Give each study that follows an outdated one a winner from among the old fastest kernels.

    Problems that were not asked for are included, so that the whole folder can be exported again.
    Those of them that got a winner are returned. A run that is stopped here resumes here.
    """
    pending: list[tuple[Study, list[Config]]] = []
    for problem, (*_, study) in store.generations.items():
        if not study.history.earlier or (study.history.final and problem not in spaces):
            continue
        tried = _earlier_configs(study.history, spaces.get(problem), target)
        if working := [config for config, worked in tried.items() if worked]:
            study.tried_earlier = frozenset(config.key for config in tried)
        if study.history.final is None and working:
            pending.append((study, working))
        elif problem not in spaces and study.history.earlier[-1].winner:
            progress.note(
                f"{problem} keeps its outdated row, since none of its kernels can be built here; "
                f"tune it again in this folder."
            )
    evaluator.prepare([config for _, configs in pending for config in configs[:RETIMED]])
    for study, configs in pending:
        progress.problem = study.history.problem
        _time_again(study, configs, spaces.get(study.history.problem), evaluator, progress)
    return [study for study, _ in pending if study.history.problem not in spaces]


def _earlier_configs(
    history: History, spaces: Sequence[Space] | None, target: Target
) -> dict[Config, bool]:
    """Those that are still legal, the most promising first, and whether each worked."""
    tried: dict[Config, bool] = {}
    for old in reversed(history.earlier):
        for trial in _by_promise(old):
            if config := _present_form(trial.kernel, history.problem.row_major, spaces, target):
                tried.setdefault(config, trial.result.ok)
    return tried


def _by_promise(history: History) -> Iterator[TrialRecord]:
    """The winner, the other finalists, the rest by their time, and the failures."""
    winner, numbers = history.winner, history.final.numbers if history.final else ()
    ranked = history.ranked
    yield from filter(None, [winner])
    yield from (trial for trial in ranked if trial.number in numbers)
    yield from ranked
    yield from (trial for trial in history.trials if not trial.result.ok)


def _present_form(
    kernel: KernelRecord, problem: Problem, spaces: Sequence[Space] | None, target: Target
) -> Config | None:
    """A stored kernel's choices as a configuration of today's family, if that is legal."""
    space = next((each for each in spaces or () if each.family.name == kernel.family), None)
    if kernel.family not in FAMILIES or (spaces is not None and space is None):
        return None
    family = space.family if space else FAMILIES[kernel.family]
    kind, stored = family.config_type, json.loads(kernel.config)
    with suppress(TiletuneError, TypeError, LookupError):  # the family has changed too much
        if space is None and (config := kernel.known_config):
            return None if broken_rules(family.rules, config, target, problem) else config
        axes = space.axes if space else family.axes(problem, target)
        values = {name: choices[0] for name, choices in axes.items()} | dict(kind.absent_values())
        values |= {name: stored[name] for name in kind.names("axis", "launch") if name in stored}
        carried: Config = kind(**values | family.given(problem))
        if space is None:
            return None if broken_rules(family.rules, carried, target, problem) else carried
        return carried if space.holds(carried) else None
    return None


def _time_again(
    study: Study,
    configs: Sequence[Config],
    spaces: Sequence[Space] | None,
    evaluator: Evaluator,
    progress: Progress,
) -> None:
    """Screen the first few that work, and hold a final. If all fail in it, the next come up."""
    history = study.history
    done = {trial.kernel.config for trial in history.screened}
    waiting = [config for config in reversed(configs) if config.key not in done]
    old = history.earlier[-1]
    converged = bool(old.settled and old.final and old.final.converged)
    while history.final is None and (waiting or history.ranked):
        while waiting and len(history.ranked) < _wanted(progress):
            config = waiting.pop()
            built, result = evaluator.evaluate(history.problem, config, _control(history))
            params, distributions = trial_parameters(spaces, config) if spaces else ({}, {})
            study.add_trial(params, distributions, KernelRecord.of(config, built), result)
            progress.trials_done += 1
            progress.trials_cost_s += result.cost_s
        if not (chosen := finalists(history)):
            return
        rivals = [rival for trial in chosen if (rival := trial.kernel.known_config)]
        comparison = evaluator.compare(history.problem, rivals)
        numbers = tuple(trial.number for trial in chosen)
        study.add_final(Final(len(history.screened), numbers, comparison, converged=converged))


def _wanted(progress: Progress) -> int:
    """Past the run's deadline, one working kernel must do."""
    late = progress.deadline is not None and time.monotonic() >= progress.deadline
    return 1 if late else RETIMED


def _control(history: History) -> Control[Config] | None:
    for trial in history.trials:
        if trial.result.ok and (reference := trial.kernel.known_config):
            return Control(reference, trial.result.score_us, history.ranked[0].result.score_us)
    return None
