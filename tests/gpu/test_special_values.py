"""Infinities, NaN and the largest numbers come out of every family as they come out of cuBLAS."""

import pytest
from harness import bench_for, open_kernels
from samples import sample_configs

from tiletune import Problem
from tiletune.runner.machine import find_machine
from tiletune.space.dtypes import DTYPES
from tiletune.space.families import FAMILIES

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

PROBLEMS = [
    make(dtype)
    for dtype in ("f32", "cf32")
    for make in (
        lambda dtype: Problem.gemm(200, 264, 328, dtype=dtype),
        lambda dtype: Problem.trmm(328, 264, dtype=dtype),
    )
]
CASES = [(f, p) for p in PROBLEMS for f in ("wgmma", "cutlass2x")]


@pytest.fixture(scope="module")
def kernels():
    target = find_machine().target
    sampled = {(f, p): sample_configs(FAMILIES[f], p, target, 2) for f, p in CASES}
    opened = iter(open_kernels([config for configs in sampled.values() for config in configs]))
    return {case: [next(opened) for _ in configs] for case, configs in sampled.items()}


def plant(problem, operands):
    """One value in each of some rows of A and columns of B, each at a k of its own."""
    from torch_views import matrices

    p, (left, right) = operands.products(0)[0], problem.factor_layouts
    a = matrices(p.a, (1, p.m, p.k), left, problem.dtype)[0]
    b = matrices(p.b, (1, p.k, p.n), right, problem.dtype)[0]
    limits = torch.finfo(torch.float32)
    values = (torch.inf, -torch.inf, torch.nan, limits.min, limits.max)
    if problem.kind == "gemm":
        b[7, :3] = torch.tensor([0, 1, 1e5])  # what the infinity below meets
        b[10, :3] = torch.tensor([0, 1, 1e5 + 63])  # and the lowest number
        for index, value in enumerate(values):
            a[30 * index, 7 + index] = value
    else:
        for index, value in enumerate(values):
            b[70 * index + 5, 9 * index] = value
    return matrices(p.d, (1, p.m, p.n), "r", problem.dtype)[0]


def classes(launch, bench, output):
    """0 for a finite real number, 1 and -1 for infinities, and 2 for NaN."""
    torch.cuda.synchronize()
    launch(0)
    bench.gpu.stream.synchronize()
    reals = torch.view_as_real(output) if output.is_complex() else output
    return torch.where(reals.isnan(), 2, reals.isinf() * reals.sign()).int()


@pytest.mark.parametrize(("family", "problem"), CASES, ids=str)
def test_nan_and_infinity_only_where_cublas_has_them(family, problem, kernels):
    if not kernels[family, problem]:
        pytest.skip(f"{family} has no kernel for {problem.dtype}")
    with bench_for(problem) as bench:
        launches = [bench.bind(kernel) for kernel in kernels[family, problem]]
        assert all(r.ok for r in bench.verify_fully(launches, [100.0] * len(launches)))
        output = plant(problem, bench.operands)
        theirs = classes(next(iter(bench.baselines.values()))[0], bench, output)
        assert (theirs != 0).sum() > 100 * DTYPES[problem.dtype].parts
        for launch in launches:
            ours = classes(launch, bench, output)
            differs = (ours != theirs) & (theirs != 2)  # a number is never worse than NaN
            assert not differs.any(), (ours[differs].unique(), differs.nonzero()[:9].tolist())
