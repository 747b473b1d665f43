"""A whole run: from problems to tables."""

import math
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow as pa

from tiletune.codegen.artifact import Artifact
from tiletune.codegen.builder import Builder
from tiletune.codegen.cache import Cache
from tiletune.codegen.toolchain import find_toolchain
from tiletune.errors import TiletuneError
from tiletune.runner.client import Worker
from tiletune.runner.evaluator import LiveEvaluator
from tiletune.serving.format import PREDICTED_FILE
from tiletune.space.families import config_from_key, legal_spaces
from tiletune.space.family import Axes
from tiletune.space.problem import Problem
from tiletune.space.ranking import rank
from tiletune.space.user_space import UserSpace
from tiletune.studies import tables
from tiletune.studies.changes import describe_spaces
from tiletune.studies.machine import Machine, find_machine
from tiletune.studies.predict import predict_winners
from tiletune.studies.progress import Progress
from tiletune.studies.search import run_searches
from tiletune.studies.store import Store, Study, lock_folder
from tiletune.studies.strategy import Strategy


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
class Request:
    """What to tune. `narrowed` replaces the values of axes."""

    problems: tuple[Problem, ...]
    arch: str = "auto"
    out: Path | None = None
    families: tuple[str, ...] = ()
    narrowed: Axes | None = None
    user: UserSpace | None = None
    strategy: Strategy = field(default_factory=Strategy)
    time_s: float | None = None
    require_gpu: bool = False

    def __post_init__(self) -> None:
        if not self.problems or not all(isinstance(p, Problem) for p in self.problems):
            raise TiletuneError("give at least one problem, such as Problem.gemm(16, 4096, 4096)")
        if self.time_s is not None and not 0 < self.time_s < math.inf:
            raise TiletuneError(f"the time is {self.time_s!r}; it must be above 0 seconds")


@dataclass(frozen=True)
class Outcome:
    """A `TuneResult` before pandas."""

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
    trials: int | None = None,
    time_s: float | None = None,
    sampler: str = "model",
    seed: int = 0,
    warm_start: str | os.PathLike[str] | None = None,
    require_gpu: bool = False,
) -> TuneResult:
    """Find the fastest correct kernel for each problem. The same call again resumes.

    Args:
        arch: The architecture to deploy on, such as `sm80`; `auto` is the GPU that is here.
        out: The folder for the study and tables; by default `tune-out/<problem>-<arch>`.
        family: The kind of kernel; by default the first that can serve each problem.
        trials: The configurations to time for each problem. Without it, the search decides.
        time_s: Seconds after which a problem that has a working kernel gets no more trials.
        sampler: `model` is ours; the others are `tpe`, `random` and `grid`.
        warm_start: The folder of an earlier run, whose times the search learns from.
        require_gpu: Raise without a GPU, where the default is to rank by the cost model.

    Raises:
        TiletuneError: The input is bad, or something that the run needs is missing.
    """
    request = Request(
        problems=(problems,) if isinstance(problems, Problem) else tuple(problems),
        arch=arch,
        out=None if out is None else Path(out),
        families=() if family is None else (family,),
        strategy=Strategy(trials, sampler, seed, (Path(warm_start),) if warm_start else ()),
        time_s=time_s,
        require_gpu=require_gpu,
    )
    outcome = run(request, Progress())
    frames = outcome.best.to_pandas(), outcome.trials.to_pandas()
    return TuneResult(*frames, outcome.out, outcome.measured)


def run(request: Request, progress: Progress, preface: Sequence[str] = ()) -> Outcome:
    """Check everything that can be refused, and only then touch the folder or the compiler."""
    machine = find_machine(request.arch, request.require_gpu)
    problems = list(dict.fromkeys(request.problems))
    spaces = {}
    for problem in problems:
        machine.require_memory(problem)
        spaces[problem] = legal_spaces(
            problem, machine.target, request.families, request.narrowed, request.user
        )
    toolchain = machine.toolchain()
    environment = machine.environment(toolchain)
    kinds = "-".join(sorted({problem.kind for problem in problems}))
    out = request.out or Path("tune-out", f"{kinds}-{machine.target.arch}")
    for line in (_setting(machine), *preface):
        progress.note(line)
    if request.time_s is not None:
        progress.deadline = time.monotonic() + request.time_s

    with ExitStack() as stack:
        builder = stack.enter_context(Builder(toolchain, Cache()))
        progress.builds = builder.counts
        if machine.device is None:
            stack.callback(lock_folder(out).release)
            ranked = {problem: rank(spaces[problem], machine.hardware) for problem in problems}
            winners = predict_winners(ranked, builder, machine.target.capability)
            best = tables.predicted_table(winners, environment)
            tables.write_table(best, out / PREDICTED_FILE)
            return Outcome(best, tables.trials_table([]), out, measured=False)

        store = stack.enter_context(Store(out))
        store.require_environment(environment)
        described = {problem: describe_spaces(spaces[problem]) for problem in problems}
        for problem in problems:
            store.require_space(problem, described[problem])
        worker = stack.enter_context(Worker(machine.device, progress.note))
        evaluator = LiveEvaluator(builder, worker)
        searches = request.strategy.searches(
            spaces,
            machine.hardware,
            lambda problem: store.study(
                problem, environment, machine.hardware.roofline_us(problem), described[problem]
            ),
        )
        run_searches(searches, [evaluator], progress)
        _build_for_target([search.study for search in searches], machine, builder, progress)
        histories = [search.study.history for search in searches]
        return Outcome(tables.best_table(histories), tables.trials_table(histories), out, True)


def _setting(machine: Machine) -> str:
    arch, device = machine.target.arch, machine.device
    if device is None:
        return (
            f"No usable GPU: {machine.absence}. Nothing will be measured: {arch} kernels are "
            f"ranked by the cost model, and the best few are only compiled."
        )
    if device.capability == machine.target.capability:
        return f"Tuning {arch} kernels on {device.name}."
    return (
        f"Tuning {arch} kernels on {device.name} (sm{device.capability}): the times are this "
        f"GPU's, and an {arch} GPU may prefer other kernels."
    )


def _build_for_target(
    studies: Sequence[Study], machine: Machine, builder: Builder, progress: Progress
) -> None:
    """Winners timed on a newer GPU are built once more, so that they run on the target."""
    arch, capability = machine.target.arch, machine.target.capability
    winners = [(study, study.history.winner) for study in studies]
    configs = {study: config_from_key(won.kernel.config) for study, won in winners if won}
    with ExitStack() as stack:
        if capability not in builder.toolchain.nvcc.capabilities:
            try:
                builder = stack.enter_context(Builder(find_toolchain(capability), Cache()))
            except TiletuneError as error:
                progress.note(f"The winners were not built for {arch}: {error}")
                return
        for study, future in zip(
            configs, builder.submit(configs.values(), capability), strict=True
        ):
            built = future.result()
            if isinstance(built, Artifact):
                study.add_target_hash(built.name, built.hash)
            else:
                progress.note(f"{built.name} does not build for {arch}: {built.message}")
