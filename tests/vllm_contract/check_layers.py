"""Real vLLM layers: recorded, served from a bundle of what was recorded, or left alone."""

from inspect import signature

import numpy as np
import pytest
from cpu_engine import (
    BIASED,
    LLAMA,
    MOE,
    STEPS,
    TIED,
    Setup,
    Worker,
    assert_same_logits,
    recorded,
    run,
)
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.platforms import PlatformEnum, current_platform

from tiletune import Problem
from tiletune.integrations.vllm.layers.fp8_linear import BlockScaledSite, ScaledSite

_GATES = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
DYNAMIC = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": _GATES}
STATIC = DYNAMIC | {"activation_scheme": "static"}
BLOCK = DYNAMIC | {"weight_block_size": [128, 128]}
_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
CHANNEL = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": _E4M3 | {"strategy": "channel", "dynamic": False},
            "input_activations": _E4M3 | {"strategy": "token", "dynamic": True},
        }
    },
}
LAYERS = 9  # four products in each of two blocks, and the head
# A model, its quantization, and the signatures of some of its problems.
MODELS = {
    "bf16": (BIASED, None, {"gemm_bf16_rc", "gemm_bf16_rc_bias"}),
    "tied f16": (TIED, None, {"gemm_f16_rc"}),
    "tensor scales": (BIASED, STATIC, {"gemm_e4m3_rc_bias_tensor_scales"}),
    "mixed scales": (LLAMA, DYNAMIC, {"gemm_e4m3_rc_row_tensor_scales"}),
    "row scales": (LLAMA, CHANNEL, {"gemm_e4m3_rc_row_scales"}),
    "block scales": (BIASED, BLOCK, {"gemm_e4m3_rc_block_scales"}),
    "bf16 experts": (MOE, None, {"moe_bf16_rc_8experts_top2_silu"}),
    "tensor experts": (MOE, DYNAMIC, {"moe_e4m3_rc_8experts_top2_row_tensor_scales_silu"}),
    "row experts": (MOE, CHANNEL, {"moe_e4m3_rc_8experts_top2_row_scales_silu"}),
    "block experts": (MOE, BLOCK, {"moe_e4m3_rc_8experts_top2_block_scales_silu"}),
}


def quantized(model, quantization):
    return model | {"quantization_config": quantization} if quantization else model


@pytest.mark.parametrize("name", MODELS)
def test_a_bundle_of_what_was_recorded_serves_every_call(tmp_path, name):
    model, quantization, signatures = MODELS[name]
    model, seen = quantized(model, quantization), tmp_path / "seen"
    (stock,) = run(tmp_path, Setup(model))
    (recording,) = run(tmp_path, Setup(model, record=seen))
    assert stock.log == [] and stock.launched == recording.launched == []
    assert all(map(np.array_equal, stock.logits, recording.logits))
    problems = recorded(seen)
    assert signatures <= {problem.signature for problem in problems}
    assert sum(problem.weight for problem in problems) == LAYERS * len(STEPS)
    assert {problem.m for problem in problems} == {1, 4, 16, 32, 64}

    (served,) = run(tmp_path, Setup(model, "bundle", problems))
    assert f"takes {LAYERS} of {LAYERS} layers" in served.text
    assert len(served.launched) == LAYERS * len(STEPS)
    assert served.weights_kept and served.workspace_bytes == stock.workspace_bytes
    assert_same_logits(served, stock)


@pytest.mark.parametrize("name", ["bf16", "row scales", "block experts"])
def test_one_compiled_graph_chooses_for_each_size(tmp_path, name):
    model = quantized(*MODELS[name][:2])
    (stock,) = run(tmp_path, Setup(model))
    (served,) = run(tmp_path, Setup(model, "bundle", compiled=True, slower_from=(32,)))
    assert served.graphs_compiled == 1
    assert {problem.m for problem in served.launched} == {1, 3, 16}
    assert len(served.launched) == 3 * LAYERS + 2  # the head never has more than 16 rows
    assert_same_logits(served, stock)


def _take_16_bit_activations(patch):
    """As the kernel that chooses between FlashInfer and DeepGEMM does."""
    (kernel,) = kernels._POSSIBLE_FP8_BLOCK_KERNELS[current_platform._enum]
    multiply = kernel.apply_block_scaled_mm

    def quantize_and_multiply(self, A, B, As, Bs):
        codes, scales = self.quant_fp8(A)
        return multiply(self, codes, B, scales, Bs)

    patch.setattr(kernel, "apply_input_quant", False)
    patch.setattr(kernel, "apply_block_scaled_mm", quantize_and_multiply)


