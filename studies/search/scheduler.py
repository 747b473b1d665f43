"""Runs the searches of many problems on one or more GPUs: ask, evaluate, tell, and a final."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass, field

from threadpoolctl import threadpool_limits

from tiletune.runner.evaluator import Evaluator
from tiletune.runner.result import Control, Result
from tiletune.space.config import Config
from tiletune.space.families import config_from_key
from tiletune.studies.records import Final, History, KernelRecord
from tiletune.studies.samplers.base import Allowance
from tiletune.studies.samplers.rounds import Proposal, RoundStudy
from tiletune.studies.search.finalists import finalists
from tiletune.studies.search.plan import Search
from tiletune.studies.search.progress import Progress
from tiletune.system.resources import usable_cores

WAVE = 12  # problems that start together, so that their builds fill whole files and all cores
BUILD_SHARE = 0.5  # of the time that is left, for one round of every problem


@dataclass
class _ActiveSearch:
    """A search under way.

    Attributes:
        control: What its trials are screened against, once a kernel has worked.
        fastest_us: The shortest time measured, for the display.
        round: The trials to run next.
        converged: Whether it has ended because no further trial is worth its cost.
    """

    search: Search
    optuna: RoundStudy | None = None
    control: Control[Config] | None = None
    fastest_us: float | None = None
    round: list[Proposal] = field(default_factory=list)
    converged: bool = False

    @property
    def configs(self) -> list[Config]:
        return [proposal.config for proposal in self.round]

    def is_late(self, deadline: float) -> bool:
        """Return whether it must stop. A problem with no working kernel goes on regardless."""
        return self.control is not None and time.monotonic() >= deadline

    def update_best(self, config: Config, result: Result) -> None:
        if result.ok:
            self.fastest_us = min(self.fastest_us or math.inf, result.time_us)
            old = self.control or Control(config, result.score_us, result.score_us)
            self.control = Control(old.kernel, old.kernel_us, min(old.best_us, result.score_us))


def run_searches(
    searches: Sequence[Search], evaluators: Sequence[Evaluator], progress: Progress
) -> None:
    """Run the searches to their end. Each evaluator is one GPU, and a problem stays on one."""
    scheduler = _Scheduler(searches, len(evaluators), progress)
    with threadpool_limits(1):  # the matrices are small, and the cores are compiling
        if len(evaluators) == 1:
            scheduler.serve(evaluators[0])
            return
        threads = [_in_thread(scheduler.serve, evaluator) for evaluator in evaluators]
        for thread in wait(threads, return_when=FIRST_EXCEPTION).done:
            thread.result()


def _in_thread(serve: Callable[[Evaluator], None], evaluator: Evaluator) -> Future[None]:
    """Serve in a daemon thread, which ends when an interrupted run has closed the store."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            serve(evaluator)
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class _Scheduler:
    """Rotates several problems on each GPU, so that one's builds overlap the others' trials."""

    def __init__(self, searches: Sequence[Search], gpus: int, progress: Progress) -> None:
        self._waiting = deque(search.as_resumed() for search in searches)
        self._gpus, self._progress = gpus, progress
        self._unfinished, self._cores = len(searches), usable_cores()
        self._built: set[str] = set()
        self._lock = threading.Lock()
        progress.trials = progress.trials_done + sum(each.remaining for each in self._waiting)

    def serve(self, evaluator: Evaluator) -> None:
        """Work on one GPU until no search is left for it."""
        queue: deque[_ActiveSearch] = deque()
        while True:
            if _needs_wave(queue) and (wave := self._admit(len(queue))):
                queue += self._start(wave, evaluator)
            if not queue:
                return
            active = queue.popleft()
            deadline = time.monotonic() + self._left_s * min(1, self._gpus / self._unfinished)
            new_kernels = False
            while active.round and not new_kernels and not active.is_late(deadline):
                self._screen(active, evaluator, deadline)
                new_kernels = self._ask(active)
            if active.round and (self._left_s or active.control is None):
                evaluator.prepare(active.configs)
                queue.append(active)
            elif fallback := self._finish(active, evaluator):
                queue += self._start([fallback], evaluator)

    @property
    def _left_s(self) -> float:
        deadline = self._progress.deadline
        return math.inf if deadline is None else max(0, deadline - time.monotonic())

    def _admit(self, held: int) -> list[Search]:
        """Take waiting searches for a GPU, but no more than its share, so that none stands idle."""
        with self._lock:
            count = min(WAVE, len(self._waiting), math.ceil(self._unfinished / self._gpus) - held)
            return [self._waiting.popleft() for _ in range(count)]

    def _start(self, searches: Sequence[Search], evaluator: Evaluator) -> list[_ActiveSearch]:
        """Ask for the first round of each search, and start building its kernels."""
        wave = [_ActiveSearch(search) for search in searches]
        for active in wave:
            if active.search.remaining:
                self._resume(active)
                self._ask(active)
            if active.search.builds_quickly:  # one kernel a file: nothing is gained by waiting
                evaluator.prepare(active.configs)
        evaluator.prepare([c for a in wave if not a.search.builds_quickly for c in a.configs])
        return wave

    def _resume(self, active: _ActiveSearch) -> None:
        """Make the search's sampler, and show it the trials that are already stored."""
        with self._progress.sampling():
            sampler = active.search.make_sampler()
            active.optuna = RoundStudy(sampler)
            for trial in active.search.study.history.trials:
                config, result = trial.kernel.known_config, trial.result
                if config is not None and config.family in sampler.spaces:
                    sampler.observe(config, result.score_us if result.ok else None)
                    active.update_best(config, result)
                    self._built.add(config.kernel_name)

    def _ask(self, active: _ActiveSearch) -> bool:
        """Ask for the next round, and return whether it has kernels that are new to the run."""
        search, active.round = active.search, []
        active.converged = bool(active.control and active.control.best_us <= search.enough_us)
        out_of_time = active.control is not None and not self._left_s
        if active.converged or out_of_time or active.optuna is None or not search.remaining:
            return False
        build_s = BUILD_SHARE * self._left_s * self._cores / self._unfinished
        with self._progress.sampling():
            active.round = active.optuna.ask_round(
                Allowance(search.remaining, self._built, build_s)
            )
        active.converged = not active.round and build_s == math.inf
        new = {config.kernel_name for config in active.configs} - self._built
        self._built |= new
        return bool(new)

    def _screen(self, active: _ActiveSearch, evaluator: Evaluator, deadline: float) -> None:
        """Build, verify and time the round's trials, and store each as it ends."""
        study, progress = active.search.study, self._progress
        problem = study.history.problem
        assert active.optuna is not None
        for proposal in active.round:
            progress.problem, progress.best_us = problem, active.fastest_us
            if active.is_late(deadline):
                return
            built, result = evaluator.evaluate(problem, proposal.config, active.control)
            kernel = KernelRecord.of(proposal.config, built)
            study.add_trial(proposal.params, proposal.distributions, kernel, result)
            active.optuna.tell(proposal, result.score_us if result.ok else None)
            active.update_best(proposal.config, result)
            with self._lock:
                progress.trials_done += 1
                progress.trials_cost_s += result.cost_s

    def _finish(self, active: _ActiveSearch, evaluator: Evaluator) -> Search | None:
        """Choose the winner. If there is none, return the next family's search, if there is one."""
        search, history = active.search, active.search.study.history
        unused = search.remaining
        if search.has_final:
            _run_final(search, evaluator, active.converged)
        fallback = None if history.winner else search.fallback()
        with self._lock:
            self._progress.trials -= unused
            if fallback is not None:
                self._progress.trials += fallback.remaining
                self._progress.note(
                    f"{history.problem}: no {' or '.join(search.families)} kernel works"
                    f"{_first_failure(history)}. Going on with {' and '.join(fallback.families)}."
                )
                return fallback
            self._unfinished -= 1
            if search.has_final:
                self._progress.note(_outcome(history))
        return None


