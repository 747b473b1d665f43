"""vLLM's experts on a bench's operands, with the steps that its engine runs for a layer."""

import json
import os
from functools import cache, partial
from pathlib import Path

import torch
from torch_views import tensor_of, view

from tiletune.runner.bench import Bench

# Without these, importing vLLM opens a socket to learn the machine's address.
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
# By default its DeepGEMM experts round scales to powers of two, which is another computation.
os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"


def contenders(bench: Bench):
    """Its setting for this GPU, and the one that it ships for the H200 where there is one."""
    from vllm.model_executor.layers.fused_moe import fused_moe

    p = bench.problem
    dtype, blocks = ("fp8_w8a8", [128, 128]) if p.scales else (None, None)
    shapes = (p.groups, 2 * p.n, p.k), (p.groups, p.k, p.n)
    settings = {"own": fused_moe.try_get_optimal_moe_config(*shapes, p.top_k, dtype, p.m, blocks)}
    suffix = ",dtype=fp8_w8a8,block_shape=[128,128]" if p.scales else ""
    name = f"E={p.groups},N={p.n},device_name=NVIDIA_H200{suffix}.json"
    if (file := Path(fused_moe.__file__).with_name("configs") / name).exists():
        tuned = {int(m): each for m, each in json.loads(file.read_text()).items() if m.isdecimal()}
        settings["H200"] = tuned[min(tuned, key=lambda m: abs(m - p.m))]
    return {name: _layer(bench, setting, blocks) for name, setting in settings.items()}


def deepgemm_contenders(bench: Bench):
    """Its DeepGEMM experts, also at the sizes for which its engine would choose Triton."""
    from vllm.model_executor.layers.fused_moe import config, fused_moe
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
    from vllm.utils import deep_gemm

    # peer_deepgemm.py changes these two settings of the library, which is one for the process.
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    overlap_launches = partial(deep_gemm._apply_pdl, deep_gemm._import_deep_gemm())

    p, silu, blocks = bench.problem, MoEActivation.SILU, [128, 128]
    layer = config.FusedMoEConfig(
        num_experts=p.groups,
        num_local_experts=p.groups,
        num_logical_experts=p.groups,
        experts_per_token=p.top_k,
        hidden_dim=p.k,
        intermediate_size=p.n,
        activation=silu,
        in_dtype=torch.bfloat16,
        device="cuda",
        routing_method=config.RoutingMethodType.Renormalize,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
    )

    @cache
    def prepared(iteration: int):
        t = _tensors(bench, iteration)
        scales = config.fp8_w8a8_moe_quant_config(t["scale_b"], t["scale_down"], block_shape=blocks)
        return t, DeepGemmExperts(layer, scales)

    def run(iteration: int):
        t, experts = prepared(iteration)
        x, d = t["a"][0], t["d"][0]
        sizes = p.m, 2 * p.n, p.k, p.top_k, p.groups, p.groups
        first, second, _ = experts.workspace_shapes(*sizes, None, silu)
        tokens, scales = fused_moe.moe_kernel_quantize_input(x, None, t["b"].dtype, False, blocks)
        overlap_launches(True)  # as its engine does
        experts.apply(
            output=d,
            hidden_states=tokens,
            a1q_scale=scales,
            a2_scale=None,
            w1=t["b"].mT,
            w2=t["down"].mT,
            topk_weights=t["routing_weights"][0],
            topk_ids=t["ids"],
            activation=silu,
            global_num_experts=p.groups,
            expert_map=None,
            expert_tokens_meta=None,
            workspace13=x.new_empty(first),
            workspace2=x.new_empty(second),
            apply_router_weight_on_input=False,
        )
        overlap_launches(False)
        return lambda: d

    return {"contiguous": run}


def _tensors(bench: Bench, iteration: int) -> dict[str, torch.Tensor]:
    p, operands = bench.problem, bench.operands
    found = {name: tensor_of(operands, name, iteration) for name in operands.tensors}
    ids = view(operands.arguments(iteration).layer.expert_ids, p.m * p.top_k, torch.int32)
    return found | {"ids": ids.view(p.m, p.top_k)}


def _layer(bench: Bench, setting: dict, blocks: list[int] | None):
    import triton.language as tl
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe import fused_moe

    p, tensors = bench.problem, cache(partial(_tensors, bench))

    def run(iteration: int):
        t = tensors(iteration)
        x, d, weights = t["a"][0], t["d"][0], t["routing_weights"][0]
        new, scales = partial(x.new_empty, p.m, p.top_k), None
        if blocks:
            x, scales = fused_moe.moe_kernel_quantize_input(x, None, t["b"].dtype, False, blocks)
        order = fused_moe._prepare_expert_assignment(
            t["ids"], setting, p.m, p.top_k, p.groups, None, block_shape=blocks
        )

        def multiply(a, scale_a, name: str, into: torch.Tensor, last: bool) -> torch.Tensor:
            fused_moe.dispatch_fused_moe_kernel(
                *(a, t[name].mT, into, scale_a, t.get(f"scale_{name}"), None, weights, *order),
                *(last, 1 if last else p.top_k, setting, tl.bfloat16, bool(blocks)),
                *(False, False, False, False, blocks),
            )
            return into

        both = multiply(x, scales, "b", new(2 * p.n), False).flatten(0, 1)
        if blocks:
            activated, scales = ops.silu_and_mul_per_block_quant(both, 128, t["b"].dtype)
        else:
            torch.ops._C.silu_and_mul(activated := new(p.n).flatten(0, 1), both)
        ops.moe_sum(multiply(activated, scales, "down", new(p.k), True), d)
        return lambda: d

    return run
