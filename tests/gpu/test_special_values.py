"""Infinities, NaN and the largest numbers come out of every family as they come out of cuBLAS."""

import pytest
from harness import bench_for, open_kernels
from samples import sample_configs

from tiletune import Problem
from tiletune.runner.machine import find_machine
from tiletune.space.families import FAMILIES

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

PROBLEMS = [
    problem
    for dtype in ("f32", "cf32")
    for problem in (
        Problem.gemm(200, 264, 328, dtype=dtype),
        Problem.trmm(328, 264, dtype=dtype, alpha=-1),
        Problem.trmm(328, 264, dtype=dtype, fill="upper", diag="unit", layout="cr", conj=True),
        Problem.trmm(264, 328, dtype=dtype, side="right", layout="rc"),
        Problem.trmm(264, 328, dtype=dtype, side="right", fill="upper", layout="cr"),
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
        dense = b if problem.side == "left" else a.t()
        for index, value in enumerate(values):
            dense[70 * index + 5, 9 * index] = value
    return matrices(p.d, (1, p.m, p.n), "r", problem.dtype)[0]


def result(launch, bench, output):
    torch.cuda.synchronize()
    launch(0)
    bench.gpu.stream.synchronize()
    return output.clone()


@pytest.mark.parametrize(("family", "problem"), CASES, ids=str)
def test_nan_and_infinity_only_where_cublas_has_them(family, problem, kernels):
    if not kernels[family, problem]:
        pytest.skip(f"{family} has no kernel for {problem.dtype}")
    with bench_for(problem) as bench:
        launches = [bench.bind(kernel) for kernel in kernels[family, problem]]
        assert all(r.ok for r in bench.verify_fully(launches, [100.0] * len(launches)))
        output = plant(problem, bench.operands)
        theirs = result(next(iter(bench.baselines.values()))[0], bench, output)
        finite = theirs.isfinite()
        assert (~finite).sum() > 100
        for launch in launches:
            ours = result(launch, bench, output)
            assert not (ours.isnan() & ~theirs.isnan()).any()
            assert torch.allclose(ours[finite], theirs[finite], rtol=1e-3, atol=0.1)
            if not ours.is_complex():
                assert torch.equal(ours[theirs.isinf()], theirs[theirs.isinf()])
