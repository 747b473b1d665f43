"""The worked examples of docs/check.md, to the end: built, run and verified."""

import json
from pathlib import Path

import pytest
from harness import bench_for, open_kernels

from tiletune import Problem
from tiletune.runner.device import find_device
from tiletune.space.families import parse_config
from tiletune.space.pasted import read_pasted
from tiletune.space.verdict import check_keys

pytestmark = pytest.mark.gpu

EXAMPLES = Path(__file__).parents[2] / "examples/check"


def mended(name, **changes):
    """The example's kernel, with the fix that `tune check` offers."""
    if find_device().capability < 80:
        pytest.skip("the example needs sm80")
    (reading,), _ = read_pasted((EXAMPLES / name).read_text())
    keys = reading.keys | changes
    return parse_config(keys | (check_keys(keys).fix or {}))[0]


def assert_right_in_column_major(configs, problem):
    """The runner has only row-major outputs, and a column-major one is the transposed product."""
    with bench_for(problem) as bench:
        for kernel in open_kernels(configs):
            result = bench.verify(bench.bind(Transposing(kernel, bench)))
            assert result.ok, result


class Transposing:
    """Calls a kernel for column-major matrices as its user would, on the runner's operands."""

    def __init__(self, kernel, bench):
        self.kernel, self.table = kernel, None
        self.workspace_bytes = kernel.workspace_bytes
        if bench.problem.sizes:
            self.table = bench.operands.arguments(0).products
            products = b"".join(bytes(self.turned(p)) for p in bench.operands.products(0))
            bench.gpu.stream.upload(self.table, products)

    @staticmethod
    def turned(p):
        return type(p)(p.n, p.m, p.k, p.b, p.a, p.c, p.d, p.ldb, p.lda, p.ldc, p.ldd)

    def launch(self, arguments, stream):
        call = type(arguments).from_buffer_copy(arguments)
        call.product = self.turned(call.product)
        self.kernel.launch(call, stream)


def tuned(tune, words):
    done = tune("run", *words.split(), "--trials", "6", "--json", gpu=True)
    assert done.returncode == 0, done.stderr
    row = json.loads(done.stdout)
    assert row["measured"]
    return row


def test_the_fixed_grouped_simt_kernel_is_right():
    config = mended("grouped_simt.cu")
    assert (config.instruction, config.stages, config.layout_c) == ((1, 1, 1), 4, "col")
    problem = Problem.grouped([(131, 67, 259), (33, 200, 17)], dtype="f64", layout="ccc")
    assert_right_in_column_major([config], problem)


def test_grouped_f64_is_tuned_for_sm70(tune):
    row = tuned(tune, "--problem grouped --arch sm70 --dtype f64 --shape 256x264x520 --groups 8")
    assert (row["op_class"], row["arch_tag"]) == ("simt", "sm70")
    assert row["error"] < 1e-14


def test_the_f16_kernel_is_right_under_both_tags():
    configs = [mended("sm90_tag.cu", arch=tag) for tag in ("sm80", "sm90")]
    assert [config.arch_tag for config in configs] == ["sm80", "sm90"]
    problem = Problem.gemm(328, 264, 1096, dtype="f16", layout="ccc", beta=0.5)
    assert_right_in_column_major(configs, problem)


def test_a_wmma_gemm_is_tuned_with_alpha_and_beta(tune):
    words = "--problem gemm --op-class wmma --dtype f16 --shape 328x264x1096 --alpha 2 --beta 0.5"
    row = tuned(tune, words)
    assert (row["op_class"], row["alpha"], row["beta"]) == ("wmma", 2, 0.5)
    assert row["error"] < 2**-11
    assert row["baseline"] == "cublasLtMatmul"
