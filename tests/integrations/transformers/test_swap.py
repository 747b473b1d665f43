"""`table.swap`, with kernels that run on the CPU from the arguments of a real launch."""

import copy
import gc
import inspect
import io
import warnings
import weakref
from dataclasses import replace

import pytest

from tiletune import Problem, TiletuneError
from tiletune.inputs.reading import Choices, read_problems

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from cpu_bundle import cpu_table, launches  # noqa: E402
from cpu_layers import layer_table  # noqa: E402
from safetensors.torch import load_model, save_model  # noqa: E402
from tiny_models import tiny_model  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:table.swap took")

TOKENS = torch.arange(3, 13).view(2, 5)


def gemm(n, k, **options):
    return Problem.gemm(10, n, k, **{"dtype": "f32", **options})


def experts(m, n, k, **options):
    return Problem.experts(m, n, k, 4, **{"dtype": "f32", **options})


@pytest.fixture
def table(monkeypatch):
    return cpu_table(monkeypatch)


@torch.no_grad()
def logits(model):
    return model(TOKENS, use_cache=False).logits


def launched_by(table, model):
    launches(table).clear()
    logits(model)
    return list(launches(table))


def assert_close(found, expected, limit=1e-5):
    assert (found.double() - expected).norm() <= limit * expected.double().norm()


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
@pytest.mark.parametrize(
    ("kind", "tuned", "names"),
    [
        (
            "gpt_oss",
            [experts(20, 192, 64, layout="rr"), experts(20, 64, 96, layout="rr")],
            "experts",
        ),
        (
            "llama4_text",
            [experts(10, 192, 64, layout="rr"), experts(10, 64, 96, layout="rr")],
            "feed_forward experts",
        ),
        ("qwen3_moe", [experts(20, 80, 64), experts(20, 64, 40)], "experts"),
        ("gpt2", [gemm(192, 64, layout="rr", bias=True)], "c_attn"),
        ("falcon", [gemm(96, 64)], "query_key_value dense_h_to_4h"),
        ("deepseek_v3", [gemm(48 + 24 + 16, 64)], "q_a_proj kv_a_proj_with_mqa"),
        ("bert", [gemm(192, 64, bias=True)], "query key value"),
        ("whisper", [gemm(192, 64, bias=True)], "q_proj k_proj v_proj"),  # k has no bias
        ("qwen2", [gemm(192, 64, bias=True)], "q_proj k_proj v_proj"),
    ],
)
@pytest.mark.slow
def test_weights_are_served_in_the_layout_that_they_have(monkeypatch, kind, tuned, names, dtype):
    tuned = [replace(problem, dtype=dtype) for problem in tuned]
    types = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
    table, model = cpu_table(monkeypatch, tuned), tiny_model(kind, types[dtype])
    stock, state = logits(model), copy.deepcopy(model.state_dict())
    with warnings.catch_warnings(action="error"):
        taken = table.swap(model)
    assert {name.rpartition(".")[2] for name in taken} == set(names.split())
    assert set(launched_by(table, model)) == set(tuned)
    assert_close(logits(model), stock, 4 * max(torch.finfo(types[dtype]).eps, 1e-6))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with warnings.catch_warnings(action="error"):
        assert table.swap(model) == []


