"""fp8 Linear layers, with a scale for the tensor, for each row, or for each block.

Only the product is redirected. vLLM still quantizes the activations, so its compiler still fuses
that with the norm or the activation before it.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Generator, Tensor, nn

from tiletune.integrations.vllm.dense_site import DenseSite
from tiletune.integrations.vllm.layers.linear import fused_bias
from tiletune.integrations.vllm.site import Operands, Site, Unsupported
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch import infer_problem, operators

_PROBED_TOKENS = 3  # with one token, a scale for each row looks like one for the tensor


def fp8_site(name: str, layer: nn.Module, dtype: torch.dtype) -> Site | None:
    # compressed-tensors and Quark keep the kernel in a scheme, and the others in the method.
    kernel = getattr(getattr(layer, "scheme", None) or layer.quant_method, "fp8_linear", None)
    if kernel is None:
        return None
    weight = getattr(layer, "weight", None)
    if weight is not None and weight.dtype == torch.float8_e4m3fn and weight.dim() == 2:
        for kind in (BlockScaledSite, ScaledSite):
            if hasattr(kernel, kind.method):
                return kind(name, layer, kernel, dtype)
    raise Unsupported(f"{type(kernel).__name__} keeps its weight in a format of its own")


class _Reached(Exception):
    """Carries the arguments of a kernel's product out of the layer."""


class _Fp8Site(DenseSite):
    method: str

    def __init__(self, name: str, layer: nn.Module, kernel: Any, dtype: torch.dtype) -> None:
        super().__init__(name, kernel, self.method)
        self._layer, self._kernel, self.dtype = layer, kernel, dtype
        self._weight_shape = tuple(layer.weight.shape)
        n, self._k = kernel.config.weight_shape
        self.stock_kernel = type(kernel).__name__
        operands = self.sample(_PROBED_TOKENS, torch.Generator(layer.weight.device))
        a, b, scale_a, scale_b, bias = self._for_scaled_mm(operands)
        inferred = next(infer_problem.scaled_mm(a, b, scale_a, scale_b, bias, False, dtype), None)
        if inferred is None or inferred.problem.n != n:
            raise Unsupported(
                f"{self.stock_kernel} pads its weight, or has scales that no kernel reads"
            )
        self.problem, self.quantizes = inferred.problem, scale_a is None

    def sample(self, tokens: int, generator: Generator) -> Operands:
        """Lets vLLM quantize the activations, and stops it at the product."""

        def stop(**arguments: Any) -> NoReturn:
            raise _Reached(*(arguments.get(name) for name in ("A", "B", "As", "Bs", "bias")))

        layer = self._layer
        x = layer.weight.new_empty(tokens, self._k, dtype=self.dtype).normal_(generator=generator)
        try:
            with patch.object(self._kernel, self.method, stop):
                layer.quant_method.apply(layer, x, fused_bias(layer))
        except _Reached as reached:
            if len(reached.args[0]) != tokens:
                raise Unsupported(f"{self.stock_kernel} pads its activations") from None
            return reached.args
        raise Unsupported(f"{self.stock_kernel} does not go through {self.method}")

    def tuned(self, dispatcher: Dispatcher, operands: Operands) -> Tensor:
        tensors = self._for_scaled_mm(operands)
        return operators.call(dispatcher, "scaled_mm", tensors, (False, self.dtype))

    @abstractmethod
    def _for_scaled_mm(self, operands: Operands) -> Operands:
        """Views of vLLM's operands, as `Table.scaled_mm` takes them."""


class ScaledSite(_Fp8Site):
    """Scales for the tensor or for each row. The weight is [k,n], and its scales [n,1] or one."""

    method = "apply_scaled_mm"

    def redirected(
        self,
        *,
        A: Tensor,
        B: Tensor,
        out_dtype: torch.dtype,
        As: Tensor,
        Bs: Tensor,
        bias: Tensor | None,
        output_shape: Sequence[int],
    ) -> Tensor:
        fits = out_dtype == self.dtype and B.shape == self._weight_shape
        if fits and self.intercepts(A.shape[0], bias):
            return self.compute((A, B, As, Bs, bias)).view(*output_shape)
        return self.original(
            A=A, B=B, out_dtype=out_dtype, As=As, Bs=Bs, bias=bias, output_shape=output_shape
        )

    def stock(self, operands: Operands) -> Tensor:
        a, b, scale_a, scale_b, bias = operands
        shape = [a.shape[0], b.shape[1]]
        return self.original(
            A=a, B=b, out_dtype=self.dtype, As=scale_a, Bs=scale_b, bias=bias, output_shape=shape
        )

    def _for_scaled_mm(self, operands: Operands) -> Operands:
        a, b, scale_a, scale_b, bias = operands
        return a, b, scale_a, scale_b.reshape(1, -1), bias


class BlockScaledSite(_Fp8Site):
    """The weight is [n,k], and vLLM adds the bias afterwards. Some kernels take a 16-bit A."""

    method = "apply_block_scaled_mm"

    def redirected(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        if B.shape == self._weight_shape and self.intercepts(A.shape[0], None):
            return self.compute((A, B, As, Bs, None))
        return self.original(A=A, B=B, As=As, Bs=Bs)

    def stock(self, operands: Operands) -> Tensor:
        a, b, scale_a, scale_b, _ = operands
        return self.original(A=a, B=b, As=scale_a, Bs=scale_b)

    def _for_scaled_mm(self, operands: Operands) -> Operands:
        a, b, scale_a, scale_b, _ = operands
        return a, b.t(), scale_a if a.dtype == b.dtype else None, scale_b.t(), None
