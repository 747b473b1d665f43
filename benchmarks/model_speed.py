"""Tunes whole models from an empty cache, and reports the time and the quality of the winners.

python benchmarks/model_speed.py [MODEL...] [--quick | --only-time] [--out DIR]

After the timed default run, its winners are timed alternately with those of a run with 800
trials, and with those of another seed. With --quick, only with those of a run of 80 trials.
"""

import argparse
import os
import statistics
import tempfile
from pathlib import Path

from harness import bench_for, open_kernels
from suites import DENSE_LAYERS, EXPERT_LAYERS

from tiletune import Problem
from tiletune.codegen.cache import CACHE_VARIABLE
from tiletune.space.config import Config
from tiletune.space.families import config_from_key
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.strategy import DEFAULT_TRIALS, Strategy
from tiletune.studies.tuning.run import Request, run

TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
CHECKED_TOKENS = (16, 1024)
STEADY = 0.02


def layers(model: str, tokens: tuple[int, ...]) -> list[Problem]:
    if model == "llama-3-8b":
        return [Problem.gemm(m, n, k) for n, k in DENSE_LAYERS for m in tokens]
    attention = [Problem.gemm(m, n, k) for n, k in ((5120, 2048), (2048, 4096)) for m in tokens]
    return attention + [
        Problem.experts(m * top_k, n, k, experts)
        for experts, top_k, n, k in EXPERT_LAYERS[:2]
        for m in tokens
    ]


def winners(problems: list[Problem], strategy: Strategy, out: Path) -> dict[Problem, Config]:
    progress = Progress()
    request = Request(tuple(problems), out=out, strategy=strategy, require_gpu=True)
    keys = run(request, progress).best["config"].to_pylist()
    print(
        f"{out.name}: {len(problems)} problems, {progress.trials_done} trials and "
        f"{progress.builds().built} builds in {progress.elapsed_s:.0f} s, of which the sampler "
        f"took {progress.sampler_s:.1f} s and the trials {progress.trials_cost_s:.1f} s",
        flush=True,
    )
    return dict(zip(problems, map(config_from_key, keys), strict=True))


def is_steady(ratio: float) -> bool:
    return max(ratio, 1 / ratio) <= 1 + STEADY


def ratios(ours: dict[Problem, Config], theirs: dict[Problem, Config]) -> list[float]:
    """Return our time over theirs for each problem, timed alternately. Print those far apart."""
    found = []
    kernels = open_kernels([each[problem] for problem in theirs for each in (ours, theirs)])
    for index, problem in enumerate(theirs):
        if ours[problem] == theirs[problem]:
            found.append(1.0)
            continue
        with bench_for(problem) as bench:
            first, second = bench.compare(kernels[2 * index : 2 * index + 2]).finalists
        found.append(first.score_us / second.score_us)
        if not is_steady(found[-1]):
            print(f"  {problem}: {ours[problem].label} / {theirs[problem].label} = {found[-1]:.3f}")
    return found


def compare_with_fixed_trials(first: dict[Problem, Config], out: Path) -> None:
    slower = ratios(first, winners(list(first), Strategy(DEFAULT_TRIALS), out))
    print(
        f"- {statistics.geometric_mean(slower) - 1:+.2%} against {DEFAULT_TRIALS} trials each; "
        f"{sum(ratio > 1.01 for ratio in slower)} of {len(slower)} are over 1% slower, the worst "
        f"{max(slower) - 1:+.1%}, and {sum(ratio < 0.99 for ratio in slower)} are over 1% faster"
    )


def compare_with_long_run_and_seed(model: str, first: dict[Problem, Config], out: Path) -> None:
    checked, longer = layers(model, CHECKED_TOKENS), Strategy(10 * DEFAULT_TRIALS, seed=2)
    slower = ratios(first, winners(checked, longer, out / f"{model}-long"))
    print(f"- {statistics.geometric_mean(slower) - 1:+.2%} against {longer.trials} trials each")
    other = winners(list(first), Strategy(seed=1), out / f"{model}-seed1")
    steady = sum(map(is_steady, ratios(first, other)))
    print(f"- another seed is within {STEADY:.0%} on {steady} of {len(first)} problems")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama-3-8b", "qwen3-30b-a3b"])
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--quick", action="store_true", help="compare with 80 trials alone")
    modes.add_argument("--only-time", action="store_true", help="compare with nothing")
    parser.add_argument("--out", type=Path, help="keep the runs in this new folder")
    options = parser.parse_args()
    for model in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ[CACHE_VARIABLE] = str(Path(scratch, "cache"))
            out = options.out or Path(scratch)
            if (out / model).exists():
                parser.error(f"{out / model} would be resumed, not timed; give another --out")
            first = winners(layers(model, TOKENS), Strategy(), out / model)
            if options.quick:
                compare_with_fixed_trials(first, out / f"{model}-{DEFAULT_TRIALS}")
            elif not options.only_time:
                compare_with_long_run_and_seed(model, first, out)


if __name__ == "__main__":
    main()
