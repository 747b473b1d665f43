"""When a search ends, where it goes if a family fails, and the sizes between the tuned ones."""

import json
import random
import time
from dataclasses import asdict
from functools import partial

import pandas as pd
import pytest
from made_up_runs import FEW_WGMMA

from tiletune import Problem
from tiletune.codegen.artifact import Artifact
from tiletune.export.routes import plan_products
from tiletune.export.winners import read_tuned
from tiletune.runner.result import Comparison, Result, Status
from tiletune.space.families import find_family, legal_spaces
from tiletune.space.target import TARGETS
from tiletune.studies.search.gaps import MOST_GAPS
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.scheduler import run_searches
from tiletune.studies.search.strategy import DEFAULT_TRIALS, Strategy
from tiletune.studies.storage.resume import open_studies
from tiletune.studies.storage.store import Store, read_histories
from tiletune.studies.tuning.fill_gaps import fill_gaps
from tiletune.studies.tuning.request import Request, next_spaces

SM90 = TARGETS["sm90"]
H100 = SM90.typical
ENVIRONMENT = {"arch": "sm90", "device": "a made-up GPU", "hardware": json.dumps(asdict(H100))}
GEMM = Problem.gemm(328, 4096, 4096)
SIZES = [Problem.gemm(m, 4096, 4096) for m in (512, 768)]
FEW_TILES = {"tile_m": (128,), "tile_n": (128,)}
HASH = "0" * 32


def model_us(config, problem):
    return find_family(config.family).predict_us(config, problem, H100)


class ModelEvaluator:
    """Times are the cost model's, each kernel's off by a share with the deviation `error`."""

    def __init__(self, fails=lambda problem, config: False, error=0.0, stop_after=None):
        self.fails, self.error, self.stop_after, self.evaluated = fails, error, stop_after, []

    def prepare(self, configs):
        pass

    def evaluate(self, problem, config, control):
        if len(self.evaluated) == self.stop_after:
            raise KeyboardInterrupt
        self.evaluated.append((problem, config))
        built = Artifact(config.kernel_name, HASH, "nowhere.so", 128, 0, 1.0)
        if self.fails(problem, config):
            return built, Result(Status.FAULT, "made to fail")
        return built, self._timed(problem, config)

    def compare(self, problem, configs):
        return Comparison(tuple(self._timed(problem, config) for config in configs))

    def _timed(self, problem, config):
        factor = random.Random(config.kernel_name).lognormvariate(0, self.error)
        return Result(Status.OK, samples_us=(model_us(config, problem) * factor,))


def tuned(folder, problems, evaluator, trials=None, progress=None, **options):
    """The stages of a run that need no machine. Returns what was evaluated."""
    request, progress = Request(tuple(problems), **options), progress or Progress()
    spaces = {p: legal_spaces(p, SM90, request.families, request.narrowed) for p in problems}
    with Store(folder) as store:
        studies = open_studies(store, spaces, ENVIRONMENT, H100, lambda config: HASH, print)
        following = partial(next_spaces, request)
        searches = Strategy(trials).searches(spaces, H100, studies.__getitem__, following)
        run_searches(searches, [evaluator], progress)
        fill_gaps(store, spaces, SM90, H100, [evaluator], progress)
    return evaluator.evaluated


def best(folder):
    return pd.read_parquet(folder / "best.parquet").iloc[0]


@pytest.mark.slow
def test_a_default_search_stops_early_near_the_best_and_stays_stopped(tmp_path):
    noisy = partial(ModelEvaluator, error=0.005)
    assert 8 <= len(tuned(tmp_path, [GEMM], noisy())) <= 48
    early_us = best(tmp_path)["time_us"]
    assert tuned(tmp_path, [GEMM], noisy()) == []
    assert tuned(tmp_path, [GEMM], noisy(), DEFAULT_TRIALS), "--trials goes on"
    assert len(read_histories(tmp_path)[0].screened) == DEFAULT_TRIALS
    assert early_us <= 1.01 * best(tmp_path)["time_us"]


@pytest.mark.slow
def test_an_mma_search_that_streams_its_weights_ends_after_a_few_rounds(tmp_path):
    problem, noisy = Problem.experts(128, 1536, 2048, 128), ModelEvaluator(error=0.005)
    assert 8 <= len(tuned(tmp_path, [problem], noisy, families=("mma",))) <= 36


