"""Our Hopper kernels against their peers: tune each suite, then time the winners afresh.

python benchmarks/hopper.py [SUITE...] [--inductor] [--arch ARCH] [--out DIR]

It needs PyTorch; the block suites also sgl-deep-gemm, the moe suites vllm, and the 4-bit suites
vllm and humming-kernels.
Prints Markdown, and leaves the figures in DIR/hopper.json for `chart.py`.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from harness import bench_for, gpu, open_kernels
from rivals import inductor, rivals
from suites import SUITES

import tiletune
from tiletune import Problem
from tiletune.codegen.artifact import Artifact
from tiletune.codegen.cache import Cache
from tiletune.runner.bench import Bench
from tiletune.runner.launch import Kernel
from tiletune.space.config import Config
from tiletune.space.families import config_from_key
from tiletune.space.workload import reaches_power_cap, traffic_bytes

# What an H100 SXM reaches: a plain copy, and cuBLAS on 8192^3. f32 is three tf32 products at half
# the bf16 rate, and f64 is the nominal peak.
BYTES_PER_US = 3.0e6
TFLOPS = {"bf16": 798, "e4m3": 1495, "f32": 133, "f64": 67}
REPEATS = 50  # alone, and as many beside another kernel
REST_S = 0.5  # after which the clock is back from the power cap

Figures = dict[str, Any]


def floor_us(problem: Problem) -> float:
    return max(problem.flops / TFLOPS[problem.dtype] / 1e6, traffic_bytes(problem) / BYTES_PER_US)


def compile_peers(problem: Problem) -> None:
    """Peers compile a kernel on its first call, and keep it on disk."""
    with closing(Bench(gpu(), problem)) as bench:
        rivals(bench)


def measure(problem: Problem, winner: Config, kernel: Kernel, with_inductor: bool) -> Figures:
    with bench_for(problem) as bench:
        ours = bench.bind(kernel)
        checked = bench.verify(ours)
        assert checked.ok, checked
        others = rivals(bench)
        if with_inductor and problem.groups == 128 and problem.m <= 8192 and not problem.scales:
            others["Inductor"] = inductor(bench)
        times = map(statistics.median, bench.timer.interleave([ours, *others.values()], rounds=9))
        time_us, other_us = next(times), dict(zip(others, times, strict=True))
        if problem.weight_format:
            other_us["the best of them"] = min(other_us.values())
        speedups = {name: us / time_us for name, us in other_us.items()}
        if "torch.mm" in others and reaches_power_cap(problem):
            time.sleep(REST_S)
            mine, theirs = map(statistics.median, bench.timer.bursts([ours, others["torch.mm"]]))
            speedups["torch.mm, in bursts"] = theirs / mine
        return {
            "problem": str(problem).split()[1] + (f" / {problem.groups}" if problem.groups else ""),
            "winner": winner.label,
            "time_us": time_us,
            "floor_share": floor_us(problem) / time_us,
            "speedups": speedups,
            "error": checked.error,
            "vendor_error": min((r.error or 0 for _, r in bench.baselines.values()), default=None),
            "repeats_exactly": bench.verify_fully([ours], [time_us], REPEATS)[0].ok,
        }


def report(suite: str, rows: list[Figures]) -> None:
    speedups = defaultdict(list)
    for row in rows:
        for name, speedup in row["speedups"].items():
            speedups[name].append(speedup)
    print(f"\n### {suite}\n")
    print("| Problem | Winner | us | Of floor |", " | ".join(speedups), "|")
    print("|---" * (4 + len(speedups)) + "|")
    for row in rows:
        cells = [f"{row['speedups'][n]:.2f}" if n in row["speedups"] else "" for n in speedups]
        label = row["winner"].partition("_")[2].replace("_", " ")
        shown = [row["problem"], label, f"{row['time_us']:.1f}", f"{row['floor_share']:.2f}"]
        print("|", " | ".join(shown + cells), "|")
    print()
    for name, values in speedups.items():
        print(f"- {name}: mean {statistics.geometric_mean(values):.3f}, lowest {min(values):.3f}")
    exact = sum(row["repeats_exactly"] for row in rows)
    print(f"- {exact} of {len(rows)} repeat bit for bit")
    if ratios := [row["error"] / row["vendor_error"] for row in rows if row["vendor_error"]]:
        print(f"- error at most {max(ratios):.2f} times cuBLAS's", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--inductor", action="store_true", help="also run Inductor's autotuner")
    parser.add_argument("--arch", default="sm90", help="sm80 tunes under that target's limits")
    parser.add_argument("--out", type=Path, default=Path("tune-out/benchmark-hopper"))
    options = parser.parse_args()

    figures = {}
    chosen = (problem for suite in options.suites or SUITES for problem in SUITES[suite])
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        slow = [p for p in chosen if p.kind == "moe" or p.scales == "block" or p.weight_format]
        list(pool.map(compile_peers, slow))
    for suite in options.suites or SUITES:
        problems = SUITES[suite]
        out = options.out / suite
        result = tiletune.tune(problems, arch=options.arch, out=out, require_gpu=True)
        winners = [config_from_key(key) for key in result.best["config"]]
        each = zip(problems, winners, open_kernels(winners), strict=True)
        figures[suite] = [measure(*one, options.inductor) for one in each]
        report(suite, figures[suite])
        built = map(Cache().find, result.trials["kernel_hash"].unique())
        builds_s = [each.build_s for each in built if isinstance(each, Artifact)]
        print(f"- median of {len(builds_s)} builds: {statistics.median(builds_s):.2f} s")
        (options.out / "hopper.json").write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