@pytest.mark.parametrize(
    "kind",
    ["llama", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text", "gpt2", "falcon", "moshi"],
)
def test_everything_that_is_tuned_for_a_model_is_run(monkeypatch, tmp_path, kind):
    model = tiny_model(kind, torch.bfloat16)
    (tmp_path / "config.json").write_text(model.config.to_json_string(use_diff=False))
    tuned = read_problems([tmp_path], Choices(tokens=(TOKENS.numel(),))).problems
    table = layer_table(monkeypatch, tuned)
    with warnings.catch_warnings(action="error"):
        table.swap(model)
    whole = kind in ("qwen3_moe", "deepseek_v3")  # the others store their experts as [k,n]
    unused = "grouped" if whole else "moe"
    assert set(launched_by(table, model)) == {each for each in tuned if each.kind != unused}


def test_latent_attention_has_q_a_first_and_never_joins_a_full_q(table):
    model, plain = tiny_model("deepseek_v3"), tiny_model("deepseek_v3", q_lora_rank=None)
    table.swap(model)
    table.swap(plain)
    attention = model.model.layers[0].self_attn
    q_a, kv_a = attention.q_a_proj.weight, attention.kv_a_proj_with_mqa.weight
    assert kv_a.data_ptr() == q_a.data_ptr() + q_a.nbytes
    assert launched_by(table, plain)[:2] == [gemm(128, 64), gemm(40, 64)]


@torch.no_grad()
def test_llama_4s_experts_are_served_when_they_are_called_directly(table):
    model = tiny_model("llama4_text")
    stock, seen = logits(model), []
    table.swap(model)
    model.model.layers[0].feed_forward.experts.register_forward_hook(lambda *_: seen.append(1))
    assert experts(4 * 10, 192, 64, layout="rr") in launched_by(table, model)
    assert seen == [1]
    assert_close(logits(model), stock)


@torch.no_grad()
def test_experts_take_keywords(table):
    module = tiny_model("gpt_oss").model.layers[0].mlp.experts
    x, chosen, shares = torch.randn(2, 64), torch.tensor([[3, 1], [0, 3]]), torch.rand(2, 2)
    stock = module(x, chosen, shares)
    table.swap(module)
    assert_close(module(x, routing_weights=shares, router_indices=chosen), stock)
    assert len(launches(table)) == 2


def test_what_was_tuned_but_not_taken_is_named(monkeypatch):
    tuned = [experts(20, 192, 64, name="experts.gate_up"), experts(20, 64, 96), gemm(136, 64)]
    table = cpu_table(monkeypatch, [*tuned, replace(tuned[0], m=64), gemm(8, 8, name="stray")])
    with pytest.warns(UserWarning, match="Tuned but not taken") as caught:
        taken = table.swap(tiny_model("gpt_oss"))
    assert taken == ["lm_head"]
    assert [(problem.n, problem.k) for problem in taken.unused] == [(192, 64), (64, 96), (8, 8)]
    assert list(taken.left_alone) == [f"model.layers.{i}.mlp.experts" for i in range(2)]
    message = str(caught[-1].message)
    assert "model.layers.*.mlp.experts (2 modules): it needs grouped 64x192x64 f32 rr" in message
    assert "stray (gemm 10x8x8 f32 rc): no swapped module" in message
    assert caught[-1].filename == __file__


class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 1.01


class Capped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-50, 50)


class Dropped(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5, self.training)


class ScaledByOnes(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.scale = nn.Parameter(torch.ones(self.out_features))

    def forward(self, x):
        return super().forward(x) * self.scale


class ZerosSoFar(Scaled):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


class Failing(nn.Linear):
    def forward(self, x, mask):
        return super().forward(x) * mask


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cls", [Scaled, Capped, Dropped, ScaledByOnes, ZerosSoFar, Failing])
def test_a_layer_that_computes_something_else_is_left_alone(table, cls, dtype):
    model, calls = nn.Sequential(cls(64, 64), nn.Linear(64, 64)).to(dtype).eval(), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    generator, state = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    taken = table.swap(model)
    assert taken == ["1"]
    assert "own forward" in taken.left_alone["0"]
    assert torch.get_rng_state().equal(generator)
    assert not (calls or model[0].training or any(table.stats().values()))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_experts_with_a_step_that_no_flag_announces_are_left_alone(table):
    model = tiny_model("qwen3_moe", torch.bfloat16)
    odd = model.model.layers[1].mlp.experts

    class Normed(type(odd)):
        def forward(self, *arguments):
            return nn.functional.normalize(super().forward(*arguments))

    odd.__class__ = Normed
    taken = table.swap(model)
    assert "model.layers.0.mlp.experts" in taken
    assert list(taken.left_alone) == ["model.layers.1.mlp.experts"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["qwen2", "whisper", "gpt_oss", "llama4_text", "gpt2"])
@pytest.mark.slow
def test_a_swapped_model_is_saved_copied_and_trained(table, kind, mode, tmp_path):
    model, stock = tiny_model(kind), tiny_model(kind)
    with mode():
        table.swap(model)
        expected = launched_by(table, model)

    twin = copy.deepcopy(model)
    assert launched_by(table, twin) == expected
    for parameter in twin.parameters():
        parameter.data.zero_()
    assert not logits(twin).any()

    save_model(model, tmp_path / "model.safetensors")
    load_model(twin, tmp_path / "model.safetensors")
    assert launched_by(table, twin) == expected
    model.save_pretrained(tmp_path / "pretrained")
    torch.save(model, file := io.BytesIO())
    assert b"tiletune" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert launched_by(table, loaded) == []
    for each in (model, twin, loaded, type(model).from_pretrained(tmp_path / "pretrained")):
        assert_close(logits(each), logits(stock))
    table.swap(loaded)
    assert launched_by(table, loaded) == expected

    for each in (model, stock):
        each(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, stock)))


