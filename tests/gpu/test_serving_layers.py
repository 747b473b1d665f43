"""Block scales, mixed scales and whole expert layers, from a bundle, in PyTorch and in C."""

import subprocess
from dataclasses import replace

import pytest
from moe_example import compile_moe_example

import tiletune
from tiletune import Problem
from tiletune.runner.machine import find_machine

torch = pytest.importorskip("torch")

from layer_samples import (  # noqa: E402
    Layer,
    assert_near,
    multiply,
    other_order,
    output_of,
    product_call,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:table.swap took")]

DEVICE = "cuda"
BLOCK = {"dtype": "e4m3", "scales": "block"}
PRODUCTS = [
    Problem.gemm(32, 320, 512, **BLOCK),
    Problem.experts(32, 320, 400, 4, out_dtype="f16", **BLOCK),
    Problem.gemm(32, 320, 256, dtype="e4m3", scales="row_tensor", out_dtype="f16", bias=True),
    Problem.experts(32, 320, 256, 4, dtype="e4m3", scales="tensor_row"),
]
LAYERS = [
    Problem.moe(16, 256, 128, 8, 2),
    Problem.moe(16, 400, 160, 5, 3, activation="gelu_tanh", **BLOCK),
    Problem.moe(16, 256, 96, 4, 2, dtype="e4m3", activation="swiglu_oai", bias=True),
]
ROWS = 27  # no tuned m, so no call goes to cuBLAS for being faster there


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    if find_machine().device.capability != 90:
        pytest.skip("needs an sm90 GPU")
    folder = tmp_path_factory.mktemp("layers")
    tiletune.tune([*PRODUCTS, *LAYERS], out=folder, trials=2, require_gpu=True)
    return tiletune.export_bundle(folder)


@pytest.fixture
def table(bundle):
    torch.manual_seed(0)
    return tiletune.load(bundle)


def outcomes(table):
    return {name for name, count in table.stats().items() if count}


def limit(problem):
    """An fp8 layer quantizes twice, and the reference does not."""
    return 0.1 if problem.scales else 0.015


def captured(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.parametrize("outcome", ["tiletune", "untuned"])
@pytest.mark.parametrize("problem", PRODUCTS, ids=str)
def test_scaled_products_are_right(table, problem, outcome):
    problem = replace(problem, m=ROWS, n=problem.n + 16 * (outcome == "untuned"))
    arguments, x, expected = product_call(problem, DEVICE)
    assert_near(found := multiply(table, problem, arguments), expected, 6e-3)
    assert found.dtype == output_of(problem)
    if problem.scales == "block":
        arguments[2:4] = other_order(arguments[2]), arguments[3].contiguous()
        assert_near(multiply(table, problem, arguments), expected, 6e-3)
        arguments[0], arguments[2] = x.to(output_of(problem)), None
        graph, found = captured(lambda: multiply(table, problem, arguments))
        graph.replay()
        assert_near(found, expected, 0.05)
    assert outcomes(table) == {outcome}


@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_a_layer_is_right_at_any_count_of_tokens(table, problem):
    layer = Layer(problem, DEVICE)
    for tokens in (0, 1, 16, ROWS):
        x, ids, shares = layer.inputs(tokens)
        shares = shares.bfloat16().float()
        found = layer(table, x, ids, shares)
        assert_near(found, layer.expected(x, ids, shares), limit(problem))
        wide = x.repeat(1, 2)[:, : problem.k]
        assert layer(table, wide, ids.int(), shares.bfloat16()).equal(found)
        assert layer(table, x, ids, shares, out=x) is x
        assert x.equal(found)
    assert outcomes(table) == {"tiletune"}


@pytest.mark.parametrize("outcome", ["tiletune", "untuned"])
@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_a_captured_layer_follows_the_routing(table, problem, outcome):
    layer = Layer(replace(problem, n=problem.n + 32 * (outcome == "untuned")), DEVICE)
    x, ids, shares = layer.inputs(ROWS)
    graph, found = captured(lambda: layer(table, x, ids, shares))
    for routing in (layer.inputs(ROWS)[1], torch.ones_like(ids), torch.full_like(ids, -1)):
        ids.copy_(routing)
        graph.replay()
        assert_near(found, layer.expected(x, ids, shares), limit(problem))
    assert outcomes(table) == {outcome}


def test_a_compiled_function_runs_the_kernels(table):
    layer = Layer(LAYERS[0], DEVICE)
    (_, b, _, scale_b, _), _, _ = product_call(PRODUCTS[0], DEVICE)

    def model(x, ids, shares):
        y = table.moe(x, *layer.weights, ids, shares)
        return table.scaled_mm(y.repeat(1, 2), b, None, scale_b)

    inputs = layer.inputs(ROWS)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert compiled(*inputs).equal(model(*inputs))
    assert table.stats() == {"tiletune": 4, "vendor": 0, "untuned": 0, "unsuitable": 0}


@torch.no_grad()
def test_a_swap_runs_expert_layers_whole(table):
    pytest.importorskip("transformers")
    from tiny_models import tiny_config, tiny_model

    sizes = {"hidden_size": 256, "moe_intermediate_size": 128}
    counts = {"num_experts", "num_local_experts"} & tiny_config("qwen3_moe").to_dict().keys()
    sizes |= dict.fromkeys(counts, 8)
    model = tiny_model("qwen3_moe", torch.bfloat16, **sizes).to(DEVICE)
    experts = model.model.layers[0].mlp.experts
    assert experts.down_proj.shape == (8, 256, 128)
    x, _, shares = Layer(LAYERS[0], DEVICE).inputs(ROWS)
    inputs = x, torch.rand(ROWS, 8, device=DEVICE).topk(2).indices, shares.bfloat16()
    stock = experts(*inputs)
    assert "model.layers.0.mlp.experts" in table.swap(model)
    assert_near(experts(*inputs), stock, 0.015)
    assert table.stats() == {"tiletune": 1, "vendor": 0, "untuned": 0, "unsuitable": 0}


def test_a_c_program_runs_a_layer(bundle, tmp_path):
    command = [compile_moe_example(bundle, tmp_path), bundle, str(ROWS), "128", "256", "8", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert f"all {ROWS * 256} results are right" in done.stdout, done.stderr
