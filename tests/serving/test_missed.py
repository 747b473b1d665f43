"""The problems that had no kernel, with kernels that run on the CPU."""

import json

import pytest

from tiletune import Problem, limits
from tiletune.inputs.reading import read_problems
from tiletune.serving.missed import Misses

torch = pytest.importorskip("torch")

from cpu_layers import layer_table  # noqa: E402
from layer_samples import Layer, multiply, product_call  # noqa: E402

TUNED = Problem.gemm(4, 8, 16, dtype="f32")


@pytest.fixture
def table(monkeypatch):
    return layer_table(monkeypatch, [TUNED])


def counted(problems):
    return [(problem, problem.weight) for problem in problems]


def noted(problems):
    misses = Misses()
    for problem in problems:
        misses.counter(problem).calls += 1
    return misses.problems()


def test_only_calls_that_tuning_would_help_are_listed(table):
    x, weight = torch.randn(100, 16), torch.randn(24, 16)
    table.linear(x, weight[:8])
    table.linear(x, weight.clone().requires_grad_())
    assert table.missed() == []
    table.linear(x[:3], weight, weight[:, 0])
    for _ in range(3):
        table.linear(x, weight)
    assert counted(table.missed()) == [
        (Problem.gemm(100, 24, 16, dtype="f32"), 3),
        (Problem.gemm(3, 24, 16, dtype="f32", bias=True), 1),
    ]
    assert table.stats() == {"tiletune": 1, "vendor": 0, "untuned": 4, "unsuitable": 1}


def test_shapes_reads_the_list_back_from_a_file(table, tmp_path):
    block = Problem.experts(20, 144, 256, 3, dtype="e4m3", scales="block", out_dtype="f16")
    multiply(table, block, product_call(block, "cpu")[0])
    layer = Layer(Problem.moe(5, 32, 16, 4, 2, activation="gelu", bias=True), "cpu")
    for tokens in (5, 5, 0):
        layer(table, *layer.inputs(tokens))
    table.trmm(torch.randn(6, 6), torch.randn(6, 4).mT, side="right", trans=True, alpha=3)
    prepared = Problem.gemm(7, 8, 32, dtype="e4m3", scales="tensor_row", fast_accum=True, beta=1)
    assert table.prepare(prepared) is None
    trmm = Problem.trmm(4, 6, side="right", trans=True, layout="rcc")
    assert counted(table.missed()) == [(layer.problem, 2), (block, 1), (trmm, 1), (prepared, 1)]

    file = tmp_path / "missed.json"
    file.write_text(json.dumps([problem.to_row() for problem in table.missed()]))
    reading = read_problems([file])
    assert (counted(reading.problems), reading.skipped) == (counted(table.missed()), [])


def test_every_count_of_tokens_makes_a_short_list():
    sizes = [*range(1, 600), *range(600, 9000, 37)]
    found = noted(Problem.gemm(m, 64, 64) for m in sizes)
    assert sorted(each.m for each in found) == [*range(1, 17), *(2**n for n in range(5, 14))]
    assert sum(each.weight for each in found) == len(sizes)


def test_a_bucket_is_no_more_aligned_than_its_calls():
    found = noted(Problem.gemm(m, 64, 64, layout="cr") for m in (67, 69, 68, 76, 72, 80))
    assert [each.m for each in found] == [65, 68, 64]
    found = noted(Problem.trmm(m, n) for m, n in ((240, 258), (260, 250)))
    assert counted(found) == [(Problem.trmm(256, 258), 2)]


def test_the_list_is_bounded_and_says_when_it_is_cut(monkeypatch):
    monkeypatch.setattr(limits, "PROBLEMS", 3)
    with pytest.warns(UserWarning, match="2 calls are left out"):
        found = noted(Problem.gemm(1, n, 8) for n in (1, 2, 3, 4, 5, 3))
    assert [(each.n, each.weight) for each in found] == [(3, 2), (1, 1), (2, 1)]
