"""Linear layers of GPTQ, AWQ and compressed-tensors checkpoints, on Machete or Marlin."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.compiler import is_dynamo_compiling
from vllm.scalar_type import scalar_types

from tiletune.integrations.vllm.dense_site import DenseSite
from tiletune.integrations.vllm.layers.linear import WithWeights, fused_bias
from tiletune.integrations.vllm.layers.packed_layouts import (
    ACTIVATION_ORDER,
    Machete,
    Marlin,
    integer_format,
)
from tiletune.integrations.vllm.repacked_site import Matrix, RepackedSite
from tiletune.integrations.vllm.site import Operands, Site, Unsupported
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch import operators
from tiletune.serving.pytorch.packed.tensors import ACTIVATION_TYPES
from tiletune.space.problem import Problem

_LAYOUTS: dict[str, type[Machete | Marlin]] = {
    "MacheteLinearKernel": Machete,
    "MarlinLinearKernel": Marlin,
}
_BUFFERS = ("tiletune_words", "tiletune_scales", "tiletune_zeros")


def packed_site(name: str, layer: nn.Module, dtype: torch.dtype) -> Site | None:
    kernel: Any = getattr(getattr(layer, "scheme", None) or layer.quant_method, "kernel", None)
    if not hasattr(kernel, "w_q_name"):
        return None
    config = kernel.config
    if config.weight_type != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
        raise Unsupported(f"its weights are {config.weight_type}, and not 4-bit integers")
    if config.act_type not in ACTIVATION_TYPES:
        raise Unsupported(f"its activations are {config.act_type}, and not bf16 or f16")
    if getattr(config, "has_g_idx", False):  # vLLM 0.36 does not load such weights
        raise Unsupported(ACTIVATION_ORDER)
    if type(kernel).__name__ not in _LAYOUTS:
        raise Unsupported(f"{type(kernel).__name__} keeps its weight in a format of its own")
    return PackedLinearSite(name, layer, kernel)


class PackedLinearSite(DenseSite, RepackedSite):
    """Redirects `apply_weights` of the layer's kernel.

    Its operands are x, the codes, their scales, their zero points and the bias. They are in vLLM's
    layout until `repack`, and in ours from then on.
    """

    row_operands = 1

    def __init__(self, name: str, layer: nn.Module, kernel: Any) -> None:
        super().__init__(name, kernel, "apply_weights")
        config, bias = kernel.config, fused_bias(layer)
        self._layer, self.dtype, self.stock_kernel = layer, config.act_type, type(kernel).__name__
        self._k, n = config.partition_weight_shape
        self._format = integer_format(config.group_size, config.zero_points)
        self._names = kernel.w_q_name, kernel.w_s_name, config.zero_points and kernel.w_zp_name
        words, scales, zeros = self._weights(layer)
        self.stored = [Matrix(words, scales, zeros, bias)]
        self._layout = _LAYOUTS[self.stock_kernel](
            n, self._k, self._format, self.dtype, words.device
        )
        self._layout.require_plain(self.stored[0])
        self.problem = Problem.gemm(
            *(1, n, self._k),
            dtype=ACTIVATION_TYPES[self.dtype],
            bias=bias is not None,
            weight_format=self._format,
        )

    def read(self) -> Sequence[Matrix]:
        return [self._layout.read(self.stored[0])]

    def repack(self) -> None:
        super().repack()
        (theirs,), (ours,) = self.stored, self.packed
        if theirs.bias is not None:  # the layer passes it with each call
            theirs.bias.data.copy_(ours.bias)
        for name, tensor in zip(_BUFFERS, ours[:3], strict=True):
            self._layer.register_buffer(name, tensor, persistent=False)
        self._names = _BUFFERS

    def redirected(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        m = x.numel() // self._k
        if self.is_repacked:
            if not is_dynamo_compiling():
                self.router.takes(m)  # it always does, but a recording counts the call
        elif not self.intercepts(m, bias):
            return self.original(layer, x, bias)
        if x.dim() == 2:
            return self.compute((x, *self._weights(layer), bias))
        rows = self.compute((x.reshape(-1, self._k), *self._weights(layer), bias))
        return rows.view(*x.shape[:-1], self._n)

    def sample(self, tokens: int, generator: Generator) -> Operands:
        x = torch.empty(tokens, self._k, dtype=self.dtype, device=self._layout.device)
        return x.normal_(generator=generator), *self.stored[0]

    def stock(self, operands: Operands) -> Tensor:
        x, *weights, bias = operands
        named = {name: each for name, each in zip(self._names, weights, strict=True) if name}
        return self.original(WithWeights(self._layer, **named), x, bias)

    def tuned(self, dispatcher: Dispatcher, operands: Operands) -> Tensor:
        tensors = operands if self.is_repacked else (operands[0], *self.packed[0])
        return operators.call(dispatcher, "packed_linear", tensors, (self._format,))

    def _weights(self, layer: nn.Module) -> tuple[Tensor, Tensor, Tensor | None]:
        words, scales, zeros = self._names
        return (
            getattr(layer, words),
            getattr(layer, scales),
            getattr(layer, zeros) if zeros else None,
        )
