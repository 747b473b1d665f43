"""Tuning whole models from an empty cache: the time, and how good and how steady the winners are.

python benchmarks/model_speed.py [MODEL...] [--only-time] [--out DIR]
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
        f"took {progress.sampler_s / progress.elapsed_s:.1%}",
        flush=True,
    )
    return dict(zip(problems, map(config_from_key, keys), strict=True))


def is_steady(ratio: float) -> bool:
    return max(ratio, 1 / ratio) <= 1 + STEADY


def ratios(ours: dict[Problem, Config], theirs: dict[Problem, Config]) -> list[float]:
    """Our time over theirs, in turns. Pairs that are far apart are printed."""
    found = []
    kernels = open_kernels([each[problem] for problem in theirs for each in (ours, theirs)])
    for index, problem in enumerate(theirs):
        with bench_for(problem) as bench:
            first, second = bench.compare(kernels[2 * index : 2 * index + 2]).finalists
        found.append(first.score_us / second.score_us)
        if not is_steady(found[-1]):
            print(f"  {problem}: {ours[problem].label} / {theirs[problem].label} = {found[-1]:.3f}")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama-3-8b", "qwen3-30b-a3b"])
    parser.add_argument("--only-time", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("tune-out/benchmark-models"))
    options = parser.parse_args()
    for model in options.models:
        with tempfile.TemporaryDirectory() as cache:
            os.environ[CACHE_VARIABLE] = cache
            problems = layers(model, TOKENS)
            first = winners(problems, Strategy(), options.out / model)
            if options.only_time:
                continue
            checked, longer = layers(model, CHECKED_TOKENS), Strategy(10 * DEFAULT_TRIALS, seed=2)
            slower = ratios(first, winners(checked, longer, options.out / f"{model}-long"))
            print(f"- {statistics.geometric_mean(slower) - 1:+.2%} against ten times the trials")
            other = winners(problems, Strategy(seed=1), options.out / f"{model}-seed1")
            steady = sum(map(is_steady, ratios(first, other)))
            print(f"- another seed is within {STEADY:.0%} on {steady} of {len(problems)} problems")


if __name__ == "__main__":
    main()
