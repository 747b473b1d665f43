"""How few trials find the best recorded kernel, for our sampler and others. It needs no GPU.

python benchmarks/search_quality.py [RECORDING...] [--seeds N] [--rivals]

Each problem is searched alone, with nothing learned from the others.
"""

import argparse
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import rival_tuners
from record import RECORDINGS
from rival_tuners import Scores

from tiletune.space.config import Config
from tiletune.space.families import config_from_key
from tiletune.studies.records import History
from tiletune.studies.replay.rebuild import search_recorded
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.strategy import Strategy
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
    """After each trial, the mean share of the best. A tuner that stops early keeps what it has."""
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
    """It is given the best recorded launch and stages of each answer, at no cost in trials."""
    print("\n| Dense problem | Family | Of NVIDIA's 16 answers, recorded | Their best |")
    print("|---|---|---|---|")
    for history in histories:
        scores, best = scores_of(history), history.ranked[0]
        answers = rival_tuners.nvidia_heuristic(history.problem, scores, 16)
        times_us = [scores[config] for rows in answers for config in rows if scores[config]]
        share = f"{best.result.score_us / min(times_us):.1%}" if times_us else ""
        print(f"| {history.problem} | {best.kernel.family} | {sum(map(bool, answers))} | {share} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="*", type=Path, metavar="RECORDING")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--rivals", action="store_true", help="also the other tuners")
    options = parser.parse_args()
    kinds = defaultdict(list)
    for path in options.recordings or sorted(RECORDINGS.glob(f"*{SUFFIX}")):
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