@torch.inference_mode()
def test_a_model_that_was_made_in_inference_mode_is_swapped_and_copied(table):
    model = tiny_model("llama")
    stock = logits(model)
    table.swap(model)
    assert_close(logits(model), stock)
    assert launched_by(table, copy.deepcopy(model)) == launched_by(table, model)


@torch.no_grad()
@pytest.mark.slow
def test_tangents_and_batches_pass_through_a_swapped_model(table):
    mlp, stock = (tiny_model("llama").model.layers[0].mlp for _ in range(2))
    table.swap(mlp)
    x, tangent = torch.randn(2, 3, 5, 64)
    assert_close(torch.vmap(mlp)(x), stock(x))
    assert_close(*(torch.func.jvp(each, (x,), (tangent,))[1] for each in (mlp, stock)))
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        assert_close(*(forward_ad.unpack_dual(each(dual)).tangent for each in (mlp, stock)))
    assert not launches(table)


@pytest.mark.slow
def test_joined_weights_are_held_once_and_freed_when_they_move(table):
    mlp = tiny_model("llama").model.layers[0].mlp
    old = weakref.ref(mlp.gate_proj.weight.untyped_storage())
    table.swap(mlp)
    with torch.no_grad():
        mlp(torch.randn(3, 64))
    packed = weakref.ref(mlp.gate_proj.weight.untyped_storage())
    mlp.double()
    gc.collect()
    assert old() is None and packed() is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_siblings_see_an_input_that_changes_in_place(table, mode):
    class Shifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_proj, self.up_proj = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.gate_proj(x) * self.up_proj(x.add_(1))

    module, x = Shifting(), torch.randn(3, 8)
    stock = module(x.clone()).detach()
    table.swap(module)
    with mode():
        for _ in range(2):
            assert_close(module(x.clone()), stock)


@torch.no_grad()
def test_siblings_with_different_inputs_stop_sharing_a_product(table):
    class Separate(nn.Module):
        def __init__(self):
            super().__init__()
            self.w1, self.w3 = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.w1(x) * self.w3(2 * x)

    module, x = Separate(), torch.randn(3, 8)
    stock = module(x)
    table.swap(module)
    for _ in range(2):
        assert_close(module(x), stock)
    assert [problem.n for problem in launches(table)] == [16, 8, 8, 8]


def test_offloaded_layers_and_other_objects_are_refused(table):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, device="meta"), nn.LazyLinear(8))
    model[0].forward = lambda x: x
    taken = table.swap(model)
    assert taken == [] and list(taken.left_alone) == ["0", "1"]
    with pytest.raises(TiletuneError, match="not a dict"):
        table.swap({"model": model})


def test_weights_of_a_type_with_its_own_operators_are_never_touched(monkeypatch):
    class Quantised(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise NotImplementedError(func)

    layer = nn.Linear(8, 16, bias=False)
    layer._parameters["weight"] = torch.Tensor._make_wrapper_subclass(Quantised, (16, 8))
    taken = cpu_table(monkeypatch, [gemm(16, 8)]).swap(nn.Sequential(layer))
    assert taken == [] and "quantised" in taken.left_alone["0"]


def test_a_swapped_forward_keeps_its_signature(table):
    attention = tiny_model("llama").model.layers[0].self_attn
    before = [inspect.signature(each.forward) for each in (attention, attention.q_proj)]
    table.swap(attention)
    assert [inspect.signature(each.forward) for each in (attention, attention.q_proj)] == before


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_a_swapped_model_compiles_whole(table, kind):
    model = tiny_model(kind)
    stock = logits(model)
    table.swap(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(logits(compiled), stock)
    assert launched_by(table, compiled) == launched_by(table, model)


@torch.no_grad()
def test_a_later_hook_may_change_a_joined_layers_input_in_place(table):
    stock, model = tiny_model("llama"), tiny_model("llama")
    table.swap(model)
    logits(model)
    for each in (stock, model):
        each.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, x: x[0].mul_(2))
    assert_close(logits(model), logits(stock))
