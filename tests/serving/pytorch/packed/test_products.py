"""Packed weights in a table's calls: with kernels that run on the CPU, and without a kernel."""

from dataclasses import replace

import pytest

from tiletune import Problem, TiletuneError
from tiletune.space.weight_formats import PACKED_LAYOUT

torch = pytest.importorskip("torch")

from cpu_bundle import launches  # noqa: E402
from cpu_layers import layer_table  # noqa: E402
from layer_samples import assert_near, other_order  # noqa: E402
from packed_samples import PackedLayer, packed_call, packed_weights  # noqa: E402

from tiletune.serving.pytorch import plan_tensors  # noqa: E402

PRODUCTS = [
    Problem.gemm(6, 24, 256, weight_format="int4g128"),
    Problem.gemm(1, 16, 64, dtype="f16", bias=True, weight_format="uint4g64"),
    Problem.gemm(6, 8, 2880, bias=True, weight_format="mxfp4"),
    Problem.experts(9, 24, 96, 3, weight_format="uint4g32"),
    Problem.experts(9, 16, 64, 1, dtype="f16", weight_format="mxfp4"),
]
LAYERS = [
    Problem.moe(5, 128, 64, 4, 2, weight_format="int4g64"),
    Problem.moe(5, 96, 32, 3, 2, dtype="f16", activation="gelu", weight_format="uint4g32"),
    Problem.moe(5, 96, 160, 4, 2, activation="swiglu_oai", bias=True, weight_format="mxfp4"),
]


@pytest.fixture(params=["tiletune", "untuned"])
def outcome(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def table(monkeypatch, outcome):
    return layer_table(monkeypatch, None if outcome == "tiletune" else [])


@pytest.fixture
def prepare(monkeypatch):
    """Makes plans that take tensors on the CPU for the GPU's."""
    describe = plan_tensors.describe

    def on_the_gpu(name, tensor):
        address, form = describe(name, tensor)
        return address, form._replace(device="cuda:0")

    monkeypatch.setattr(plan_tensors, "describe", on_the_gpu)
    return layer_table(monkeypatch).prepare


def outcomes(table):
    return {name for name, count in table.stats().items() if count}


def shifted(x):
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)


@pytest.mark.parametrize("problem", PRODUCTS, ids=str)
def test_a_product_is_right_however_its_activations_lie(table, outcome, problem):
    (x, *rest), expected = packed_call(problem, "cpu")
    operator = table.grouped_mm if problem.groups else table.linear
    for rows in (x, x.repeat(1, 2)[:, : problem.k], other_order(x), shifted(x)):
        assert_near(found := operator(rows, *rest), expected, 5e-3)
        assert found.dtype == x.dtype
    assert outcomes(table) == {outcome}
    assert {*launches(table), *table.missed()} == {problem}


def test_a_linear_layer_keeps_the_leading_dimensions(table):
    (x, weights, _), expected = packed_call(PRODUCTS[0], "cpu")
    assert_near(table.linear(x.view(2, 3, -1), weights), expected.view(2, 3, -1), 5e-3)
    assert_near(table.linear(x[0], weights), expected[0], 5e-3)
    assert table.linear(x[:0], weights).shape == (0, 24)


def test_formats_whose_tensors_are_alike_are_told_apart(monkeypatch):
    table, x = layer_table(monkeypatch), torch.randn(4, 64).bfloat16()
    for format in ("int4g32", "uint4g32", "mxfp4", "int4g32"):
        weights, values = packed_weights((8, 64), format)
        assert_near(table.linear(x, weights), x.double() @ values.mT, 5e-3)


@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_a_layer_is_right(table, outcome, problem):
    layer = PackedLayer(problem, "cpu")
    x, ids, shares = layer.inputs(problem.m)
    expected = layer.expected(x, ids, shares)
    for rows in (x, other_order(x), shifted(x)):
        assert_near(layer(table, rows, ids, shares), expected, 0.015)
    assert layer(table, x, ids, shares, out=x) is x
    assert_near(x, expected, 0.015)
    assert layer(table, *layer.inputs(0)).shape == (0, problem.k)
    assert outcomes(table) == {outcome}
    assert {*launches(table), *table.missed()} == {problem}


def test_what_no_kernel_takes_is_widened(table):
    (x, weights, bias), expected = packed_call(PRODUCTS[2], "cpu")
    assert_near(table.linear(x.float(), weights, bias), expected, 1e-5)
    strided = replace(weights, words=other_order(weights.words))
    assert_near(table.linear(x, strided, bias), expected, 5e-3)
    weights, values = packed_weights((8, 2880), "int4g32")
    table.linear(x.requires_grad_(), weights).sum().backward()
    assert_near(x.grad, values.sum(0).expand_as(x), 5e-3)
    assert outcomes(table) == {"unsuitable"}


