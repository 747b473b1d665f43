"""Packed weights through a real bundle: eager, in a CUDA graph, compiled, and by a plan."""

from dataclasses import replace

import pytest

import tiletune
from tiletune import Problem

torch = pytest.importorskip("torch")

from layer_samples import assert_near  # noqa: E402
from packed_samples import PackedLayer, packed_call  # noqa: E402

pytestmark = pytest.mark.gpu

PROBLEMS = [
    Problem.gemm(16, 328, 512, bias=True, weight_format="int4g128"),
    Problem.gemm(16, 256, 192, dtype="f16", weight_format="uint4g64"),
    Problem.experts(32, 328, 2880, 4, weight_format="mxfp4"),
    Problem.moe(16, 256, 96, 4, 2, dtype="f16", weight_format="uint4g32"),
    Problem.moe(16, 288, 160, 4, 2, activation="swiglu_oai", bias=True, weight_format="mxfp4"),
]


@pytest.fixture(scope="module", params=PROBLEMS, ids=str)
def tuned(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    tiletune.tune(request.param, out=folder, trials=2, require_gpu=True)
    return request.param, tiletune.export_bundle(folder)


def call_of(table, problem):
    """A function, its arguments, and its result in f64."""
    torch.manual_seed(0)
    if problem.kind != "moe":
        return table.grouped_mm if problem.groups else table.linear, *packed_call(problem, "cuda")
    layer = PackedLayer(problem, "cuda")
    inputs = layer.inputs(problem.m)
    return lambda *given: layer(table, *given), inputs, layer.expected(*inputs)


@pytest.mark.parametrize("outcome", ["tiletune", "untuned"])
def test_calls_are_right_eager_captured_and_compiled(tuned, outcome):
    problem, table = replace(tuned[0], m=27), tiletune.load(tuned[1])
    if outcome == "untuned":
        problem = replace(problem, n=2 * problem.n)
    function, arguments, expected = call_of(table, problem)
    assert_near(function(*arguments), expected, 0.015)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = function(*arguments)
    graph.replay()
    assert_near(captured, expected, 0.015)
    torch.compiler.reset()
    assert_near(torch.compile(function, fullgraph=True)(*arguments), expected, 0.015)
    assert table.stats()[outcome] == sum(table.stats().values()) == 3


def test_a_plan_is_right(tuned):
    problem, plan = tuned[0], tiletune.load(tuned[1]).prepare(tuned[0])
    if problem.kind == "moe":
        layer = PackedLayer(problem, "cuda")
        x, *routing = layer.inputs(problem.m)
        arguments, expected = [x, *layer.weights, *routing], layer.expected(x, *routing)
        arguments += [each for name, each in layer.options.items() if name.endswith("_bias")]
    else:
        arguments, expected = packed_call(problem, "cuda")
    out = torch.empty_like(expected, dtype=arguments[0].dtype)
    workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    plan(*(each for each in arguments if each is not None), out=out, workspace=workspace)
    assert_near(out, expected, 0.015)
