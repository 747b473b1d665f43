"""Computes a whole expert layer with PyTorch, for the calls that no kernel of the bundle takes."""

import torch
from torch import Tensor

from tiletune.serving.pytorch import fallback, scales
from tiletune.serving.pytorch.moe_call import MoeCall
from tiletune.serving.pytorch.packed.products import each_expert
from tiletune.serving.pytorch.packed.tensors import PackedTensors

_OAI_LIMIT, _OAI_SLOPE = 7, 1.702


def moe(call: MoeCall) -> Tensor:
    """A CUDA graph can capture it. Quantized weights are widened; activations stay as they are."""
    x, (tokens, top_k), experts = call.x, call.topk_ids.shape, call.w2.shape[0]
    if not tokens or not top_k:
        return torch.zeros_like(x)
    foreign = (call.topk_ids < 0) | (call.topk_ids >= experts)
    chosen, order, offsets, places = sort_by_expert(
        call.topk_ids.masked_fill(foreign, experts), experts
    )

    def project(
        rows: Tensor, weights: Tensor | PackedTensors, scale: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        rows = _multiply(rows, weights, scale, offsets)
        return rows if bias is None else rows + bias[chosen.clamp(max=experts - 1)].to(rows.dtype)

    w13, w2 = call.packed or (call.w13, call.w2)
    rows = project(x[order // top_k], w13, call.w13_scale, call.w13_bias)
    rows = project(activate(rows, call.activation), w2, call.w2_scale, call.w2_bias)
    wide = torch.promote_types(x.dtype, torch.float32)
    weighted = rows[places].unflatten(0, (tokens, top_k)) * call.topk_weights.to(wide)[..., None]
    return weighted.masked_fill(foreign[..., None], 0).sum(1).to(x.dtype)


def activate(both: Tensor, activation: str) -> Tensor:
    """Applies a gated activation to the outputs of the gate and the up projection."""
    if activation == "swiglu_oai":
        gate, up = both[:, ::2].clamp(max=_OAI_LIMIT), both[:, 1::2].clamp(-_OAI_LIMIT, _OAI_LIMIT)
        return (up + 1) * (gate * torch.sigmoid(gate * _OAI_SLOPE))
    gate, up = both.chunk(2, -1)
    if activation == "silu":
        return torch.nn.functional.silu(gate) * up
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return torch.nn.functional.gelu(gate, approximate=approximate) * up


def sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the sorted expert numbers, the permutation, the row ends and the inverse permutation.

    Nothing is read on the host, so a CUDA graph can capture it.
    """
    chosen, order = ids.flatten().sort()
    counting = torch.arange(experts + order.shape[0], device=order.device)
    offsets = torch.searchsorted(chosen, counting[:experts], right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, counting[: order.shape[0]])
    return chosen, order, offsets, places


def _multiply(
    rows: Tensor, weights: Tensor | PackedTensors, scale: Tensor | None, offsets: Tensor
) -> Tensor:
    if isinstance(weights, PackedTensors):
        return each_expert(rows, weights, offsets)
    if _has_grouped_kernel(rows, weights):
        return fallback.grouped_mm(rows.contiguous(), weights.transpose(1, 2), offsets)

    def matrix(expert: int) -> Tensor:
        if scale is None:
            return weights[expert].t()
        own = scale[expert] if scale.dim() == 3 else scale[expert].reshape(-1, 1)
        return scales.dequantize(weights[expert], own).to(rows.dtype).t()

    return fallback.each_group(rows, matrix, offsets, weights.shape[1])


def _has_grouped_kernel(rows: Tensor, weights: Tensor) -> bool:
    """Whether `torch._grouped_mm` is one launch. Its gradient is undefined in foreign rows."""
    experts, n, k = weights.shape
    return bool(
        weights.is_cuda
        and rows.dtype == weights.dtype == torch.bfloat16
        and not (torch.is_grad_enabled() and (rows.requires_grad or weights.requires_grad))
        and weights.is_contiguous()
        and n % 8 == k % 8 == weights.storage_offset() % 8 == 0
        and experts < 1024
        and torch.cuda.get_device_capability(weights.device)[0] == 9
    )