def test_the_fallback_for_graphs_reads_nothing_on_the_host(monkeypatch):
    table, layer = layer_table(monkeypatch, []), PackedLayer(LAYERS[2], "cpu")
    inputs = layer.inputs(5)
    with monkeypatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        for name in ("tolist", "item", "__bool__"):
            patch.setattr(torch.Tensor, name, None)
        found = layer(table, *inputs)
    assert_near(found, layer.expected(*inputs), 0.015)


@pytest.mark.slow
def test_a_compiled_graph_makes_the_same_calls(table, outcome):
    layer = PackedLayer(LAYERS[1], "cpu")
    dense, stack = (packed_weights(s, "int4g32", torch.half)[0] for s in ((64, 96), (2, 8, 64)))

    def model(x, ids, shares, dense, offsets):
        return table.grouped_mm(table.linear(layer(table, x, ids, shares), dense), stack, offsets)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        arguments = *layer.inputs(tokens), dense, torch.tensor([2, tokens], dtype=torch.int32)
        assert compiled(*arguments).equal(model(*arguments))
    assert table.stats()[outcome] == sum(table.stats().values()) == 12


@pytest.mark.parametrize("problem", PRODUCTS, ids=str)
def test_a_plan_takes_packed_weights(prepare, problem):
    arguments, expected = packed_call(problem, "cpu")
    out = torch.empty_like(expected, dtype=arguments[0].dtype)
    given = [each for each in arguments if each is not None]
    assert_near(prepare(problem)(*given, out=out), expected, 5e-3)


@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_a_layers_plan_takes_packed_weights(prepare, problem):
    layer = PackedLayer(problem, "cpu")
    x, *routing = layer.inputs(problem.m)
    biases = {name: each for name, each in layer.options.items() if name != "activation"}
    found = prepare(problem)(x, *layer.weights, *routing, **biases, out=torch.empty_like(x))
    assert_near(found, layer.expected(x, *routing), 0.015)


def test_a_plan_refuses_other_weights(prepare):
    problem = PRODUCTS[0]
    (x, weights, _), expected = packed_call(problem, "cpu")
    for asked, given, complaint in (
        (problem, weights.words, "b is not packed"),
        (problem, packed_weights((24, 256), "int4g64")[0], "b is int4g64"),
        (problem, packed_weights((24, 256), "int4g128", torch.half)[0], r"b.scales is .* f16"),
        (problem, replace(weights, scales=other_order(weights.scales)), "must be contiguous"),
        (problem, replace(weights, layout=PACKED_LAYOUT + 1), "pack them again"),
        (replace(problem, weight_format=None), weights, "weight_format='int4g128'"),
    ):
        with pytest.raises(TiletuneError, match=complaint):
            prepare(asked)(x, given, out=expected.bfloat16())


def test_calls_that_do_not_fit_the_weights_are_refused(table):
    (x, one, _), _ = packed_call(PRODUCTS[0], "cpu")
    (rows, stack, offsets), _ = packed_call(PRODUCTS[3], "cpu")
    layer = PackedLayer(LAYERS[0], "cpu")
    (w13, w2), (hidden, *routing) = layer.weights, layer.inputs(5)
    other = packed_weights(w2.shape, "int4g32")[0]
    for call, complaint in (
        (lambda: table.linear(x[:, :128], one), "256 in a row"),
        (lambda: table.linear(x.half(), one), "packed with torch.bfloat16 scales"),
        (lambda: table.linear(x.to("meta"), one), "on meta and on cpu"),
        (lambda: table.linear(x.tolist(), one), "is a list"),
        (lambda: table.linear(x, one, x[0]), r"must be \[24\]"),
        (lambda: table.linear(rows, stack), "are a stack"),
        (lambda: table.linear(x, replace(one, scales=one.scales[:1])), "are no packed"),
        (lambda: table.linear(x, replace(one, layout=0)), "packed in layout 0"),
        (lambda: table.grouped_mm(x, one, offsets), r"stack \[experts, n, k\]"),
        (lambda: table.grouped_mm(rows, stack, offsets[:2]), "each of 3 experts"),
        (lambda: table.grouped_mm(rows, stack, None), "offsets is missing"),
        (lambda: table.grouped_mm(rows, replace(stack, layout=0), offsets), "packed in layout 0"),
        (lambda: table.moe(hidden, w13, layer.values[1], *routing), "only one of w13 and w2"),
        (lambda: table.moe(hidden, w13, other, *routing), "give both one format"),
        (lambda: table.moe(hidden, w2, w13, *routing), r"2 \* width"),
        (lambda: table.moe(hidden.half(), w13, w2, *routing), "give both one type"),
        (lambda: table.moe(hidden, w13, w2, *routing, w2_scale=x), "hold their scales"),
        (lambda: table.moe(hidden, w13, replace(w2, layout=0), *routing), "packed in layout 0"),
    ):
        with pytest.raises(TiletuneError, match=complaint):
            call()
    assert not launches(table)
