"""Making a Transformers model's Linear and expert layers call a bundle."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tiletune.integrations.transformers.fused_linear import Joined
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch import infer_problem, operators

# What `--model` tunes as qkv and as gate_up.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))

# A product that was tuned at any m has a kernel for one of these.
_ROWS = [1 << power for power in range(1, 31)]


def swap(dispatcher: Dispatcher, model: nn.Module, join: bool) -> list[str]:
    """The names of the modules that were changed. Each gets a `forward` of its own."""
    forwards: dict[nn.Module, Any] = {}
    for module in model.modules():  # parents come first
        for names in SIBLINGS if join else ():
            layers: list[Any] = [getattr(module, name, None) for name in names]
            if _can_join(layers) and _has_linear(dispatcher, layers):
                joined = Joined(dispatcher, module, layers)
                forwards |= {layer: partial(joined.forward, i) for i, layer in enumerate(layers)}
        if module not in forwards and _is_linear(module) and _has_linear(dispatcher, [module]):
            forwards[module] = partial(_linear, dispatcher, module)
        elif _is_experts(module) and _has_experts(dispatcher, module):
            forwards[module] = partial(_experts, dispatcher, module)
    for module, forward in forwards.items():
        module.forward = forward
    return [name for name, module in model.named_modules() if module in forwards]


def _is_plain(module: nn.Module) -> bool:
    """Offloaded, quantised, sharded and already swapped layers are left as they are."""
    parameters = module.parameters(recurse=False)
    plain = all(type(each) in operators.PLAIN and not each.is_meta for each in parameters)
    return plain and "forward" not in vars(module)


def _is_linear(module: Any) -> bool:
    return type(module) is nn.Linear and _is_plain(module)


def _is_experts(module: nn.Module) -> bool:
    """The attributes are those that Transformers gives every class of experts."""
    marks = ("has_gate", "has_bias", "is_transposed", "down_proj")
    return all(hasattr(module, mark) for mark in marks) and _is_plain(module)


def _can_join(layers: list[Any]) -> bool:
    if not all(map(_is_linear, layers)):
        return False
    kinds = {(e.in_features, e.bias is None, e.weight.dtype, e.weight.device) for e in layers}
    return len(kinds) == 1


def _has_linear(dispatcher: Dispatcher, layers: list[Any]) -> bool:
    first, n = layers[0], sum(layer.out_features for layer in layers)
    empty = partial(torch.empty, dtype=first.weight.dtype, device="meta")
    x, weight = empty(_ROWS[0], first.in_features), empty(n, first.in_features)
    weight = weight if len(layers) > 1 else first.weight
    return _has_any(
        dispatcher, infer_problem.linear(x, weight, None if first.bias is None else empty(n))
    )


def _has_experts(dispatcher: Dispatcher, module: nn.Module) -> bool:
    for name in _projections(module):
        weights = _weights(module, name)
        x = torch.empty(_ROWS[0], weights.shape[1], dtype=weights.dtype, device="meta")
        offsets = torch.empty(len(weights), dtype=torch.int32, device="meta")
        if not _has_any(dispatcher, infer_problem.grouped_mm(x, weights, offsets)):
            return False
    return True


def _has_any(dispatcher: Dispatcher, readings: Iterable[infer_problem.Reading]) -> bool:
    problems = (replace(each.problem, m=m) for each in readings for m in _ROWS)
    return any(map(dispatcher.library.plan, problems))


def _linear(dispatcher: Dispatcher, module: nn.Module, input: Tensor) -> Tensor:
    return operators.call(dispatcher, "linear", (input, module.weight, module.bias))


def _projections(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _weights(module: nn.Module, name: str) -> Tensor:
    """As [experts, k, n]."""
    weights: Tensor = getattr(module, name)
    return weights if module.is_transposed else weights.transpose(1, 2)


def _experts(
    dispatcher: Dispatcher,
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Any:
    """Sort the tokens by expert, multiply twice, and add up each token's weighted results."""
    if not operators.suits_kernels([hidden_states, module.down_proj]):
        return type(module).forward(module, hidden_states, top_k_index, top_k_weights)
    (tokens, top_k), experts = top_k_index.shape, module.down_proj.shape[0]
    chosen, order = top_k_index.flatten().sort()
    counting = torch.arange(experts + tokens * top_k, device=order.device)
    offsets = torch.searchsorted(chosen, counting[:experts], right=True, out_int32=True)

    def project(rows: Tensor, name: str) -> Tensor:
        rows = operators.call(dispatcher, "grouped_mm", (rows, _weights(module, name), offsets))
        if module.has_bias:
            rows = rows + getattr(module, f"{name}_bias")[chosen.clamp(max=experts - 1)]
        return rows

    up, down = _projections(module)
    rows = project(hidden_states[order // top_k].to(module.down_proj.dtype), up)
    rows = project(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), down)
    places = torch.empty_like(order).scatter_(0, order, counting[: tokens * top_k])
    weighted = rows[places].unflatten(0, (tokens, top_k)) * top_k_weights[..., None]
    # Under expert parallelism, an index past the last expert marks a row that nothing wrote.
    weighted.masked_fill_(top_k_index[..., None] >= experts, 0)
    return weighted.sum(1).to(hidden_states.dtype)