def test_a_search_that_was_cut_short_goes_on(tmp_path):
    tuned(tmp_path, [GEMM], ModelEvaluator(), progress=Progress(deadline=time.monotonic()))
    assert tuned(tmp_path, [GEMM], ModelEvaluator())


def wgmma_fails(problem, config):
    return config.family == "wgmma"


@pytest.mark.slow
@pytest.mark.parametrize("stop_after", [2, 4, 6])
def test_a_failed_family_is_followed_by_the_next_and_resumes(tmp_path, stop_after):
    run, notes = partial(tuned, tmp_path, [GEMM], trials=4, narrowed=FEW_TILES), []
    stopped = ModelEvaluator(wgmma_fails, stop_after=stop_after)
    with pytest.raises(KeyboardInterrupt):
        run(stopped, progress=Progress(note=notes.append))
    rest = run(ModelEvaluator(wgmma_fails), progress=Progress(note=notes.append))
    families = [config.family for _, config in stopped.evaluated + rest]
    assert families == ["wgmma"] * 4 + ["cutlass3x"] * 4
    assert best(tmp_path)["family"] == "cutlass3x"
    assert "no wgmma kernel works; the first: fault" in notes[0]
    assert run(ModelEvaluator(wgmma_fails)) == []


def test_a_family_whose_finalists_all_fail_is_followed_too(tmp_path):
    class FailsLate(ModelEvaluator):
        def compare(self, problem, configs):
            if configs[0].family == "wgmma":
                return Comparison((Result(Status.WRONG_RESULT, "a race"),) * len(configs))
            return super().compare(problem, configs)

    tuned(tmp_path, [GEMM], FailsLate(), 3, narrowed=FEW_TILES)
    assert best(tmp_path)["family"] == "cutlass3x"


def test_a_family_that_the_user_named_is_not_left(tmp_path):
    evaluator = ModelEvaluator(wgmma_fails)
    assert len(tuned(tmp_path, [GEMM], evaluator, 3, narrowed=FEW_TILES, families=("wgmma",))) == 3
    assert read_histories(tmp_path)[0].winner is None


def between(evaluated):
    return [(problem, config) for problem, config in evaluated if problem not in SIZES]


def routed_us(folder, problem):
    (product,) = plan_products(read_tuned(folder / "best.parquet"))
    return model_us(next(r.config for r in product.routes if r.holds(problem.m)), problem)


@pytest.mark.slow
def test_gaps_get_kernels_of_their_own_if_those_work(tmp_path):
    gaps = between(tuned(tmp_path / "filled", SIZES, ModelEvaluator(), 2))
    assert 0 < len({problem for problem, _ in gaps}) <= MOST_GAPS
    assert len(pd.read_parquet(tmp_path / "filled/trials.parquet")) == 2 * len(SIZES)

    known = set(pd.read_parquet(tmp_path / "filled/trials.parquet")["kernel"])
    new_fail = ModelEvaluator(lambda p, config: p not in SIZES and config.kernel_name not in known)
    tuned(tmp_path / "failed", SIZES, new_fail, 2)
    problem = gaps[0][0]
    assert routed_us(tmp_path / "filled", problem) < 0.97 * routed_us(tmp_path / "failed", problem)


@pytest.mark.slow
def test_gaps_are_timed_once_however_often_the_run_is_stopped(tmp_path):
    whole = tuned(tmp_path / "whole", SIZES, ModelEvaluator(), 2)
    stopped = ModelEvaluator(stop_after=2 * len(SIZES) + 2)
    with pytest.raises(KeyboardInterrupt):
        tuned(tmp_path / "parts", SIZES, stopped, 2)
    assert stopped.evaluated + tuned(tmp_path / "parts", SIZES, ModelEvaluator(), 2) == whole
    assert tuned(tmp_path / "parts", SIZES, ModelEvaluator(), 2) == []


def test_gaps_stay_within_a_narrowed_space(tmp_path):
    narrowed = FEW_WGMMA | {"tile_n": (128, 144, 160, 192)}
    gaps = between(tuned(tmp_path, SIZES, ModelEvaluator(), 1, narrowed=narrowed))
    assert gaps
    assert all(getattr(c, axis) in values for _, c in gaps for axis, values in narrowed.items())
