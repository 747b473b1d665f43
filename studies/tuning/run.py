"""Runs a whole tuning job, from problems to tables."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import pyarrow as pa

from tiletune.codegen.cache import Cache
from tiletune.runner.backends import DaskBackend, LocalBackend, require_extra
from tiletune.runner.evaluator import LiveEvaluator
from tiletune.space.problem import Problem
from tiletune.space.rules import Rule
from tiletune.space.user.overrides import UserSpace
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.scheduler import run_searches
from tiletune.studies.search.strategy import Strategy
from tiletune.studies.storage import tables
from tiletune.studies.storage.resume import open_studies
from tiletune.studies.storage.store import Store
from tiletune.studies.tuning import messages
from tiletune.studies.tuning.carry_over import carry_over
from tiletune.studies.tuning.fill_gaps import fill_gaps
from tiletune.studies.tuning.kept_families import kept_spaces
from tiletune.studies.tuning.request import Request, find_spaces, next_spaces
from tiletune.studies.tuning.target_builds import build_for_target
from tiletune.studies.tuning.without_gpu import run_without_gpu

if TYPE_CHECKING:
    from tiletune.studies.storage.postgres import Database


@dataclass(frozen=True)
class TuneResult:
    """The outcome for the problems that were asked for.

    Attributes:
        best: A row for each problem that has a working kernel.
        trials: A row for each trial, failures included. It is empty without a GPU.
        out: The folder that holds the study and the tables.
        measured: False if there was no GPU, and `best` is only the cost model's choice.
    """

    best: pd.DataFrame
    trials: pd.DataFrame
    out: Path
    measured: bool


@dataclass(frozen=True)
class Outcome:
    """A `TuneResult` with Arrow tables, which keep whole numbers and nulls as they are."""

    best: pa.Table
    trials: pa.Table
    out: Path
    measured: bool


def tune(
    problems: Problem | Iterable[Problem],
    *,
    arch: str = "auto",
    out: str | os.PathLike[str] | None = None,
    family: str | None = None,
    rules: Iterable[Rule] = (),
    trials: int | None = None,
    time_s: float | None = None,
    sampler: str = "model",
    seed: int = 0,
    warm_start: str | os.PathLike[str] | None = None,
    require_gpu: bool = False,
    device: str | None = None,
    scheduler: str | None = None,
    storage: str | None = None,
) -> TuneResult:
    """Find the fastest correct kernel for each problem. The same call again resumes.

    Args:
        arch: The architecture to deploy on, such as `sm80`; `auto` is the GPU that is here.
        out: The folder for the study and tables; by default `tune-out/<problem>-<arch>`.
        family: The kind of kernel; by default the first that can serve each problem.
        rules: Further rules, made with `rule` or `problem_rule`, that every kernel must pass.
        trials: The configurations to time for each problem. Without it, a search stops when
            further trials are expected to gain less than the noise of a timing.
        time_s: Seconds after which a problem that has a working kernel gets no more trials.
        sampler: `model` is ours; the others are `tpe`, `random` and `grid`.
        warm_start: The folder of an earlier run, whose times the search learns from.
        require_gpu: Raise without a GPU, where the default is to rank by the cost model.
        device: Among GPUs of several models, use those with this in their name.
        scheduler: The address of a Dask scheduler, whose workers then build and time.
        storage: A `postgresql://` URL, where the study is kept as well as in `out`.

    Raises:
        TiletuneError: The input is bad, or something that the run needs is missing.
    """
    request = Request(
        problems=(problems,) if isinstance(problems, Problem) else tuple(problems),
        arch=arch,
        out=None if out is None else Path(out),
        families=() if family is None else (family,),
        user=UserSpace.of_rules(rules),
        strategy=Strategy(trials, sampler, seed, (Path(warm_start),) if warm_start else ()),
        time_s=time_s,
        require_gpu=require_gpu,
        device=device,
        scheduler=scheduler,
        storage=storage,
    )
    outcome = run(request, Progress())
    frames = outcome.best.to_pandas(), outcome.trials.to_pandas()
    return TuneResult(*frames, outcome.out, outcome.measured)


def run(request: Request, progress: Progress) -> Outcome:
    """Tune all the problems of a request, or raise the reason why one cannot be tuned."""
    with ExitStack() as stack:
        tuning = Run(request, progress, stack)
        tuning.require_all()
        return tuning.execute()


class Run:
    """A run that has found its machine and its spaces, and has not yet written or built anything.

    Whatever it starts ends with `stack`.

    Attributes:
        refused: The problems that cannot be tuned here, with the reasons. `execute` skips them.
    """

    def __init__(self, request: Request, progress: Progress, stack: ExitStack) -> None:
        self._request, self._progress, self._stack = request, progress, stack
        self._backend = LocalBackend(stack, progress.note)
        if request.scheduler is not None:
            self._backend = DaskBackend(stack, progress.note, request.scheduler)
        self._machine = self._backend.machine(request.arch, request.require_gpu, request.device)
        self._spaces, self.refused = find_spaces(request, self._machine)

    def require_all(self) -> None:
        """Raise the reason of the first problem that cannot be tuned, if there is one."""
        for error in self.refused.values():
            raise error

    def execute(self, remarks: Sequence[str] = ()) -> Outcome:
        """Tune, and write the tables. `remarks` are shown after the line that names the GPU."""
        request, progress, backend = self._request, self._progress, self._backend
        machine, spaces, cache = self._machine, self._spaces, Cache()
        target, hardware = machine.target, machine.hardware
        builder = backend.builder(cache, *machine.builds_for)
        environment = machine.environment(builder.toolchain)
        database = _database(request.storage, environment, progress, self._stack)
        kinds = "-".join(sorted({problem.kind for problem in spaces}))
        out = request.out or Path("tune-out", f"{kinds}-{target.arch}")
        for line in (*messages.setting(machine, cache), *remarks):
            progress.note(line)
        if request.time_s is not None:
            progress.deadline = time.monotonic() + request.time_s
        progress.builds = builder.counts

        if machine.device is None:
            best = run_without_gpu(out, spaces, environment, hardware, builder, target.capability)
            return Outcome(best, tables.trials_table([]), out, measured=False)

        store = self._stack.enter_context(Store(out))
        store.require_environment(environment)
        if database is not None:
            store.mirror(database)
        kept = kept_spaces(request, spaces, store, progress.note)
        spaces = spaces | kept
        kernel_hash = partial(builder.kernel_hash, capability=machine.device.capability)
        studies = open_studies(store, spaces, environment, hardware, kernel_hash, progress.note)
        workers = backend.workers(machine, cache)
        if not all(study.history.settled for study in studies.values()):
            workers[0].start()  # it compiles the references while the first round is chosen
        evaluators = [LiveEvaluator(builder, worker) for worker in workers]
        following = partial(next_spaces, request, kept=kept)
        searches = request.strategy.searches(
            spaces, hardware, studies.__getitem__, following, progress.note
        )
        others = carry_over(store, spaces, target, evaluators[0], progress)
        run_searches(searches, evaluators, progress)

        other_builder = partial(backend.builder, cache, target.capability, None)
        build_for_target(
            [*studies.values(), *others], target, builder, other_builder, progress.note
        )
        worked_on = {study.history.problem: () for study in others} | spaces
        fill_gaps(store, worked_on, target, hardware, evaluators, progress)

        histories = [study.history for study in studies.values()]
        for line in messages.disturbances(histories):
            progress.note(line)
        return Outcome(tables.best_table(histories), tables.trials_table(histories), out, True)


def _database(
    url: str | None, environment: dict[str, str], progress: Progress, stack: ExitStack
) -> "Database | None":
    if url is None:
        return None
    require_extra("psycopg", "postgres", "--storage")
    from tiletune.studies.storage.postgres import Database

    return stack.enter_context(closing(Database(url, environment, progress.note)))