def _needs_wave(queue: Sequence[_ActiveSearch]) -> bool:
    """Whether to start more problems, so that the compilers have work during the coming finals."""
    all_begun = all(active.control is not None for active in queue)
    return len(queue) <= (3 * WAVE // 2 if all_begun else WAVE // 2)


def _run_final(search: Search, evaluator: Evaluator, converged: bool) -> None:
    """Time the best trials against each other. If they all fail there, take the next best."""
    history = search.study.history
    while not history.settled and (chosen := finalists(history)):
        configs = [config_from_key(trial.kernel.config) for trial in chosen]
        comparison = evaluator.compare(history.problem, configs)
        numbers = tuple(trial.number for trial in chosen)
        search.study.add_final(Final(len(history.screened), numbers, comparison, converged))


def _outcome(history: History) -> str:
    failed = sum(not trial.result.ok for trial in history.trials)
    tally = f"{len(history.screened)} trials, {failed} failed"
    if history.winner is None:
        return f"{history.problem}: no working kernel ({tally}{_first_failure(history)})"
    return f"{history.problem}: {history.winner.result.time_us:,.1f} us ({tally})"


def _first_failure(history: History) -> str:
    first = next((trial.result for trial in history.trials), None)
    return f"; the first: {first.status}, {first.message}" if first else ""
