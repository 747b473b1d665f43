"""4-bit checkpoints, loaded and repacked by real vLLM, and then taken whole or not at all."""

import os
from dataclasses import replace
from functools import partial

import cpu_engine
import cpu_four_bit
import numpy as np
import pytest
import torch
from cpu_engine import BIASED, LLAMA, STEPS, Setup, Worker, assert_same_logits, recorded, run
from cpu_four_bit import install, install_marlin
from four_bit_models import write_checkpoint
from vllm import __version__ as release

from tiletune import TiletuneError
from tiletune.integrations.vllm.engine import _WEIGHT_TRANSFERS

LAYERS = 9  # four products in each of two blocks, and the head
CALLS = LAYERS * len(STEPS)
F16 = BIASED | {"dtype": "float16"}
# A model, its kind of checkpoint, its format, and what gives vLLM its choice of kernels.
MODELS = {
    "gptq on Machete": (BIASED, "gptq", "int4g128", install),
    "gptq on Marlin": (F16, "gptq", "int4g32", install),
    "awq on Machete": (BIASED, "awq", "uint4g64", install),
    "awq on Marlin": (F16, "awq", "uint4g128", install_marlin),
    "compressed-tensors on Machete": (LLAMA, "compressed-tensors", "int4g64", install),
    "compressed-tensors on Marlin": (BIASED, "compressed-tensors", "uint4g32", install),
}


def stock_setup(folder, model, kind, format, prepare, **settings):
    config = write_checkpoint(folder, model, kind, format, **settings)
    return Setup(config, prepare=prepare, load_format="safetensors")


def four_bit(outcome):
    return [problem for problem in outcome.launched if problem.weight_format]


@pytest.mark.parametrize("name", MODELS)
def test_a_bundle_of_what_was_recorded_serves_every_call(tmp_path, name):
    (model, _, format, _), seen = MODELS[name], tmp_path / "seen"
    (widened,) = run(tmp_path / "wide", stock_setup(tmp_path / "wide", model, None, format, None))
    setup = stock_setup(tmp_path, *MODELS[name])
    (stock,) = run(tmp_path, replace(setup, record=seen))
    assert_same_logits(stock, widened, typical=0.02)
    problems = recorded(seen)
    assert {problem.weight_format for problem in problems} == {format, None}
    assert sum(problem.weight for problem in problems) == CALLS

    (served,) = run(tmp_path, replace(setup, bundle="bundle", problems=problems))
    assert f"takes {LAYERS} of {LAYERS} layers" in served.text and len(served.launched) == CALLS
    assert_same_logits(served, widened, typical=0.02)
    assert name.split()[-1] in served.kernels
    # Marlin keeps a zero point in four bits, and our kernels in eight.
    assert served.model_bytes <= stock.model_bytes * (1.02 if format[0] == "u" else 1)


@pytest.mark.parametrize("name", ["gptq on Machete", "awq on Marlin"])
def test_a_cached_graph_is_for_one_layout(tmp_path, name):
    def start(**changes):
        (outcome,) = run(tmp_path, replace(setup, compiled=True, **changes))
        assert_same_logits(outcome, stock, typical=0.02)
        return outcome.graphs_compiled, outcome.graphs_loaded, len(outcome.launched)

    setup, seen = stock_setup(tmp_path, *MODELS[name]), tmp_path / "seen"
    (stock,) = run(tmp_path, setup)
    assert start(record=seen) == (1, 0, 0)
    assert start(bundle="first") == (1, 0, CALLS)
    assert start(bundle="second", record=seen) == (0, 1, CALLS)
    assert start(bundle="empty", problems=[], record=seen) == (0, 1, 0)
    assert start(bundle=tmp_path / "gone") == (1, 0, 0)
    assert sum(problem.weight for problem in recorded(seen)) == 3 * CALLS


def _on_its_own_host(prepare, patch):
    """Or one rank could read the other's timings from the disk."""
    prepare(patch)
    patch.setenv("VLLM_CACHE_ROOT", f"{os.environ['VLLM_CACHE_ROOT']}-{os.getpid()}")


