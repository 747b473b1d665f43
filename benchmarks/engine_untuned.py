"""A model's bundle at values of m that it was not tuned for, against a bundle tuned for them."""

import statistics
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from engine_models import OUT, capture, model_bundle, replay_us, tune
from suites import DENSE_LAYERS, EXPERT_LAYERS

import tiletune
from tiletune import Problem, Table
from tiletune.space.workload import routings

ROTATED_BYTES = 200e6  # of weights, so that none stay in the L2

UNTUNED = {
    "llama-3-8b": [
        Problem.gemm(m, *DENSE_LAYERS[place % 4])
        for place, m in enumerate(
            (3, 7, 12, 24, 37, 50, 72, 100, 150, 200, 256, 333, 448, 600, 768, 900)
        )
    ],
    "qwen3-30b-a3b": [
        Problem.experts(8 * tokens, *EXPERT_LAYERS[place % 2][2:], 128)
        for place, tokens in enumerate((5, 48, 220, 640))
    ],
}


def operands(problem: Problem) -> list[tuple[torch.Tensor, ...]]:
    """The arguments of several calls, which cover the routings and outgrow the L2."""
    normal = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    m, n, k = problem.m, problem.n, problem.k
    if not problem.has_experts:
        return [(normal(m, k), normal(n, k)) for _ in range(int(ROTATED_BYTES / (2 * n * k)) + 2)]
    ends = (list(accumulate(rows for rows, _, _ in sizes)) for sizes in routings(problem))
    return [
        (normal(m, k), normal(problem.groups, n, k).mT, torch.tensor(each).int().cuda())
        for each in ends
    ]


def calls(table: Table, sets: list[tuple[torch.Tensor, ...]]) -> list[torch.Tensor]:
    return [(table.linear if len(each) == 2 else table.grouped_mm)(*each) for each in sets]


def exact(
    x: torch.Tensor, weights: torch.Tensor, offsets: torch.Tensor | None = None
) -> torch.Tensor:
    if offsets is None:
        return x.float() @ weights.float().t()
    parts = x.float().tensor_split(offsets.tolist())
    return torch.cat([part @ w.float() for part, w in zip(parts, weights, strict=False)])


def reference_bundle() -> Path:
    """Tuned for the very sizes, unless it is there already."""
    run = OUT / "untuned"
    if not (run / "bundle").exists():
        tiletune.tune([p for each in UNTUNED.values() for p in each], out=run, require_gpu=True)
        tune("export", run, "--format", "bundle")
    return run / "bundle"


def main() -> None:
    tables = {name: tiletune.load(model_bundle(name)) for name in UNTUNED}
    tuned, ratios = tiletune.load(reference_bundle()), []
    for name, problems in UNTUNED.items():
        for problem in problems:
            sets = operands(problem)
            graph, results = capture(partial(calls, tables[name], sets))
            rival, _ = capture(partial(calls, tuned, sets))
            times = replay_us({"untuned": graph, "tuned": rival})
            ratios.append(times["untuned"] / times["tuned"])
            right = exact(*sets[0])
            error = ((results[0] - right).norm() / right.norm()).item()
            assert error < 2**-8, f"{problem} has the error {error}"
            print(
                f"{problem!s:50} {times['untuned'] / len(sets):7.1f} us, "
                f"{ratios[-1]:.3f} of the tuned time, error {error:.4f}"
            )
        print(f"calls {tables[name].stats()}")
    print(f"mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
