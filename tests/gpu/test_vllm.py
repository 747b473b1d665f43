"""The loop from a recording to a served bundle, in real vLLM. It needs tiletune installed."""

import shutil
from importlib.util import find_spec

import pytest

import tiletune
from tiletune.inputs.reading import read_problems
from tiletune.runner.machine import find_machine

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from vllm_engine import BATCHES, MODES, PREFILL_TOKENS, STEPS, measure  # noqa: E402
from vllm_models import write_checkpoint  # noqa: E402

from tiletune.integrations.vllm.timing import Timer  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MODEL = {
    **{"model_type": "qwen3_moe", "hidden_size": 1024, "moe_intermediate_size": 512},
    **{"num_experts": 32, "num_experts_per_tok": 4, "norm_topk_prob": True, "vocab_size": 4096},
    **{"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128},
}


@pytest.fixture(scope="module", params=["bf16", "fp8", "int4"])
def folder(request, tmp_path_factory):
    """Holds a model, its recording, and a bundle of the recorded sizes that the steps have."""
    if not find_spec("vllm") or find_machine().device.capability != 90:
        pytest.skip("needs vLLM and an sm90 GPU")
    folder = tmp_path_factory.mktemp("vllm")
    write_checkpoint(folder / "model", MODEL, request.param)
    serve(folder, "compiled", TILETUNE_RECORD=folder / "seen")
    seen = read_problems([folder / "seen"]).problems
    # A 4-bit layer is taken at every size or at none, so it is also tuned between them.
    problems = [
        each
        for each in seen
        if each.m in (*BATCHES, PREFILL_TOKENS) or (each.weight_format and each.m in (64, 512))
    ]
    tiletune.tune(problems, out=folder / "tuned", trials=8, require_gpu=True)
    tiletune.export_bundle(folder / "tuned")
    return folder


def serve(folder, mode, **variables):
    return measure(folder / "model", mode, VLLM_CACHE_ROOT=folder / "cache", **variables)


def test_the_timer_tells_one_product_from_four():
    x = torch.randn(2048, 2048, dtype=torch.bfloat16, device="cuda")
    timing = Timer(x.device).compare([lambda: x @ x] * 4, [lambda: x @ x @ x @ x @ x] * 4)
    assert 3 < timing.stock_us / timing.tuned_us < 5 and timing.wins_eagerly


def test_replays_of_graphs_are_counted(folder):
    layers = {p.m: p.weight for p in read_problems([folder / "seen"]).problems if p.kind == "moe"}
    assert all(layers[m] >= 20 * MODEL["num_hidden_layers"] for m in (*BATCHES, PREFILL_TOKENS))


@pytest.mark.parametrize("mode", MODES)
def test_steps_are_as_right_and_no_slower(folder, mode):
    stock, ours = serve(folder, mode), serve(folder, mode, TILETUNE_BUNDLE=folder / "tuned/bundle")
    assert "bundle takes" in ours["log"] and "differs from" not in ours["log"]
    assert ours["logit_error"] <= 1.2 * stock["logit_error"]
    assert ours["memory_bytes"] <= stock["memory_bytes"] + (256 << 20)
    assert any(ours[step]["tuned_us"] for step in STEPS)
    for step in STEPS:  # with room for the noise between two processes
        assert ours[step]["gpu_us"] <= 1.05 * stock[step]["gpu_us"], step


@pytest.mark.parametrize("mode", MODES)
def test_4_bit_layers_are_right_and_held_once(folder, mode):
    if "gptq" not in (folder / "model/config.json").read_text():
        pytest.skip("needs 4-bit weights")
    bundle = {"TILETUNE_BUNDLE": folder / "tuned/bundle", "TILETUNE_MAX_SLOWDOWN": 1000}
    stock, ours = serve(folder, mode), serve(folder, mode, **bundle)
    assert "taken at every m" in ours["log"] and "differs from" not in ours["log"]
    assert ours["logit_error"] <= 1.2 * stock["logit_error"]
    assert ours["memory_bytes"] <= stock["memory_bytes"] + (256 << 20)


def test_a_cached_graph_outlives_its_bundle(folder):
    bundle = shutil.copytree(folder / "tuned/bundle", folder / "copy")
    first = serve(folder, "compiled", TILETUNE_BUNDLE=bundle)
    again = serve(folder, "compiled", TILETUNE_BUNDLE=bundle)
    assert "Directly load" in again["log"] and any(again[step]["tuned_us"] for step in STEPS)
    shutil.rmtree(bundle)
    gone = serve(folder, "compiled", TILETUNE_BUNDLE=bundle)
    assert gone["log"].count("tiletune:") == 1 and "does not exist" in gone["log"]
    assert max(again["logit_error"], gone["logit_error"]) <= 1.2 * first["logit_error"]
