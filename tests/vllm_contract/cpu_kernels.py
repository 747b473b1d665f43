"""PyTorch in place of the GPU code that vLLM's layers end in. Import `cpu_platform` first."""

import torch
from layer_samples import E4M3, layer_in_f64, spread
from vllm import _custom_ops as ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.platforms import current_platform
from vllm.v1.attention import backend


class AttentionImpl(backend.AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads, *more, **options):
        self.scale = scale

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output=None, **options):
        """The tokens are one sequence."""
        by_head = (each.transpose(0, 1).float() for each in (query, key, value))
        result = torch.nn.functional.scaled_dot_product_attention(
            *by_head, is_causal=True, scale=self.scale, enable_gqa=True
        )
        return output.copy_(result.transpose(0, 1))


class AttentionBackend(backend.AttentionBackend):
    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return AttentionImpl


def install(patch):
    """Has vLLM choose its CUTLASS kernels for fp8 and its Triton experts, as it can on sm90."""
    for possible in (kernels._POSSIBLE_FP8_KERNELS, kernels._POSSIBLE_FP8_BLOCK_KERNELS):
        cutlass = next(
            kernel
            for listed in possible.values()
            for kernel in listed
            if kernel.__name__.startswith("Cutlass")
        )
        patch.setattr(cutlass, "is_supported", classmethod(lambda *_: (True, None)))
        patch.setitem(possible, current_platform._enum, [cutlass])
    patch.setattr(fp8, "cutlass_fp8_supported", lambda: True)
    patch.setattr(ops, "cutlass_scaled_mm", _scaled_mm)
    patch.setattr(QuantFP8, "forward_cuda", QuantFP8.forward_native)
    patch.setattr(ops, "scaled_fp8_quant", lambda x, scale: ((x / scale).to(E4M3), scale))
    patch.setattr(ops, "topk_softmax", _route)
    # This pass only rewrites vLLM's CUDA operators, and fails where they are not defined.
    patch.setattr(FixFunctionalizationPass, "__call__", lambda self, graph: None)

    triton = unquantized.UnquantizedMoeBackend.TRITON
    patch.setattr(unquantized, "_get_priority_backends", lambda *_, **__: [triton])
    patch.setattr(TritonExperts, "_supports_current_device", staticmethod(lambda: True))
    patch.setattr(TritonExperts, "expects_unquantized_inputs", True)
    patch.setattr(TritonExperts, "apply", _experts)


def _values(codes, scale):
    """Of an operand [..., outer, k]."""
    if scale is None:
        return codes.double()
    if scale.numel() == codes.shape[:-2].numel():
        return codes.double() * scale.reshape(*codes.shape[:-2], 1, 1)
    if scale.shape[-1] == 1 and scale.shape[-2] == codes.shape[-2]:
        return codes.double() * scale
    kind = "vector" if scale.shape[-2] == codes.shape[-2] else "block"
    return codes.double() * spread(scale, codes.shape, kind)


@torch.library.custom_op("contract::scaled_mm", mutates_args=())
def _product(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor
) -> torch.Tensor:
    by_block = scale_b.dim() == 2 and scale_b.shape != (b.shape[1], 1)
    weights = _values(b.t(), scale_b.t() if by_block else scale_b)
    return (_values(a, scale_a) @ weights.t()).float()


_product.register_fake(lambda a, b, *scales: a.new_empty(a.shape[0], b.shape[1], dtype=torch.float))


def _scaled_mm(a, b, scale_a, scale_b, out_dtype, bias=None):
    return (_product(a, b, scale_a, scale_b) + (0 if bias is None else bias)).to(out_dtype)


def _route(weights, ids, token_expert_indices, logits, renormalize=False, *more, **options):
    shares, chosen = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(shares / shares.sum(1, keepdim=True) if renormalize else shares)
    ids.copy_(chosen)


def _experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **call):
    ids = topk_ids if call["expert_map"] is None else call["expert_map"][topk_ids]
    weights = _values(w1, self.w1_scale), _values(w2, self.w2_scale)
    rest = self.w1_bias, self.w2_bias, call["activation"].value
    output.copy_(layer_in_f64(hidden_states, *weights, ids, topk_weights, *rest))
