"""Measures how few trials find the best recorded kernel, for our sampler and others, with no GPU.

python benchmarks/search_quality.py [RECORDING...] [--seeds N] [--rivals | --stopping]

Each problem is searched alone, with nothing learned from the others. With --stopping, each
recording is searched as one run, with the default early stop and with 80 trials a problem.
"""

import argparse
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rival_tuners
from record import RECORDINGS
from rival_tuners import Scores

from tiletune.space.config import Config
from tiletune.space.families import config_from_key
from tiletune.studies.records import History
from tiletune.studies.replay.rebuild import search_recorded
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.strategy import DEFAULT_TRIALS, Strategy
from tiletune.studies.storage.archive import SUFFIX, load_histories

GOAL = 0.98
RIVAL_TRIALS = 100

Tuner = Callable[[History, int, int], Iterable[Config]]
"""The rows that it tries on a recording, given its trials and a seed."""


def scores_of(history: History) -> Scores:
    return {
        config_from_key(trial.kernel.config): trial.result.score_us if trial.result.ok else None
        for trial in sorted(history.trials, key=lambda trial: trial.kernel.config)
    }


def replayed(sampler: str, history: History, trials: int, seed: int) -> list[Config]:
    with tempfile.TemporaryDirectory() as out:
        (each,) = search_recorded([history], Strategy(trials, sampler, seed), Path(out), Progress())
    return [config_from_key(trial.kernel.config) for trial in each.searched.screened]


def simulated(strategy: str, history: History, trials: int, seed: int) -> list[Config]:
    return rival_tuners.kernel_tuner(scores_of(history), strategy, trials, seed)


def curve(tuner: Tuner, histories: list[History], trials: int, seeds: int) -> np.ndarray:
    """Return the mean share of the best speed after each trial, also after a tuner has stopped."""
    shares = np.zeros((len(histories), seeds, trials))
    for row, history in zip(shares, histories, strict=True):
        scores, best_us = scores_of(history), history.ranked[0].result.score_us
        for seed in range(seeds):
            found = [best_us / (scores[c] or math.inf) for c in tuner(history, trials, seed)]
            row[seed, : len(found)] = found
    return np.maximum.accumulate(shares, axis=2).mean(axis=(0, 1))


def needed(shares: np.ndarray) -> str:
    return str(1 + (shares >= GOAL).argmax()) if shares[-1] >= GOAL else f"over {len(shares)}"


def compare_heuristic(histories: list[History]) -> None:
    """Print how good NVIDIA's answers are, each with its best recorded launch and stages."""
    print("\n| Dense problem | Family | Of NVIDIA's 16 answers, recorded | Their best |")
    print("|---|---|---|---|")
    for history in histories:
        scores, best = scores_of(history), history.ranked[0]
        answers = rival_tuners.nvidia_heuristic(history.problem, scores, 16)
        times_us = [scores[config] for rows in answers for config in rows if scores[config]]
        share = f"{best.result.score_us / min(times_us):.1%}" if times_us else ""
        print(f"| {history.problem} | {best.kernel.family} | {sum(map(bool, answers))} | {share} |")


class Effort(NamedTuple):
    """What a run spent, and each problem's best score over the best recorded one."""

    trials: int
    kernels: int
    slowdowns: list[float]


def effort(histories: list[History], trials: int | None, seed: int = 0) -> Effort:
    with tempfile.TemporaryDirectory() as out:
        runs = search_recorded(histories, Strategy(trials, seed=seed), Path(out), Progress())
    tried = [trial.kernel.kernel for run in runs for trial in run.searched.screened]
    return Effort(len(tried), len(set(tried)), [1 / run.shares[-1] for run in runs])


def compare_stopping(paths: Iterable[Path], seeds: int) -> None:
    print("| Recording | Problems | Budget | Trials a problem | Kernels | Mean loss | Worst |")
    print("|---|---|---|---|---|---|---|")
    for path in paths:
        histories = load_histories(path)
        for trials in (DEFAULT_TRIALS, None):
            runs = [effort(histories, trials, seed) for seed in range(seeds)]
            slowdowns = [slowdown for run in runs for slowdown in run.slowdowns]
            print(
                f"| {path.name.removesuffix(SUFFIX)} | {len(histories)} | {trials or 'default'} "
                f"| {sum(run.trials for run in runs) / len(slowdowns):.0f} "
                f"| {statistics.mean(run.kernels for run in runs):.0f} "
                f"| {statistics.geometric_mean(slowdowns) - 1:.2%} | {max(slowdowns) - 1:.1%} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="*", type=Path, metavar="RECORDING")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--rivals", action="store_true", help="also the other tuners")
    parser.add_argument("--stopping", action="store_true", help="judge the early stop instead")
    options = parser.parse_args()
    paths = options.recordings or sorted(RECORDINGS.glob(f"*{SUFFIX}"))
    if options.stopping:
        compare_stopping(paths, options.seeds)
        return
    kinds = defaultdict(list)
    for path in paths:
        for history in load_histories(path):
            kinds[history.problem.kind].append(history)

    rivals = {name: partial(replayed, name) for name in ("tpe", "random")}
    for name in rival_tuners.KERNEL_TUNER_STRATEGIES:
        rivals[f"Kernel Tuner {name}"] = partial(simulated, name)
    print(f"| Kind | Tuner | 16 trials | 32 trials | Trials to {GOAL:.0%} |\n|---|---|---|---|---|")
    for kind, histories in kinds.items():
        short, long = (
            curve(partial(replayed, "model"), histories, n, options.seeds) for n in (16, 32)
        )
        label = f"{kind}, {len(histories)} problems"
        print(f"| {label} | ours | {short[-1]:.1%} | {long[-1]:.1%} | {needed(long)} |", flush=True)
        for name, tuner in rivals.items() if options.rivals else ():
            shares = curve(tuner, histories, RIVAL_TRIALS, options.seeds)
            print(
                f"| | {name} | {shares[15]:.1%} | {shares[31]:.1%} | {needed(shares)} |", flush=True
            )
    if options.rivals:
        compare_heuristic(kinds["gemm"])


if __name__ == "__main__":
    main()
