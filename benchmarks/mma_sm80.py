"""`mma`'s winners against `cutlass2x`'s, on the grouped bf16 suite under sm80's limits.

python benchmarks/mma_sm80.py [OUT]
"""

import statistics
import sys

from harness import bench_for, open_kernels
from suites import grouped_suite

import tiletune
from tiletune.space.families import config_from_key


def main(out: str = "tune-out/benchmark-mma-sm80") -> None:
    problems, winners = grouped_suite(), []
    for family in ("mma", "cutlass2x"):
        result = tiletune.tune(
            problems, arch="sm80", family=family, out=f"{out}/{family}", require_gpu=True
        )
        winners.append(list(map(config_from_key, result.best["config"])))

    print("| Problem | Winner | us | `cutlass2x`, us | Speed-up |\n|---|---|---|---|---|")
    speedups = []
    for problem, *pair in zip(problems, *winners, strict=True):
        kernels = open_kernels(pair)
        with bench_for(problem) as bench:
            ours, theirs = (each.time_us for each in bench.compare(kernels).finalists)
        speedups.append(theirs / ours)
        print(f"| {problem} | {pair[0].label} | {ours:.1f} | {theirs:.1f} | {speedups[-1]:.3f} |")
    print(f"\nGeometric mean {statistics.geometric_mean(speedups):.3f}, lowest {min(speedups):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
