"""The operators and the swap on a CPU, where every call ends in PyTorch's own operator."""

import copy

import pytest
from made_up_runs import FEW_WGMMA, made_up_run

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.export.bundle import export_bundle

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.compiler,
    pytest.mark.filterwarnings("ignore:.*was timed on", "ignore:table.swap took"),
]

WIDTHS = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
WIDTHS |= {"intermediate_size": 96, "vocab_size": 104, "num_hidden_layers": 1}
EXPERTS = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    problems = [Problem.gemm(8, n, k) for n, k in ((128, 64), (192, 64), (64, 96))]
    problems += [Problem.experts(16, 64, k, 4) for k in (64, 32)]
    made_up_run(folder, problems, "sm90", FEW_WGMMA, trials=1, hashed=True)
    export_bundle(folder)
    return folder / "bundle"


@pytest.fixture
def table(bundle):
    return tiletune.load(bundle)


def model_of(kind, **more):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **WIDTHS, **more)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def test_gradients_flow_through_pytorchs_operator(table):
    x, weight = torch.ones(8, 64, requires_grad=True), torch.ones(128, 64)
    table.linear(x, weight).sum().backward()
    assert x.grad.eq(128).all()
    assert table.stats() == {"tiletune": 0, "vendor": 0, "untuned": 0, "unsuitable": 1}


def test_trmm_means_what_it_does_in_blas(table):
    a, b = torch.randn(5, 5, dtype=torch.complex64), torch.randn(3, 5, dtype=torch.complex64)
    options = {"side": "right", "fill": "upper", "diag": "unit", "trans": True, "conj": True}
    result = table.trmm(a, b, alpha=2, **options)
    torch.testing.assert_close(result, 2 * b @ (a.triu(1) + torch.eye(5)).mH)
    with pytest.raises(TiletuneError, match="fit on its left"):
        table.trmm(a, b)
    with pytest.raises(TiletuneError, match="unknown fill 'low'"):
        table.trmm(a, a, fill="low")


def test_a_compiled_graph_holds_the_operators(table):
    def layer(x, weight, weights, offsets):
        y = table.grouped_mm(table.linear(x, weight).flatten(0, 1), weights, offsets)
        return table.trmm(weight, y, side="right")

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    targets, offsets = [], torch.tensor([3, 8], dtype=torch.int32)
    tensors = [torch.randn(shape).bfloat16() for shape in ((2, 4, 64), (64, 64), (2, 64, 64))]
    result = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)(*tensors, offsets)
    assert result.equal(layer(*tensors, offsets))
    assert {"tiletune.linear", "tiletune.grouped_mm", "tiletune.trmm"} <= set(targets)


@pytest.mark.parametrize(
    ("kind", "more", "swapped"),
    [
        ("llama", {}, {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"}),
        ("qwen3_moe", EXPERTS, {"q_proj", "k_proj", "v_proj", "experts"}),
    ],
)
@torch.no_grad()
def test_a_swap_changes_the_tuned_layers_and_not_the_results(table, kind, more, swapped):
    model, tokens = model_of(kind, **more), torch.arange(10).view(2, 5)
    stock, state = model(tokens).logits, copy.deepcopy(model.state_dict())
    assert {name.rpartition(".")[2] for name in table.swap(model)} == swapped
    assert table.swap(model) == []
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(model(tokens).logits, stock)
    assert table.stats()["unsuitable"] == 3  # products, since siblings share one
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for run in (compiled, copy.deepcopy(model)):
        torch.testing.assert_close(run(tokens, use_cache=False).logits, stock)


@torch.no_grad()
def test_joined_layers_follow_their_parameters(table):
    models, tokens = [model_of("llama"), model_of("llama")], torch.arange(5)[None]
    table.swap(models[0])
    for model in models:
        model.model.layers[0].self_attn.v_proj.weight.mul_(3)
        model.model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(torch.ones(96, 64).bfloat16())
    torch.testing.assert_close(*(model(tokens).logits for model in models))


@torch.no_grad()
def test_rows_for_another_ranks_experts_add_nothing(table):
    model = model_of("qwen3_moe", **EXPERTS)
    model.set_experts_implementation("eager")  # the others need to be told of other ranks
    experts = model.model.layers[0].mlp.experts
    call = torch.randn(3, 64).bfloat16(), torch.tensor([[4, 1], [4, 4], [0, 3]]), torch.ones(3, 2)
    stock = experts(*call)
    assert "model.layers.0.mlp.experts" in table.swap(model)
    torch.testing.assert_close(experts(*call), stock)
