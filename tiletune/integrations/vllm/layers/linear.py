"""16-bit Linear layers and `lm_head`."""

from typing import Any

import torch
from torch import Generator, Tensor, nn
from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from tiletune.integrations.vllm.dense_site import DenseSite
from tiletune.integrations.vllm.site import Operands, Site, Unsupported
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch import infer_problem, operators

_PLAIN_PRODUCTS = (UnquantizedLinearMethod.apply, UnquantizedEmbeddingMethod.apply)


def linear_site(name: str, layer: nn.Module, dtype: torch.dtype) -> Site | None:
    is_plain = type(layer.quant_method).apply in _PLAIN_PRODUCTS
    return LinearSite(name, layer) if is_plain else None


def fused_bias(layer: nn.Module) -> Tensor | None:
    """The bias that a layer passes with its product. Of the ranks that sum one, the first does."""
    is_later_term = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    if is_later_term or getattr(layer, "skip_bias_add", False):
        return None
    return getattr(layer, "bias", None)


class LinearSite(DenseSite):
    """Redirects `apply` of the layer's method."""

    def __init__(self, name: str, layer: nn.Module) -> None:
        super().__init__(name, layer.quant_method, "apply")
        weight = layer.weight
        if weight.dtype not in (torch.bfloat16, torch.float16):
            raise Unsupported(f"its weight is {weight.dtype}, and not bf16 or f16")
        self._layer, self.dtype, self._weight_shape = layer, weight.dtype, tuple(weight.shape)
        x = weight.new_empty(2, weight.shape[-1])
        inferred = next(infer_problem.linear(x, weight, fused_bias(layer)), None)
        if inferred is None:
            raise Unsupported("its weight or bias has a layout that no kernel reads")
        self.problem, self.stock_kernel = inferred.problem, type(layer.quant_method).__name__

    def redirected(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight, k = layer.weight, self._weight_shape[1]
        fits = x.dtype == self.dtype and weight.shape == self._weight_shape
        if not (fits and self.intercepts(x.numel() // k, bias)):
            return self.original(layer, x, bias)
        if x.dim() == 2:
            return self.compute((x, weight, None, None, bias))
        rows = self.compute((x.reshape(-1, k), weight, None, None, bias))
        return rows.view(*x.shape[:-1], self._weight_shape[0])

    def sample(self, tokens: int, generator: Generator) -> Operands:
        weight = self._layer.weight
        x = weight.new_empty(tokens, self.problem.k).normal_(generator=generator)
        return x, weight, None, None, fused_bias(self._layer)

    def stock(self, operands: Operands) -> Tensor:
        x, weight, _, _, bias = operands
        return self.original(WithWeights(self._layer, weight=weight), x, bias)

    def tuned(self, dispatcher: Dispatcher, operands: Operands) -> Tensor:
        x, weight, _, _, bias = operands
        return operators.call(dispatcher, "linear", (x, weight, bias))


class WithWeights:
    """A layer, seen with the weights of an equal one."""

    def __init__(self, layer: nn.Module, **weights: Tensor) -> None:
        vars(self).update(weights, _layer=layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