@pytest.mark.parametrize("name", ["gptq on Machete", "awq on Marlin"])
def test_shards_are_taken_as_the_first_rank_times_them(tmp_path, name):
    model, *rest = MODELS[name]
    setup = stock_setup(tmp_path, model | {"intermediate_size": 512}, *rest)
    setup.options, setup.prepare = (
        {"tensor_parallel_size": 2},
        partial(_on_its_own_host, setup.prepare),
    )
    stock, _ = run(tmp_path, setup)
    first, second = run(tmp_path, replace(setup, bundle="a", slower_from=(100, 1)))
    assert len(four_bit(first)) == len(four_bit(second)) == 8 * len(STEPS)
    assert_same_logits(first, stock, typical=0.02)
    first, second = run(tmp_path, replace(setup, bundle="b", slower_from=(64, 100)))
    assert four_bit(first) == four_bit(second) == []


def test_a_slower_prefill_is_taken_only_with_leave(tmp_path, monkeypatch):
    setup = stock_setup(tmp_path, *MODELS["gptq on Machete"])
    setup = replace(setup, bundle="bundle", slower_from=(64,))
    (declined,) = run(tmp_path, setup)
    assert four_bit(declined) == [] and "TILETUNE_MAX_SLOWDOWN=20 accepts" in declined.text
    monkeypatch.setenv("TILETUNE_MAX_SLOWDOWN", "20")
    (served,) = run(tmp_path, setup)
    assert len(four_bit(served)) == 8 * len(STEPS)
    assert_same_logits(served, declined, typical=0.02)


def _another_order(patch):
    """As if Machete's bands were not stored one after another."""
    install(patch)
    prepack, multiply = torch.ops._C.machete_prepack_B, cpu_four_bit._machete

    def reversed_bands(words):
        return words.view(len(words) // 8, -1).flip(0).view(words.shape)

    patch.setattr(torch.ops._C, "machete_prepack_B", lambda *given: reversed_bands(prepack(*given)))
    patch.setattr(
        cpu_four_bit, "_machete", lambda a, words, *rest: multiply(a, reversed_bands(words), *rest)
    )


def _allow_sleep(patch):
    """Once the model is built, since a CPU cannot sleep."""
    install(patch)
    load = Worker.load_model

    def load_and_allow_sleep(worker):
        load(worker)
        worker.model_config.enable_sleep_mode = True

    patch.setattr(Worker, "load_model", load_and_allow_sleep)


@pytest.mark.parametrize(
    ("prepare", "settings", "reason"),
    [
        pytest.param(
            *(install, {"desc_act": True}, "in activation order"),
            marks=pytest.mark.skipif(release != "0.26.0", reason="vLLM does not load it"),
        ),
        (_another_order, {}, "differs from vLLM's"),
        (_allow_sleep, {}, "sleep mode needs"),
    ],
)
def test_what_is_not_served_stays_as_it_was(tmp_path, prepare, settings, reason):
    setup = stock_setup(tmp_path, LLAMA, "gptq", "int4g128", prepare, **settings)
    (stock,) = run(tmp_path, setup)
    (served,) = run(tmp_path, replace(setup, bundle="bundle", slower_from=(1,)))
    assert "left to vLLM, because" in served.text and reason in served.text
    assert served.weights_kept and all(map(np.array_equal, served.logits, stock.logits))


def test_a_padded_weight_is_left_alone(tmp_path):
    model = LLAMA | {"intermediate_size": 352}
    setup = stock_setup(tmp_path, model, "gptq", "int4g32", install)
    (served,) = run(tmp_path, replace(setup, bundle="bundle"))
    assert "down_proj (2): left to vLLM, because vLLM pads" in served.text


def _reload_at_the_end(patch):
    install(patch)
    patch.setattr(cpu_engine, "step", lambda worker, tokens: worker.reload_weights())


def test_repacked_weights_cannot_be_reloaded(tmp_path):
    from vllm.v1.worker import gpu_worker

    assert set(_WEIGHT_TRANSFERS) <= vars(gpu_worker.Worker).keys()
    setup = stock_setup(tmp_path, LLAMA, "gptq", "int4g128", _reload_at_the_end)
    with pytest.raises(RuntimeError, match=f"{TiletuneError.__name__}: .* cannot reload or save"):
        run(tmp_path, replace(setup, bundle="bundle"))
