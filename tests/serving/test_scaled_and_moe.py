"""Scaled products and `table.moe`: with kernels that run on the CPU, and without a kernel."""

import pytest

from tiletune import Problem, TiletuneError

torch = pytest.importorskip("torch")

from cpu_bundle import launches  # noqa: E402
from cpu_layers import layer_table  # noqa: E402
from layer_samples import (  # noqa: E402
    Layer,
    assert_near,
    multiply,
    other_order,
    output_of,
    product_call,
)

BLOCK = {"dtype": "e4m3", "scales": "block"}
PRODUCTS = [
    Problem.gemm(5, 144, 272, **BLOCK),
    Problem.gemm(1, 16, 144, bias=True, out_dtype="f16", **BLOCK),
    Problem.experts(9, 144, 272, 3, **BLOCK),
    *(
        Problem(kind, 9, 32, 48, groups=groups, dtype="e4m3", scales=scales, out_dtype="f16")
        for scales in ("tensor", "row", "row_tensor", "tensor_row")
        for kind, groups in (("gemm", None), ("grouped", 3))
    ),
]
LAYERS = [
    Problem.moe(5, 48, 16, 4, 2),
    Problem.moe(5, 48, 16, 1, 3, dtype="f16", activation="gelu"),
    Problem.moe(5, 272, 160, 3, 2, activation="gelu_tanh", **BLOCK),
    Problem.moe(5, 48, 16, 4, 2, dtype="e4m3", activation="swiglu_oai", bias=True),
    Problem.moe(1, 48, 16, 4, 2, dtype="e4m3", scales="row_tensor", out_dtype="f16"),
]


@pytest.fixture(params=["tiletune", "untuned"])
def outcome(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def table(monkeypatch, outcome):
    return layer_table(monkeypatch, None if outcome == "tiletune" else [])


def outcomes(table):
    return {name for name, count in table.stats().items() if count}


@pytest.mark.parametrize("problem", PRODUCTS, ids=str)
def test_scales_are_told_by_their_shapes(table, outcome, problem):
    arguments, _, expected = product_call(problem, "cpu")
    assert_near(found := multiply(table, problem, arguments), expected, 5e-3)
    assert found.dtype == output_of(problem)
    assert outcomes(table) == {outcome}
    assert set(launches(table)) <= {problem}


@pytest.mark.parametrize("problem", PRODUCTS[:3], ids=str)
def test_block_scales_have_any_strides_and_activations_need_none(table, outcome, problem):
    arguments, x, expected = product_call(problem, "cpu")
    arguments[2:4] = other_order(arguments[2]), arguments[3].contiguous()
    assert_near(multiply(table, problem, arguments), expected, 5e-3)
    arguments[0], arguments[2] = x.to(output_of(problem)), None
    assert_near(multiply(table, problem, arguments), expected, 0.05)
    assert outcomes(table) == {outcome}


def test_only_16_bit_activations_go_without_a_scale(table):
    (a, b, _, scale_b, _), x, _ = product_call(PRODUCTS[0], "cpu")
    for activations, scale in ((a, scale_b), (x.bfloat16(), scale_b[:1, :1])):
        with pytest.raises(TiletuneError, match="only a bf16 or f16 matrix is quantized"):
            table.scaled_mm(activations, b, None, scale)


@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_a_layer_is_right_however_its_inputs_lie(table, outcome, problem):
    layer = Layer(problem, "cpu")
    x, ids, shares = layer.inputs(problem.m)
    shares = shares.bfloat16().float()
    expected = layer.expected(x, ids, shares)
    shifted = torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)
    for inputs in (
        (x, ids, shares),
        (x.repeat(1, 2)[:, : problem.k], ids.int(), shares.bfloat16()),
        (other_order(x), other_order(ids), other_order(shares).double()),
        (shifted, ids, shares),
    ):
        assert_near(found := layer(table, *inputs), expected, 0.015)
        assert found.dtype == x.dtype
    for name in {"w13_scale", "w2_scale", "w13_bias"} & layer.options.keys():
        given = layer.options[name]
        layer.options[name] = other_order(given) if given.dim() == 3 else given.double()
    for out in (other_order(torch.empty_like(x)), torch.empty_like(x), x):
        assert layer(table, x, ids, shares, out=out) is out
        assert_near(out, expected, 0.015)
    assert layer(table, *layer.inputs(0)).shape == (0, problem.k)
    assert outcomes(table) == {outcome}
    assert set(launches(table)) <= {problem}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda c: {"x": c["x"][None]}, r"\[tokens, hidden\]"),
        (lambda c: {"w13": c["w13"].mT}, r"2 \* width"),
        (lambda c: {"w2": c["w2"].half()}, "must be x's"),
        (lambda c: {"w2": c["w2"].to(torch.float8_e4m3fn)}, "w2_scale is missing"),
        (lambda c: {"w13_scale": torch.ones(4)}, "is for fp8"),
        (lambda c: {"topk_ids": c["topk_ids"].float()}, "int32 or int64"),
        (lambda c: {"topk_ids": [[0, 1]]}, "topk_ids is a list"),
        (lambda c: {"topk_weights": c["topk_weights"][:, :1]}, "topk_weights is"),
        (lambda c: {"w2_bias": torch.ones(4, 48)}, "only one of"),
        (lambda c: {"activation": "relu"}, "unknown activation"),
        (lambda c: {"out": c["x"].float()}, "like x"),
    ],
)
def test_what_is_no_layer_is_refused(monkeypatch, change, complaint):
    layer = Layer(LAYERS[0], "cpu")
    names = ("w13", "w2", "x", "topk_ids", "topk_weights")
    call = dict(zip(names, (*layer.weights, *layer.inputs(5)), strict=True))
    with pytest.raises(TiletuneError, match=complaint):
        layer_table(monkeypatch).moe(**call | change(call))


def test_gradients_flow_through_a_layer(table):
    layer = Layer(LAYERS[0], "cpu")
    x, ids, shares = layer.inputs(5)
    x.requires_grad_()
    results = layer(table, x, ids, shares), layer.expected(x, ids, shares)
    assert_near(*(torch.autograd.grad(each.sum(), x)[0] for each in results), 0.02)
    assert outcomes(table) == {"unsuitable"}


def test_the_fallback_for_graphs_reads_no_routing_on_the_host(monkeypatch):
    table, layer = layer_table(monkeypatch, []), Layer(LAYERS[3], "cpu")
    inputs = layer.inputs(5)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    assert_near(layer(table, *inputs), layer.expected(*inputs), 0.015)


@pytest.mark.slow
def test_a_compiled_graph_launches_the_kernels(monkeypatch):
    table, layer = layer_table(monkeypatch), Layer(LAYERS[2], "cpu")
    (_, b, _, scale_b, _), _, _ = product_call(PRODUCTS[0], "cpu")

    def model(x, ids, shares):
        table.moe(x, *layer.weights, ids, shares, out=x, **layer.options)
        return table.scaled_mm(x.half(), b, None, scale_b, out_dtype=torch.float16)

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        x, *routing = layer.inputs(tokens)
        other = x.clone()
        assert compiled(x, *routing).equal(model(other, *routing))
        assert x.equal(other)
    assert table.stats() == {"tiletune": 8, "vendor": 0, "untuned": 0, "unsuitable": 0}
