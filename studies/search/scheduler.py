"""The search itself: ask, evaluate, tell, and then a final among the best."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass, field

from threadpoolctl import threadpool_limits

from tiletune.runner.evaluator import Evaluator
from tiletune.runner.result import Result, Standing
from tiletune.space.config import Config
from tiletune.space.families import config_from_key
from tiletune.studies.records import Final, History, KernelRecord
from tiletune.studies.samplers.base import Allowance, RowSampler
from tiletune.studies.search.finalists import finalists
from tiletune.studies.search.progress import Progress
from tiletune.studies.storage.store import Study
from tiletune.system.resources import usable_cores

WAVE = 12  # problems that start together, so that their builds fill whole files and all cores
BUILD_SHARE = 0.5  # of the time that is left, for one round of every problem


@dataclass(frozen=True)
class Search:
    """One problem's share of a run.

    Attributes:
        start: Makes the sampler, which takes time and memory, when the problem's turn comes.
        trials: The most it may have, those of earlier runs included.
        enough_us: A score so near the floor that no further round is needed.
    """

    study: Study
    start: Callable[[], RowSampler]
    trials: int
    enough_us: float = 0.0

    @property
    def remaining(self) -> int:
        return max(0, self.trials - len(self.study.history.screened))


@dataclass
class _Turn:
    """A search under way."""

    search: Search
    sampler: RowSampler | None = None
    standing: Standing[Config] | None = None
    fastest_us: float | None = None  # as measured
    batch: list[Config] = field(default_factory=list)

    def is_late(self, deadline: float) -> bool:
        """Past its deadline, only a problem with no working kernel goes on."""
        return self.standing is not None and time.monotonic() >= deadline

    def learn(self, config: Config, result: Result) -> None:
        if self.sampler is not None:
            self.sampler.observe(config, result.score_us if result.ok else None)
        if result.ok:
            self.fastest_us = min(self.fastest_us or math.inf, result.time_us)
            old = self.standing or Standing(config, result.score_us, result.score_us)
            self.standing = Standing(old.anchor, old.anchor_us, min(old.best_us, result.score_us))


def run_searches(
    searches: Sequence[Search], evaluators: Sequence[Evaluator], progress: Progress
) -> None:
    """Each evaluator is one GPU, and a problem stays on the one that took it."""
    schedule = _Schedule(searches, len(evaluators), progress)
    with threadpool_limits(1):  # the matrices are small, and the cores are compiling
        if len(evaluators) == 1:
            schedule.serve(evaluators[0])
            return
        lanes = [_in_thread(schedule.serve, evaluator) for evaluator in evaluators]
        for lane in wait(lanes, return_when=FIRST_EXCEPTION).done:
            lane.result()


def _in_thread(serve: Callable[[Evaluator], None], evaluator: Evaluator) -> Future[None]:
    """An interrupted run does not wait for it. It ends when it finds the store closed."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            serve(evaluator)
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class _Schedule:
    """On each GPU problems take turns, so that one's builds overlap the others' trials."""

    def __init__(self, searches: Sequence[Search], lanes: int, progress: Progress) -> None:
        self._waiting, self._lanes, self._progress = deque(searches), lanes, progress
        self._unfinished, self._cores = len(searches), usable_cores()
        self._built: set[str] = set()
        self._lock = threading.Lock()
        progress.trials = sum(search.remaining for search in searches)

    def serve(self, evaluator: Evaluator) -> None:
        turns: deque[_Turn] = deque()
        while True:
            if len(turns) <= WAVE // 2 and (wave := self._admit(len(turns))):
                for turn in wave:
                    self._resume(turn)
                    self._plan(turn)
                evaluator.prepare([config for turn in wave for config in turn.batch])
                turns += wave
            if not turns:
                return
            turn = turns.popleft()
            deadline = time.monotonic() + self._left_s * min(1, self._lanes / self._unfinished)
            new_kernels = False
            while turn.batch and not new_kernels and not turn.is_late(deadline):
                self._screen(turn, evaluator, deadline)
                new_kernels = self._plan(turn)
            if turn.batch and (self._left_s or turn.standing is None):
                evaluator.prepare(turn.batch)
                turns.append(turn)
            else:
                self._finish(turn.search, evaluator)

    @property
    def _left_s(self) -> float:
        deadline = self._progress.deadline
        return math.inf if deadline is None else max(0, deadline - time.monotonic())

    def _admit(self, held: int) -> list[_Turn]:
        """A lane takes no more than its share, lest another stand idle."""
        with self._lock:
            count = min(WAVE, len(self._waiting), math.ceil(self._unfinished / self._lanes) - held)
            return [_Turn(self._waiting.popleft()) for _ in range(count)]

    def _resume(self, turn: _Turn) -> None:
        if not turn.search.remaining:
            return
        with self._progress.sampling():
            turn.sampler = turn.search.start()
            for trial in turn.search.study.history.trials:
                if (config := trial.kernel.known_config) is not None:
                    turn.learn(config, trial.result)
                    self._built.add(config.kernel_name)

    def _plan(self, turn: _Turn) -> bool:
        """Choose the next batch, and say whether it has kernels that are new to the run."""
        search, turn.batch = turn.search, []
        done = turn.standing and (turn.standing.best_us <= search.enough_us or not self._left_s)
        if done or turn.sampler is None or not search.remaining:
            return False
        build_s = BUILD_SHARE * self._left_s * self._cores / self._unfinished
        with self._progress.sampling():
            turn.batch = turn.sampler.plan(Allowance(search.remaining, self._built, build_s))
        new = {config.kernel_name for config in turn.batch} - self._built
        self._built |= new
        return bool(new)

    def _screen(self, turn: _Turn, evaluator: Evaluator, deadline: float) -> None:
        study, progress = turn.search.study, self._progress
        for config in turn.batch:
            assert turn.sampler is not None
            progress.problem = study.history.problem
            progress.best_us = turn.fastest_us
            if turn.is_late(deadline):
                return
            trial = study.ask(turn.sampler)
            turn.sampler.suggest(trial, config)
            built, result = evaluator.evaluate(study.history.problem, config, turn.standing)
            study.tell(trial, KernelRecord.of(config, built), result)
            with self._lock:
                progress.trials_done += 1
                progress.trials_cost_s += result.cost_s
            turn.learn(config, result)

    def _finish(self, search: Search, evaluator: Evaluator) -> None:
        """If every finalist fails, the next ones come up."""
        history = search.study.history
        while not history.settled and (chosen := finalists(history)):
            configs = [config_from_key(trial.kernel.config) for trial in chosen]
            comparison = evaluator.compare(history.problem, configs)
            numbers = tuple(trial.number for trial in chosen)
            search.study.add_final(Final(len(history.screened), numbers, comparison))
        with self._lock:
            self._unfinished -= 1
            self._progress.trials -= search.remaining
            self._progress.note(_outcome(history))


def _outcome(history: History) -> str:
    failed = sum(not trial.result.ok for trial in history.trials)
    tally = f"{len(history.screened)} trials, {failed} failed"
    if history.winner is None:
        first = next((trial.result for trial in history.trials), None)
        reason = f"; the first: {first.status}, {first.message}" if first else ""
        return f"{history.problem}: no working kernel ({tally}{reason})"
    return f"{history.problem}: {history.winner.result.time_us:,.1f} us ({tally})"
