"""Studies on made-up times, for testing what surrounds the GPU."""

import json
import random
from dataclasses import asdict

from tiletune.codegen.artifact import Artifact
from tiletune.runner.result import Comparison, Result, Status
from tiletune.space.families import legal_spaces
from tiletune.space.target import TARGETS
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.scheduler import run_searches
from tiletune.studies.search.strategy import Strategy
from tiletune.studies.storage import tables
from tiletune.studies.storage.store import Store

TARGET = TARGETS["sm80"]
ENVIRONMENT = {"arch": "sm80", "device": "a made-up GPU", "nvcc": "0"}
ENVIRONMENT["hardware"] = json.dumps(asdict(TARGET.typical))
NARROWED = {"op_class": ("tensorop",), "tile_k": (32,), "tile_m": (32, 64), "stages": (3, 4)}


class SyntheticEvaluator:
    """Each configuration has a true time, and screening sees it with a lasting error."""

    def __init__(self, stop_after=None, baseline_us=100.0, fails_finals=0):
        self.prepared, self.evaluated, self.compared = [], [], []
        self.stop_after, self.baseline_us, self.fails_finals = stop_after, baseline_us, fails_finals

    @staticmethod
    def true_us(config):
        return 50 + 10 * random.Random(config.kernel_name).random() + config.swizzle / 10

    def prepare(self, configs):
        self.prepared += configs

    def evaluate(self, problem, config, control):
        if len(self.evaluated) == self.stop_after:
            raise KeyboardInterrupt
        self.evaluated.append((problem, config))
        built = Artifact(config.kernel_name, "0" * 32, "nowhere.so", 128, 0, 1.0)
        if random.Random(config.label).random() < 0.2:
            return built, Result(Status.WRONG_RESULT, "made to fail")
        seen_us = self.true_us(config) * random.Random(config.key).uniform(0.9, 1.1)
        return built, Result(Status.OK, samples_us=(seen_us,) * 3, error=1e-3)

    def compare(self, problem, configs):
        self.compared.append(configs)
        if len(self.compared) <= self.fails_finals:
            return Comparison((Result(Status.FAULT, "made to fail late"),) * len(configs))
        timed = [Result(Status.OK, samples_us=(self.true_us(c),) * 15, error=1e-3) for c in configs]
        baseline = Result(Status.OK, samples_us=(self.baseline_us,) * 15, error=1e-3)
        return Comparison(tuple(timed), "cublasGemmEx", baseline)


def run_synthetic(
    folder,
    problems,
    trials=20,
    evaluator=None,
    progress=None,
    narrowed=NARROWED,
    arch="sm80",
    families=(),
    **strategy,
):
    """A list of evaluators stands for so many GPUs."""
    target = TARGETS[arch]
    evaluator = evaluator or SyntheticEvaluator()
    spaces = {problem: legal_spaces(problem, target, families, narrowed) for problem in problems}
    with Store(folder) as store:
        store.require_environment(ENVIRONMENT)
        searches = Strategy(trials, **strategy).searches(
            spaces, target.typical, lambda problem: store.study(problem, ENVIRONMENT, 10.0)
        )
        evaluators = evaluator if isinstance(evaluator, list) else [evaluator]
        run_searches(searches, evaluators, progress or Progress())
        tables.write_tables(store.histories, folder)
    return evaluator
