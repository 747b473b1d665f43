"""Replacements for the expert layers of mixture-of-experts models, as grouped GEMMs or whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tiletune.integrations.transformers.gates import find_activation
from tiletune.integrations.transformers.replacement import Random, Replacement
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch import infer_problem, moe_fallback, operators
from tiletune.serving.pytorch.moe_call import MoeCall
from tiletune.serving.pytorch.moe_fallback import sort_by_expert
from tiletune.space.problem import Problem


class _Experts(Replacement):
    """A module with an up projection and a down projection for each expert."""

    def weights(self) -> list[Tensor]:
        """Returns both projections as [experts,k,n], without a copy."""
        return self.matrices()

    def problems(self) -> list[list[Problem]]:
        return [_grouped_problems(weights) for weights in self.weights()]

    def gated_mlp(self, rows: Tensor, offsets: Tensor, act_fn: Callable[..., Tensor]) -> Tensor:
        """Applies experts without biases to rows that are sorted by expert."""
        gate_up, down = self.weights()
        gate, up = self.multiply("grouped_mm", (rows, gate_up, offsets)).chunk(2, -1)
        return self.multiply("grouped_mm", (up * act_fn(gate), down, offsets))


class RoutedExperts(_Experts):
    """Transformers' common experts, called with tokens, their experts and their routing weights."""

    argument_count = 3

    @staticmethod
    def recognises(module: Any) -> bool:
        flags = ("has_gate", "has_bias", "is_transposed")
        return all(hasattr(module, flag) for flag in flags) and _has_stacks(module, _names(module))

    def matrices(self) -> list[Tensor]:
        return [getattr(self.module, name) for name in _names(self.module)]

    def weights(self) -> list[Tensor]:
        stored = self.matrices()
        return stored if self.module.is_transposed else [each.transpose(1, 2) for each in stored]

    def examples(self, random: Random) -> list[tuple[Tensor, ...]]:
        experts, k, _ = self.weights()[0].shape
        # Transformers may copy an expert's weights for each row, so there are few rows.
        x = random(4, k)
        pairs = [[0, experts - 1], [experts // 2, 0], [experts - 1, 1], [1, 0]]
        chosen = torch.tensor(pairs, device=x.device)[:, :experts].clamp(max=experts - 1)
        shares = torch.linspace(0.2, 0.9, chosen.numel(), device=x.device).view_as(chosen)
        return [(x, chosen, shares.to(x.dtype))]

    def accepts(self, *arguments: Any) -> bool:
        x, top_k_index, top_k_weights = arguments
        if not super().accepts(*arguments):
            return False
        return bool(x.dim() == top_k_index.dim() == 2 and top_k_weights.shape == top_k_index.shape)

    def compute(self, *arguments: Any) -> Any:
        """Sorts the tokens by expert, multiplies twice, and adds up each token's results."""
        (x, top_k_index, top_k_weights), module = arguments, self.module
        (tokens, top_k), experts = top_k_index.shape, module.down_proj.shape[0]
        chosen, order, offsets, places = sort_by_expert(top_k_index, experts)

        def project(rows: Tensor, weights: Tensor, name: str) -> Tensor:
            rows = self.multiply("grouped_mm", (rows, weights, offsets))
            if module.has_bias:
                rows = rows + getattr(module, f"{name}_bias")[chosen.clamp(max=experts - 1)]
            return rows

        up, down = self.weights()
        rows = project(x[order // top_k], up, _names(module)[0])
        rows = module._apply_gate(rows) if module.has_gate else module.act_fn(rows)
        rows = project(rows, down, "down_proj")
        weighted = rows[places].unflatten(0, (tokens, top_k)) * top_k_weights[..., None]
        # Under expert parallelism, an index past the last expert marks a row that nothing wrote.
        weighted.masked_fill_(top_k_index[..., None] >= experts, 0)
        return weighted.sum(1).to(x.dtype)


class ExpertLayer(RoutedExperts):
    """The same experts as one call of `Table.moe`.

    Attributes:
        activation: The one that the module's gate computes, or None if the kernels lack it.
    """

    def __init__(self, dispatcher: Dispatcher | None, module: nn.Module) -> None:
        super().__init__(dispatcher, module)
        up = self.weights()[0]
        self.activation = (
            find_activation(module, up.shape[2], up.device) if module.has_gate else None
        )

    def problems(self) -> list[list[Problem]]:
        """Their top_k is arbitrary too, since only a call tells it."""
        if self.activation is None:
            return [[]]
        x = torch.empty(2, self.weights()[0].shape[1], dtype=self.dtype, device="meta")
        ids = torch.empty(2, 1, dtype=torch.int32, device="meta")
        return [list(self._layer(x, ids, ids.float()).problems())]

    def compute(self, *arguments: Any) -> Any:
        if self.dispatcher is None:
            return moe_fallback.moe(self._layer(*arguments))
        return operators.call_moe(self.dispatcher, self._layer(*arguments))

    def _layer(self, x: Tensor, ids: Tensor, shares: Tensor) -> MoeCall:
        module = self.module
        w13, w2 = module.gate_up_proj, module.down_proj
        if module.is_transposed:
            w13, w2 = w13.transpose(1, 2), w2.transpose(1, 2)
        up_bias = module.gate_up_proj_bias if module.has_bias else None
        down_bias = module.down_proj_bias if module.has_bias else None
        tensors = x, w13, w2, ids, shares, None, None, up_bias, down_bias
        return MoeCall(*tensors, str(self.activation), False)


class BatchedExperts(_Experts):
    """Llama 4's experts, called with an equal number of rows for each expert."""

    @staticmethod
    def recognises(module: Any) -> bool:
        stacked = _has_stacks(module, ("gate_up_proj", "down_proj"))
        return stacked and hasattr(module, "act_fn") and not hasattr(module, "is_transposed")

    def matrices(self) -> list[Tensor]:
        return [self.module.gate_up_proj, self.module.down_proj]

    def examples(self, random: Random) -> list[tuple[Tensor, ...]]:
        experts, k, _ = self.module.gate_up_proj.shape
        return [(random(2 * experts, k),)]

    def accepts(self, *arguments: Any) -> bool:
        x, experts = arguments[0], self.module.down_proj.shape[0]
        return super().accepts(x) and x.dim() == 2 and x.shape[0] % experts == 0

    def compute(self, *arguments: Any) -> Any:
        x, experts = arguments[0], self.module.down_proj.shape[0]
        numbers = torch.arange(1, experts + 1, dtype=torch.int32, device=x.device)
        return self.gated_mlp(x, numbers * (x.shape[0] // experts), self.module.act_fn)


class InputScaledMoe(_Experts):
    """Llama 4's MoE block, in which the router's score scales an expert's input.

    Transformers sends every token to every expert, as zeros where the router did not choose it.
    This multiplies only the chosen rows, which is the product that engines run and `--model` tunes.
    """

    @staticmethod
    def recognises(module: Any) -> bool:
        parts = ("experts", "router", "shared_expert", "top_k")
        complete = all(hasattr(module, part) for part in parts)
        return complete and BatchedExperts.recognises(module.experts)

    def matrices(self) -> list[Tensor]:
        return [self.module.experts.gate_up_proj, self.module.experts.down_proj]

    def examples(self, random: Random) -> list[tuple[Tensor, ...]]:
        return [(random(2, 3, self.matrices()[0].shape[1]),)]

    def accepts(self, *arguments: Any) -> bool:
        experts = self.module.experts  # `compute` does not call it, so its hooks would not run
        hooked = experts._forward_hooks or experts._forward_pre_hooks
        return not hooked and super().accepts(*arguments)

    def compute(self, *arguments: Any) -> Any:
        module, x = self.module, arguments[0].reshape(-1, arguments[0].shape[-1])
        scores, logits = module.router(x)
        top_k_scores, top_k_index = scores.topk(module.top_k)
        _, order, offsets, places = sort_by_expert(top_k_index, scores.shape[1])
        rows = x[order // module.top_k] * top_k_scores.flatten()[order, None]
        rows = self.gated_mlp(rows, offsets, module.experts.act_fn)
        routed = rows[places].unflatten(0, top_k_index.shape).sum(1)
        return module.shared_expert(x) + routed, logits


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _has_stacks(module: Any, names: tuple[str, ...]) -> bool:
    stacks = [getattr(module, name, None) for name in names]
    return all(isinstance(each, Tensor) and each.dim() == 3 for each in stacks)


def _grouped_problems(weights: Tensor) -> list[Problem]:
    x = torch.empty(2, weights.shape[1], dtype=weights.dtype, device="meta")
    offsets = torch.empty(len(weights), dtype=torch.int32, device="meta")
    return [each.problem for each in infer_problem.grouped_mm(x, weights, offsets)]
