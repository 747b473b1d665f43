"""vLLM's Triton experts on a bench's operands, with the steps that its engine runs for a layer."""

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


def _layer(bench: Bench, setting: dict, blocks: list[int] | None):
    import triton.language as tl
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe import fused_moe

    p, operands = bench.problem, bench.operands

    @cache
    def tensors(iteration: int) -> dict[str, torch.Tensor]:
        found = {name: tensor_of(operands, name, iteration) for name in operands.tensors}
        ids = view(operands.arguments(iteration).layer.expert_ids, p.m * p.top_k, torch.int32)
        return found | {"ids": ids.view(p.m, p.top_k)}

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
