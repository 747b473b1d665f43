"""Tuned `cutlass2x` grouped kernels against CUTLASS's default configuration, at 16 and 128 tokens.

python benchmarks/grouped_sm80.py [OUT]
"""

import statistics
import sys

from harness import bench_for, open_kernels
from suites import grouped_suite

import tiletune
from tiletune.space.families import config_from_key, parse_config

# The configuration of CUTLASS's grouped GEMM example, with the grid that its device API picks.
DEFAULT = {"tile": "128x128x32", "warp": "64x64x32", "instruction": "16x8x16", "stages": 4}


def main(out: str = "tune-out/benchmark-grouped-sm80") -> None:
    problems = grouped_suite(tokens=(16, 128))
    best = tiletune.tune(problems, arch="sm80", family="cutlass2x", out=out, require_gpu=True).best
    default, _ = parse_config({"problem": "grouped", "arch": "sm80", "dtype": "bf16", **DEFAULT})
    winners = [config_from_key(key) for key in best["config"]]
    *kernels, default_kernel = open_kernels([*winners, default])

    print("| Experts | n, k | Tokens | Winner | us | Default, us | Speed-up | Over cuBLAS |")
    print("|---|---|---|---|---|---|---|---|")
    speedups = []
    for problem, winner, kernel in zip(problems, winners, kernels, strict=True):
        with bench_for(problem) as bench:
            comparison = bench.compare([kernel, default_kernel])
        assert comparison.baseline is not None
        ours, theirs = (result.time_us for result in comparison.finalists)
        speedups.append(theirs / ours)
        print(
            f"| {problem.groups} | {problem.n}, {problem.k} | {str(problem.name).split()[0]} "
            f"| {winner.label} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.3f} "
            f"| {comparison.baseline.time_us / ours:.2f} |"
        )
    mean = statistics.geometric_mean(speedups)
    print(f"\nOn {best['device'][0]}: geometric mean {mean:.3f}, lowest {min(speedups):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
