"""Whole expert layers in 4 bits: int4 and MXFP4 on Marlin, and gpt-oss's MXFP4 on Triton."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn
from vllm.model_executor.layers.fused_moe import fused_topk

from tiletune.integrations.vllm.layers.experts import ExpertsSite, require_plain_layer
from tiletune.integrations.vllm.layers.packed_layouts import (
    ACTIVATION_ORDER,
    Marlin,
    integer_format,
)
from tiletune.integrations.vllm.repacked_site import Matrix, RepackedSite
from tiletune.integrations.vllm.site import Operands, Site, Unsupported
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch.packed.codes import nibbles, scatter_bits, to_words
from tiletune.serving.pytorch.packed.tensors import ACTIVATION_TYPES
from tiletune.space.problem import Problem
from tiletune.space.weight_formats import WEIGHT_FORMATS, WORD_CODES

_MARLIN_ROW_INPUTS = 16
_SWIGLU_OAI_LIMIT = 7.0
_UNSWIZZLED_BYTES = 1 << 25  # at once; Triton's function takes some twenty times that


def packed_experts_site(name: str, layer: nn.Module) -> Site | None:
    """None for a layer that is not in 4 bits."""
    method = layer.quant_method
    held = method.moe_quant_config
    if method.moe_kernel is None or not (held.use_int4_w4a16 or held.use_mxfp4_w4a16):
        return None
    kernel = type(method.moe_kernel.fused_experts).__name__
    if kernel not in _SITES:
        raise Unsupported(f"{kernel} has a 4-bit layout of its own; --moe-backend marlin is served")
    require_plain_layer(layer)
    limit = held.gemm1_clamp_limit
    if limit is not None and (layer.activation.value, limit) != ("swigluoai", _SWIGLU_OAI_LIMIT):
        raise Unsupported(f"no kernel clamps the activation {layer.activation.value} at {limit}")
    return _SITES[kernel](name, layer)


class _PackedExpertsSite(ExpertsSite, RepackedSite):
    """`stored` has the gate and up projections, then the down projection."""

    _format: str
    _width: int

    def _attach(self, name: str, layer: nn.Module, method: str) -> None:
        Site.__init__(self, name, layer, method)
        kernel = type(layer.quant_method.moe_kernel.fused_experts).__name__
        self._bind(layer, kernel, self.stored[0].words.device)

    def _infer_problem(self) -> None:
        layer, (up, down) = self._layer, self.stored
        if (up.bias is None) != (down.bias is None):
            raise Unsupported("only one of its two products has a bias")
        self.problem = Problem.moe(
            *(1, layer.hidden_size, self._width, len(up.words), layer.top_k),
            dtype=ACTIVATION_TYPES[layer.params_dtype],
            weight_format=self._format,
            activation=self._activation,
            bias=up.bias is not None,
        )

    def _weights(self) -> dict[str, Any]:
        up, down = self.packed
        return {
            "w13": up.words,
            "w2": down.words,
            "w13_scale": up.scales,
            "w2_scale": down.scales,
            "w13_bias": up.bias,
            "w2_bias": down.bias,
            "w13_zeros": up.zeros,
            "w2_zeros": down.zeros,
            "weight_format": self._format,
        }


class MarlinExpertsSite(_PackedExpertsSite):
    """Its problem has the sizes to which vLLM pads the layer."""

    row_operands = 3

    def __init__(self, name: str, layer: nn.Module) -> None:
        held, kernel = layer.quant_method.moe_quant_config, layer.quant_method.moe_kernel
        # The first two are options of vLLM 0.26, and the last of 0.36.
        order, narrow, rounded = (
            getattr(kernel.fused_experts, option, None)
            for option in ("w13_g_idx", "input_dtype", "emulate_mxfp8_activations")
        )
        if order is not None and order.numel():
            raise Unsupported(ACTIVATION_ORDER)
        if narrow or rounded:
            raise Unsupported("Marlin rounds its activations to 8 bits")
        self.stored = (
            Matrix(layer.w13_weight, held.w1_scale, held.w1_zp, held.w1_bias),
            Matrix(layer.w2_weight, held.w2_scale, held.w2_zp, held.w2_bias),
        )
        hidden, self._width = layer.hidden_size, _MARLIN_ROW_INPUTS * layer.w2_weight.shape[1]
        self._format = "mxfp4"
        if held.use_int4_w4a16:
            self._format = integer_format(hidden // held.w1_scale.shape[1], held.w1_zp is not None)
        self._attach(name, layer, "forward_modular")
        self._layouts = [
            Marlin(n, k, self._format, layer.params_dtype, self._device)
            for n, k in ((2 * self._width, hidden), (hidden, self._width))
        ]
        for layout, matrix in zip(self._layouts, self.stored, strict=True):
            layout.require_plain(matrix, matrix.words.shape[:1])

    def read(self) -> Sequence[Matrix]:
        return [each.read(matrix) for each, matrix in zip(self._layouts, self.stored, strict=True)]

    def redirected(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        if self.router.takes(x.shape[0]):
            return self.router.run_tuned(self, (x, topk_weights, topk_ids))
        return self.original(x, topk_weights, topk_ids, shared_experts, shared_experts_input)


class TritonExpertsSite(_PackedExpertsSite):
    """vLLM's kernel also picks the experts, so its operands are the hidden states and the logits.

    On our side vLLM's usual router picks them, and is timed with the bundle.
    """

    row_operands, _format = 2, "mxfp4"

    def __init__(self, name: str, layer: nn.Module) -> None:
        held = layer.quant_method.moe_quant_config
        self._renormalize = layer.quant_method.moe_kernel.fused_experts.renormalize
        self._swizzled = (
            (layer.w13_weight, held.w1_precision.weight_scale),
            (layer.w2_weight, held.w2_precision.weight_scale),
        )
        self.stored = [
            Matrix(codes.storage.data, scales.storage.data, None, bias)
            for (codes, scales), bias in zip(
                self._swizzled, (held.w1_bias, held.w2_bias), strict=True
            )
        ]
        self._width = layer.w2_weight.shape[1]
        if "x_scale" in inspect.signature(layer.forward_monolithic).parameters:  # vLLM 0.36
            raise Unsupported("it is on Triton in this release; --moe-backend marlin is served")
        self._attach(name, layer, "forward_monolithic")

    def read(self) -> Sequence[Matrix]:
        matrices, format = [], WEIGHT_FORMATS[self._format]
        for (codes, scales), stored in zip(self._swizzled, self.stored, strict=True):
            experts, k, n = codes.shape
            words = stored.words.new_empty((experts, n, k // WORD_CODES), dtype=torch.int32)
            at_once = max(1, _UNSWIZZLED_BYTES // words[0].nbytes)
            for theirs, ours in zip(stored.words.split(at_once), words.split(at_once), strict=True):
                pairs = codes.storage.layout.unswizzle_data(theirs).mT[:, :n, : k // 2]
                in_order = to_words(nibbles(pairs).view(-1, k))
                ours.copy_(scatter_bits(in_order, format).view(ours.shape))
            groups = k // format.group
            exponents = scales.storage.layout.unswizzle_data(stored.scales)[:, :groups, :n]
            exponents = exponents.clone(memory_format=torch.contiguous_format)
            bias = None if stored.bias is None else stored.bias.to(self._layer.params_dtype)
            matrices.append(Matrix(words, exponents, None, bias))
        return matrices

    def redirected(  # type: ignore[override]
        self, x: Tensor, router_logits: Tensor | None = None, input_ids: Tensor | None = None
    ) -> Tensor:
        if self.router.takes(x.shape[0]):
            return self.router.run_tuned(self, (x, router_logits))
        return self.original(x, router_logits, input_ids)

    def sample(self, tokens: int, generator: Generator) -> Operands:
        """Logits without a tie, which the two routers might break in different ways."""
        x, weights, ids = super().sample(tokens, generator)
        logits = x.new_full((tokens, self._layer.global_num_experts), -8)
        return x, logits.scatter_(1, ids.long(), weights.to(x.dtype))

    def tuned(self, dispatcher: Dispatcher, operands: Operands) -> Tensor:
        x, logits = operands
        weights, ids, _ = fused_topk(x, logits, self._layer.top_k, self._renormalize)
        return super().tuned(dispatcher, (x, weights, ids))


_SITES: dict[str, type[MarlinExpertsSite | TritonExpertsSite]] = {
    "MarlinExperts": MarlinExpertsSite,
    "OAITritonMxfp4ExpertsMonolithic": TritonExpertsSite,
}
