"""The loop from a recording to a served bundle, in real vLLM. It needs tiletune installed."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest

import tiletune
from tiletune.inputs.reading import read_problems
from tiletune.runner.machine import find_machine

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from vllm_engine import BATCHES, MODES, PREFILL_TOKENS, STEPS, is_needed, measure  # noqa: E402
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
    tiletune.tune(filter(is_needed, seen), out=folder / "tuned", trials=8, require_gpu=True)
    tiletune.export_bundle(folder / "tuned")
    return folder


def serve(folder, mode, **variables):
    return measure(folder / "model", mode, VLLM_CACHE_ROOT=folder / "cache", **variables)


@pytest.fixture(scope="module")
def engines(folder):
    """What each mode measured without the bundle and with it, which then takes all 4-bit layers."""
    bundle = {"TILETUNE_BUNDLE": folder / "tuned/bundle", "TILETUNE_MAX_SLOWDOWN": 1000}
    with ThreadPoolExecutor(2 * len(MODES)) as pool:
        return {
            mode: [pool.submit(serve, folder, mode, **variables) for variables in ({}, bundle)]
            for mode in MODES
        }


def test_the_timer_tells_one_product_from_four():
    x = torch.randn(2048, 2048, dtype=torch.bfloat16, device="cuda")
    timing = Timer(x.device).compare([lambda: x @ x] * 4, [lambda: x @ x @ x @ x @ x] * 4)
    assert 3 < timing.stock_us / timing.tuned_us < 5 and timing.wins_eagerly


def test_replays_of_graphs_are_counted(folder):
    layers = {p.m: p.weight for p in read_problems([folder / "seen"]).problems if p.kind == "moe"}
    assert all(layers[m] >= 20 * MODEL["num_hidden_layers"] for m in (*BATCHES, PREFILL_TOKENS))


@pytest.mark.parametrize("mode", MODES)
def test_steps_are_as_right_and_no_slower(folder, engines, mode):
    stock, ours = (each.result() for each in engines[mode])
    assert "bundle takes" in ours["log"] and "differs from" not in ours["log"]
    assert ours["logit_error"] <= 1.2 * stock["logit_error"]
    assert 0 < ours["memory_bytes"] <= stock["memory_bytes"] + (256 << 20)
    assert any(ours[step]["tuned_us"] for step in STEPS)
    if "gptq" in (folder / "model/config.json").read_text():
        assert "taken at every m" in ours["log"]
    else:
        for step in STEPS:  # with room for the noise between two processes
            assert ours[step]["gpu_us"] <= 1.05 * stock[step]["gpu_us"], step


def test_a_cached_graph_outlives_its_bundle(folder, engines):
    first = engines["compiled"][1].result()
    moved = (folder / "tuned/bundle").rename(folder / "moved")
    with ThreadPoolExecutor() as pool:
        again, gone = pool.map(
            lambda at: serve(folder, "compiled", TILETUNE_BUNDLE=at, TILETUNE_MAX_SLOWDOWN=1000),
            (moved, folder / "tuned/bundle"),
        )
    assert "Directly load" in again["log"] and any(again[step]["tuned_us"] for step in STEPS)
    assert gone["log"].count("tiletune:") == 1 and "does not exist" in gone["log"]
    assert max(again["logit_error"], gone["logit_error"]) <= 1.2 * first["logit_error"]
