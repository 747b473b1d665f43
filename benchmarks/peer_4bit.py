"""Marlin, Machete and Humming on a bench's 4-bit operands. Their own layouts are made untimed."""

import json
from functools import cache, partial

import peer_vllm  # noqa: F401  (it keeps vLLM off the network)
import torch
from torch.nn.functional import pad
from torch_views import tensor_of

from tiletune.runner.bench import Bench
from tiletune.serving.pytorch.packed.codes import from_words, gather_bits
from tiletune.space.workload import routings


def _contender(bench: Bench, repack, bind):
    """`repack(words, scales)` runs once for each set, and `bind` once for each iteration.

    The words are [experts, n, k/8] with their codes in the order of k, and the scales
    [experts, k/group, n]. `bind(a, rows of each expert, *repacked)` returns the call to time.
    """
    operands, every = bench.operands, routings(bench.problem)

    @cache
    def weights(index: int):
        format, stack = bench.problem.numerics.b.packed, tensor_of(operands, "b", index).mT
        codes = torch.stack([from_words(gather_bits(each, format)) for each in stack])
        words = (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int32)
        return repack(words, tensor_of(operands, "group_scales_b", index))

    @cache
    def call(iteration: int):
        rows = torch.tensor([m for m, _, _ in every[iteration % len(every)]], device="cuda")
        a = tensor_of(operands, "a", iteration)[0]
        return bind(a, rows, *weights(iteration % operands.placement.sets))

    def run(iteration: int):
        output = call(iteration)()
        return lambda: output[:, : bench.problem.n]

    return run


def _in_blocks(rows: torch.Tensor, block: int):
    """The sorted rows of each expert, in whole blocks."""
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size

    return moe_align_block_size(torch.repeat_interleave(rows).int()[:, None], block, len(rows))


def _marlin_layout(words: torch.Tensor, scales: torch.Tensor):
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_scales

    n, k = len(words), 8 * words.shape[1]
    repacked = ops.gptq_marlin_repack(words.t().contiguous(), words.new_empty(0), k, n, 4)
    return repacked, marlin_permute_scales(scales, k, n, k // len(scales))


def marlin(bench: Bench):
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
    from vllm.scalar_type import scalar_types

    def bind(a, _, words, scales):
        p, none = bench.problem, words.new_empty(0)
        return partial(
            ops.marlin_gemm,
            *(a, None, words, None, scales, None, None, none, none, none),
            *(marlin_make_workspace_new(a.device), scalar_types.uint4b8, p.m, p.n, p.k),
            use_fp32_reduce=True,
        )

    return {"own": _contender(bench, lambda w, s: _marlin_layout(w[0], s[0]), bind)}


def machete(bench: Bench):
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    def repack(words, scales):
        dtype = scales.dtype
        return ops.machete_prepack_B(words[0].t(), dtype, scalar_types.uint4b8, dtype), scales[0]

    def bind(a, _, words, scales):
        groups = {"b_group_scales": scales, "b_group_size": a.shape[1] // len(scales)}
        return partial(ops.machete_mm, a, words, scalar_types.uint4b8, **groups)

    return {"own": _contender(bench, repack, bind)}


def marlin_experts(bench: Bench):
    """At the problem's own sizes, and padded to multiples of 256 as vLLM pads gpt-oss."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
    from vllm.scalar_type import scalar_types

    p, e8m0 = bench.problem, torch.float8_e8m0fnu
    block = next((size for size in (8, 16, 32, 48) if p.m / p.groups < 0.9 * size), 64)

    def repack(more_n: int, more_k: int, words, scales):
        words = pad(words, (0, more_k // 8, 0, more_n))
        scales = pad(scales, (0, more_n, 0, more_k // 32), value=120).view(e8m0).bfloat16()
        words, scales = zip(*map(_marlin_layout, words, scales), strict=True)
        scales = [marlin_utils_fp4.mxfp4_marlin_process_scales(each) for each in scales]
        return torch.stack(words), torch.stack([s.view(torch.uint8) for s in scales]).view(e8m0)

    def bind(more_n: int, more_k: int, a, rows, words, scales):
        n, k, ones = p.n + more_n, p.k + more_k, torch.ones(p.m, 1, device=a.device)
        return partial(
            ops.moe_wna16_marlin_gemm,
            *(pad(a, (0, more_k)), a.new_empty(p.m, n), words, None, scales, *[None] * 5),
            *(marlin_utils.marlin_make_workspace_new(a.device, 4), *_in_blocks(rows, block), ones),
            *(block, 1, False, scalar_types.float4_e2m1f, p.m, n, k, True, False, True, False),
        )

    return {
        name: _contender(bench, partial(repack, *more), partial(bind, *more))
        for name, more in (("own", (0, 0)), ("padded", (-p.n % 256, -p.k % 256)))
    }


def humming(bench: Bench):
    """With its own choice of kernel; for experts, in both of its forms."""
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    p = bench.problem
    described = {"dtype": "uint4", "group_size": p.numerics.b.packed.group}
    if p.weight_format == "mxfp4":
        described |= {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"}

    def repack(words, scales):
        sizes = {"shape_n": p.n, "shape_k": p.k, "pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
        formats = {"weight_config": described, "input_config": {}, "torch_dtype": torch.bfloat16}
        with words.device:
            layer = HummingLayer(**sizes, **formats, num_experts=p.groups)
        for parameter, values in ((layer.weight, words), (layer.weight_scale, scales.mT)):
            parameter.data = values.contiguous().view(parameter.dtype).view(parameter.shape)
        layer.transform()
        return (layer,)

    def bind(form: str, a, rows, layer):
        tuning = get_heuristics_config(layer.humming_config, shape_m=p.m, gemm_type=form)
        more = {name: getattr(layer, name, None) for name in ("zero_point", "weight_scale_2")}
        if form == "indexed":
            names = ("sorted_ids", "expert_ids", "num_tokens_padded")
            more |= zip(names, _in_blocks(rows, tuning["block_shape"][0]), strict=True)
        elif form != "dense":
            more["expert_layout"] = pad(rows.cumsum(0), (1, 0))
        more |= {"compute_config": json.dumps({"gemm_type": form}), "valid_shape_m": p.m}
        more |= {"tuning_config": json.dumps(tuning), "locks": layer.locks}
        more |= {"weight": layer.weight.data, "weight_scale": layer.weight_scale.data}
        output = a.new_empty(p.m, p.n)
        return partial(humming_forward, layer.humming_config, inputs=a, outputs=output, **more)

    forms = ("grouped_contiguous", "indexed") if p.groups else ("dense",)
    return {form: _contender(bench, repack, partial(bind, form)) for form in forms}


PEERS = {
    "gemm": {"Marlin": marlin, "Machete": machete, "Humming": humming},
    "grouped": {"Marlin": marlin_experts, "Humming": humming},
}
