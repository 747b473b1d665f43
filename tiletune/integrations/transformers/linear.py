"""Replacements for dense layers: `nn.Linear`, its subclasses, and Transformers' `Conv1D`."""

from typing import Any

import torch
from torch import Tensor, nn

from tiletune.integrations.transformers.replacement import Random, Replacement
from tiletune.serving.pytorch import infer_problem, operators
from tiletune.serving.pytorch.suitability import suits_kernels
from tiletune.space.problem import Problem


class Linear(Replacement):
    """A layer whose weight is stored as [n,k]."""

    @staticmethod
    def recognises(module: Any) -> bool:
        return isinstance(module, nn.Linear) and _has_matrix(module)

    def weight(self) -> Tensor:
        """Returns the weight as [n,k], without a copy."""
        return self.module.weight

    def matrices(self) -> list[Tensor]:
        return [self.module.weight]

    def problems(self) -> list[list[Problem]]:
        return [linear_problems(self.weight(), self.module.bias is not None)]

    def examples(self, random: Random) -> list[tuple[Tensor, ...]]:
        k = self.weight().shape[1]
        return [(random(8, k),), (random(2, 3, k),)]

    def accepts(self, *arguments: Any) -> bool:
        x, weight = arguments[0], self.module.weight  # kept short: every layer pays for it
        if not (isinstance(x, Tensor) and suits_kernels((x, weight, self.module.bias))):
            return False
        return bool(x.dtype == self.dtype and weight.dtype == self.dtype)

    def compute(self, *arguments: Any) -> Any:
        tensors = arguments[0], self.weight(), self.module.bias
        if self.dispatcher is None:
            return self.multiply("linear", tensors)
        return operators.call_suitable(self.dispatcher, "linear", tensors)


class Conv1D(Linear):
    """The dense layer of GPT-2 and its relatives, whose weight is stored as [k,n]."""

    @staticmethod
    def recognises(module: Any) -> bool:
        named = any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)
        return named and _has_matrix(module) and hasattr(module, "bias")

    def weight(self) -> Tensor:
        return self.module.weight.t()


def linear_problems(weight: Tensor, has_bias: bool) -> list[Problem]:
    """Returns the problems that could serve an [n,k] weight, with an arbitrary m."""
    n, k = weight.shape
    x, bias = (torch.empty(shape, dtype=weight.dtype, device="meta") for shape in ((2, k), (n,)))
    return [each.problem for each in infer_problem.linear(x, weight, bias if has_bias else None)]


def _has_matrix(module: nn.Module) -> bool:
    """Whether the weight is stored, and not computed for each call as a pruned one is."""
    weight = module._parameters.get("weight")
    return weight is not None and not nn.parameter.is_lazy(weight) and weight.dim() == 2
