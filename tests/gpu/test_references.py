"""The runner's references, with no kernel of ours in between, against PyTorch's products."""

import itertools

import pytest
from harness import bench_for

from tiletune import Problem
from tiletune.space.dtypes import DTYPES

pytestmark = pytest.mark.gpu


def problems():
    for dtype, layout in itertools.product(("s8", "cf32", "cf64"), ("rc", "rr", "cr", "ccc")):
        yield Problem.gemm(132, 68, 260, dtype=dtype, layout=layout, alpha=-2, beta=3)
    for dtype in ("s8", "cf32", "cf64", "f16"):
        yield Problem.gemm(33, 41, 71, dtype=dtype, batch=3, bias=True)
        yield Problem.experts(200, 72, 144, 5, dtype=dtype)
        yield Problem.grouped([(31, 17, 5), (0, 8, 8), (64, 129, 257)], dtype=dtype, beta=-1)
    yield Problem.experts(200, 80, 144, 5, dtype="e4m3")
    yield Problem.gemm(77, 80, 144, dtype="e5m2", scales="tensor")
    choices = {
        "side": ("left", "right"),
        "fill": ("lower", "upper"),
        "trans": (False, True),
        "conj": (False, True),
        "layout": ("rr", "ccc", "rc"),
    }
    for number, values in enumerate(itertools.product(*choices.values())):
        options = dict(zip(choices, values, strict=True))
        dtype, diag = ("cf32", "cf64")[number % 2], ("unit", "nonunit")[number % 5 > 1]
        yield Problem.trmm(131, 100, dtype=dtype, diag=diag, alpha=1.5, **options)


@pytest.mark.parametrize("problem", list(problems()), ids=str)
def test_the_reference_is_pytorchs_product(problem):
    pytest.importorskip("torch")
    from torch_views import matrices, outputs_and_expected

    dtype, by_columns = DTYPES[problem.dtype], len(problem.layout) == 3
    with bench_for(problem) as bench:
        bench.gpu.stream.synchronize()
        _, expected = outputs_and_expected(problem, bench.operands)
        wholes = [whole for whole in bench.operands.placement.wholes if whole.m]
        sizes = [problem.batch * whole.m * whole.n for whole in wholes]
        for whole, theirs in zip(wholes, expected.split(sizes), strict=True):
            address = bench.verifier.references[0] + 8 * dtype.parts * whole.d
            shape = (problem.batch, whole.m, whole.n)
            ours = matrices(address, shape, "r", "cf64" if dtype.is_complex else "f64")
            ours = (ours.mT if by_columns else ours).flatten()
            assert theirs.norm() > 0
            assert (ours - theirs).norm() <= (0 if dtype.is_integer else 1e-14) * theirs.norm()
        if (dtype.is_complex and not problem.bias) or (dtype.is_integer and problem.has_experts):
            assert bench.baselines, "cuBLAS must agree with it too"


def test_one_integer_that_is_off_by_one_is_wrong():
    problem = Problem.gemm(132, 68, 260, dtype="s8")
    with bench_for(problem) as bench:
        routine, _ = next(iter(bench.baselines.values()))
        assert bench.verify(routine).error == 0
        stream, at = bench.gpu.stream, bench.operands.products(0)[0].d
        lowest_byte = stream.download(at, 1)[0]

        def flipped(turn):
            routine(turn)
            stream.set_bytes(at, lowest_byte ^ 1, 1)

        assert bench.verify(flipped).message.startswith("1 of 8,976 outputs are wrong")
