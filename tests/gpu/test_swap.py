"""`table.swap` with real kernels: stored layouts, fused layers, graphs, copies and saving."""

import copy
import gc
import io

import pytest

import tiletune
from tiletune import Problem

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from safetensors.torch import load_model, save_model  # noqa: E402
from tiny_models import CAUSAL_MODELS, tiny_model  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:table.swap took")]

DEVICE = "cuda"
# The calls have 21 tokens. That is not a tuned m, so none goes to cuBLAS for being faster there.
PROBLEMS = [
    Problem.gemm(16, 512, 256),
    Problem.gemm(16, 768, 256, layout="rr", bias=True),
    Problem.experts(64, 512, 256, 8, layout="rr"),
    Problem.experts(64, 256, 256, 8, layout="rr"),
]
HEADS = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"intermediate_size": 256, "num_local_experts": 8, "num_experts_per_tok": 2}
LATENT = {"hidden_size": 256, "q_lora_rank": 384, "kv_lora_rank": 112}
QKV = "q_proj k_proj v_proj"
# The sizes, the layers that are taken, and the launches in each decoder layer.
MODELS = {
    "llama": (HEADS | {"intermediate_size": 256}, f"{QKV} gate_proj up_proj", 2),
    "deepseek_v3": (LATENT, "q_a_proj kv_a_proj_with_mqa", 1),
    "falcon": ({"hidden_size": 256, "ffn_hidden_size": 512}, "dense_h_to_4h", 1),
    "gpt2": ({"n_embd": 256}, "c_attn", 1),
    "gpt_oss": (HEADS | EXPERTS, "experts", 2),
    "llama4_text": (HEADS | EXPERTS, f"{QKV} feed_forward experts gate_proj up_proj", 4),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swap")
    tiletune.tune(PROBLEMS, out=folder, trials=2, require_gpu=True)
    return tiletune.export_bundle(folder)


@pytest.fixture
def table(bundle):
    return tiletune.load(bundle)


def model_of(kind):
    if kind not in CAUSAL_MODELS:
        pytest.skip(f"this Transformers has no {kind}")
    return tiny_model(kind, torch.bfloat16, **MODELS[kind][0]).to(DEVICE)


def tokens():
    return torch.arange(3, 24, device=DEVICE).view(3, 7)


@torch.no_grad()
def logits(model):
    return model(tokens(), use_cache=False).logits


def kernel_calls(table, work):
    """Returns the work's result and its launches. Nothing may have gone to PyTorch."""
    before, result = table.stats(), work()
    calls = {outcome: count - before[outcome] for outcome, count in table.stats().items()}
    assert calls["tiletune"] == sum(calls.values()), calls
    return result, calls["tiletune"]


def assert_close(found, expected):
    """By the median token, since a near tie in a router sends a few tokens to other experts."""
    assert found.isfinite().all()
    errors = (found.double() - expected).norm(dim=-1) / expected.double().norm(dim=-1)
    assert errors.median() < 3e-2


@pytest.mark.parametrize("kind", MODELS)
def test_each_kind_of_layer_runs_our_kernels(table, kind):
    model, (_, names, launches) = model_of(kind), MODELS[kind]
    stock = logits(model)
    taken = table.swap(model)
    assert {name.rpartition(".")[2] for name in taken} == set(names.split()), taken.left_alone
    found, count = kernel_calls(table, lambda: logits(model))
    assert count == model.config.num_hidden_layers * launches
    assert_close(found, stock)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "llama4_text"])
@torch.no_grad()
def test_a_captured_block_follows_its_input(table, kind):
    layer = model_of(kind).model.layers[0]
    block = layer.feed_forward if kind == "llama4_text" else layer.mlp
    stock, x = copy.deepcopy(block), torch.randn(3, 7, 256, device=DEVICE, dtype=torch.bfloat16)
    table.swap(block)
    block(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found, count = kernel_calls(table, lambda: block(x))
    assert count
    x.normal_()
    graph.replay()
    expected = stock(x)
    assert_close(*((found, expected) if kind == "llama" else (found[0], expected[0])))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gpt2"])
def test_no_second_copy_of_the_weights_is_kept(table, kind):
    def allocated_after_a_step():
        logits(model)
        gc.collect()
        return torch.cuda.memory_allocated()

    model = model_of(kind)
    table.swap(warm := copy.deepcopy(model))  # lets cuBLAS allocate its workspaces
    logits(warm)
    before = allocated_after_a_step()
    table.swap(model)
    assert allocated_after_a_step() - before < 2**17  # half of the smallest swapped weight


def test_a_swapped_model_is_copied_saved_and_trained(table, tmp_path):
    model = model_of("llama")
    stock = logits(model)
    with torch.inference_mode():
        table.swap(model)
    twin = copy.deepcopy(model)
    save_model(model, tmp_path / "model.safetensors")
    load_model(twin, tmp_path / "model.safetensors")
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each, launches in ((model, 4), (twin, 4), (loaded, 0)):
        found, count = kernel_calls(table, lambda each=each: logits(each))
        assert count == launches
        assert_close(found, stock)
    model(tokens(), labels=tokens(), use_cache=False).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_subclasses_of_parameter_reach_a_kernel_and_tangents_do_not(table):
    class Weight(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs or {})

    x, tangent = torch.randn(2, 21, 256, device=DEVICE, dtype=torch.bfloat16)
    weight = torch.randn(512, 256, device=DEVICE, dtype=torch.bfloat16)
    found, count = kernel_calls(table, lambda: table.linear(x, Weight(weight, False)))
    assert count == 1
    assert_close(found, x @ weight.T)
    assert_close(torch.vmap(lambda row: table.linear(row, weight))(x), x @ weight.T)
    with forward_ad.dual_level():
        dual = table.linear(forward_ad.make_dual(x, tangent), weight)
        assert_close(forward_ad.unpack_dual(dual).tangent, tangent @ weight.T)
    assert table.stats()["unsuitable"] == 2
