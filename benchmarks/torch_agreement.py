"""Do a run's times and results hold up when PyTorch does the timing and the arithmetic?

python benchmarks/torch_agreement.py DIR...
"""

import statistics
import sys
from pathlib import Path

import pandas as pd
import torch
from harness import bench_for, open_kernels
from torch_views import outputs_and_expected

from tiletune import Problem
from tiletune.runner.bench import Bench
from tiletune.runner.launch import Kernel
from tiletune.space.families import config_from_key

ROUNDS = 9
GRAPH_US = 3000


def times_us(bench: Bench, kernel: Kernel) -> tuple[float, float]:
    """By our timer and by PyTorch's graphs and events, alternately, on the same buffers."""
    launch, cycle = bench.bind(kernel), bench.operands.placement.cycle
    count = cycle * max(1, round(GRAPH_US / min(bench.timer.screen(launch)) / cycle))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for turn in range(count):
            launch(turn, torch.cuda.current_stream().cuda_stream)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours += bench.timer.interleave([launch], rounds=3)[0]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
        for event in events:  # the first four replays match our timer's warm-up
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        theirs += [events[i].elapsed_time(events[i + 1]) * 1e3 / count for i in (4, 5, 6)]
    return statistics.median(ours), statistics.median(theirs)


def error_against_torch(problem: Problem, bench: Bench, kernel: Kernel) -> float:
    bench.bind(kernel)(0)
    bench.gpu.stream.synchronize()
    got, expected = outputs_and_expected(problem, bench.operands)
    return float((got - expected).norm() / expected.norm())


def main(*folders: str) -> None:
    print("| Problem | Table, us | Ours, us | PyTorch, us | Apart | Error | In the table |")
    print("|---|---|---|---|---|---|---|")
    for folder in folders:
        table = pd.read_parquet(Path(folder, "best.parquet"), dtype_backend="pyarrow")
        rows = table.to_dict("records")
        kernels = open_kernels([config_from_key(row["config"]) for row in rows])
        for row, kernel in zip(rows, kernels, strict=True):
            problem = Problem.from_row(row)
            with bench_for(problem) as bench:
                ours, theirs = times_us(bench, kernel)
                error = error_against_torch(problem, bench, kernel)
            print(
                f"| {problem} | {row['time_us']:.1f} | {ours:.1f} | {theirs:.1f} "
                f"| {ours / theirs - 1:+.2%} | {error:.2e} | {row['error']:.2e} |"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