def test_a_kernel_that_quantizes_for_itself_is_replaced_whole(tmp_path):
    model, prepare = quantized(LLAMA, BLOCK), _take_16_bit_activations
    (stock,) = run(tmp_path, Setup(model, prepare=prepare))
    (served,) = run(tmp_path, Setup(model, "bundle", prepare=prepare))
    assert len(served.launched) == LAYERS * len(STEPS)
    assert_same_logits(served, stock, typical=0.12)


@pytest.mark.parametrize(
    ("site", "possible"),
    [(ScaledSite, "_POSSIBLE_FP8_KERNELS"), (BlockScaledSite, "_POSSIBLE_FP8_BLOCK_KERNELS")],
)
def test_every_cuda_kernel_has_the_parameters_of_its_site(site, possible):
    listed = getattr(kernels, possible)[PlatformEnum.CUDA]
    methods = [getattr(kernel, site.method) for kernel in listed if hasattr(kernel, site.method)]
    assert len(methods) >= 4
    found = {tuple(signature(method).parameters) for method in methods}
    assert found == {tuple(signature(site.redirected).parameters)}


def test_what_the_bundle_lacks_stays_with_vllm(tmp_path):
    (stock,) = run(tmp_path, Setup(MOE))
    (served,) = run(tmp_path, Setup(MOE, "bundle", [Problem.gemm(1, 1024, 256)]))
    assert len(served.launched) == 2 * len(STEPS)
    assert "self_attn.qkv_proj (2), n = 1024, k = 256: taken at m = 1-64" in served.text
    assert "routed_experts (2), n = 256, k = 256: untuned at m = 1-64" in served.text
    assert_same_logits(served, stock)


@pytest.mark.parametrize("experts", [8, 4], ids=["tensor parallel", "expert parallel"])
def test_ranks_record_together_and_choose_alike(tmp_path, experts):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": experts == 4}
    model, seen = MOE | {"attention_bias": True}, tmp_path / "seen"
    stock, _ = run(tmp_path, Setup(model, record=seen, options=options))
    problems = recorded(seen)
    assert sum(problem.weight for problem in problems) == 2 * LAYERS * len(STEPS)
    layers = {(problem.groups, problem.n) for problem in problems if problem.kind == "moe"}
    assert layers == {(experts, 1024 // experts)}

    first, second = run(
        tmp_path, Setup(model, "bundle", problems, slower_from=(32, 2), options=options)
    )
    assert first.launched == second.launched
    assert {problem.m for problem in second.launched} == {1, 3, 16}
    assert "takes 9 of 9" in first.text and second.log == []
    assert_same_logits(first, stock)


def _swap_gate_and_up(patch):
    plain = TritonExperts.apply

    def swapped(self, *, w1, **call):
        plain(self, w1=w1.roll(w1.shape[1] // 2, 1), **call)

    patch.setattr(TritonExperts, "apply", swapped)


def _dispatch_all_to_all(patch):
    """Once the model is built, since a CPU has no such kernels."""
    load = Worker.load_model

    def load_and_dispatch(worker):
        load(worker)
        parallel = worker.model.model.layers[0].mlp.experts.moe_config.moe_parallel_config
        patch.setattr(type(parallel), "use_all2all_kernels", True)

    patch.setattr(Worker, "load_model", load_and_dispatch)


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [(_swap_gate_and_up, "differs from vLLM's"), (_dispatch_all_to_all, "(all-to-all)")],
)
def test_experts_that_compute_something_else_are_left_alone(tmp_path, prepare, reason):
    (served,) = run(tmp_path, Setup(MOE, "bundle", prepare=prepare))
    assert "routed_experts (2): left to vLLM, because" in served.text and reason in served.text
    assert {problem.kind for problem in served.launched} == {"gemm"}


def test_a_padded_fp8_weight_is_left_alone(tmp_path):
    model = quantized(LLAMA | {"intermediate_size": 388}, DYNAMIC)
    (served,) = run(tmp_path, Setup(model, "bundle"))
    assert "takes 5 of 9" in served.text and "down_proj (4): left to vLLM" in served.text
    assert "pads its weight" in served.text
