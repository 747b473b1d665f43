"""Finds the layers of a Transformers model that a bundle serves, and replaces their `forward`."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import nn

from tiletune.errors import TiletuneError
from tiletune.integrations.transformers.equivalence import find_difference, is_own_forward
from tiletune.integrations.transformers.experts import (
    BatchedExperts,
    ExpertLayer,
    InputScaledMoe,
    RoutedExperts,
)
from tiletune.integrations.transformers.fused_linear import FusedGroup, FusedLinear
from tiletune.integrations.transformers.linear import Conv1D, Linear, linear_problems
from tiletune.integrations.transformers.replacement import Replacement
from tiletune.integrations.transformers.result import SwapResult
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.pytorch.suitability import is_plain_type
from tiletune.space.problem import Problem

KINDS: tuple[type[Replacement], ...] = (
    Linear,
    Conv1D,
    RoutedExperts,
    BatchedExperts,
    InputScaledMoe,
)

# Layers that engines run as one GEMM and `--model` tunes as one, in the order of their rows.
SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_proj.linear", "k_proj.linear", "v_proj.linear"),
    ("query", "key", "value"),
    ("query_proj", "key_proj", "value_proj"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    ("Wq", "Wk", "Wv"),
    ("project_q", "project_k", "project_v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)

# Here q has another input than k and v, so a fused product would be computed twice.
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn")

_NOT_PLAIN = "its weights are quantised, sharded, sparse or of another special tensor type"

# A product that was tuned at any m has a kernel for one of these.
_ROWS = [1 << power for power in range(1, 31)]


def swap(
    dispatcher: Dispatcher, tuned: Sequence[Problem], model: nn.Module, join: bool
) -> SwapResult:
    """Gives a new `forward` to each module that the bundle serves. See `Table.swap`."""
    if not isinstance(model, nn.Module):
        raise TiletuneError(
            f"swap needs a torch.nn.Module, not a {type(model).__name__}; pass the model itself"
        )
    planner = _Planner(dispatcher, tuned)
    for name, module in model.named_modules():  # parents come first
        if join and not _CROSS_ATTENTION.search(name):
            for names in SIBLINGS:
                planner.consider_group(module, [_child(module, each) for each in names])
        planner.consider(module)

    for module, replacement in planner.replacements.items():
        module.forward = replacement
    for parent, layers in planner.groups:
        parent.forward = group = FusedGroup(dispatcher, parent, layers)
        for index, layer in enumerate(layers):
            layer.forward = FusedLinear(group, index)

    named = list(model.named_modules())
    used = {_key(problem) for _, module in named for problem in planner.served_by(module)}
    used |= _same_layers(tuned, used)
    return SwapResult(
        [name for name, module in named if planner.takes(module)],
        {name: planner.reasons[module] for name, module in named if module in planner.reasons},
        list({_key(each): each for each in tuned if _key(each) not in used}.values()),
    )


class _Planner:
    """Decides what to do with each module. It changes nothing in the model.

    Attributes:
        replacements: The new `forward` of each module that runs alone.
        groups: The layers to fuse, with their parent.
        reasons: Why a module that has a tuned size is left alone.
    """

    def __init__(self, dispatcher: Dispatcher, tuned: Sequence[Problem]) -> None:
        self.dispatcher = dispatcher
        self.replacements: dict[nn.Module, Replacement] = {}
        self.groups: list[tuple[nn.Module, list[nn.Module]]] = []
        self.reasons: dict[nn.Module, str] = {}
        self._fused: set[nn.Module] = set()
        self._tuned_sizes = {
            (each.n, each.k, each.groups): each for each in tuned if not each.top_k
        }
        self._top_ks = {each.top_k for each in tuned if each.top_k}
        self._has_kernel: dict[Problem, bool] = {}
        self._differences: dict[Hashable, str | None] = {}

    def takes(self, module: nn.Module) -> bool:
        """Whether the module is to be swapped."""
        return module in self.replacements or module in self._fused

    def consider(self, module: nn.Module) -> None:
        """Plans to swap the module, or notes why not."""
        kind = next((kind for kind in KINDS if kind.recognises(module)), None)
        if kind is None or self.takes(module) or self._is_swapped(module):
            return
        replacement = kind(self.dispatcher, module)
        if unreadable := [each for each in replacement.matrices() if not _is_plain(each)]:
            sizes = {(n, k) for n, k, _ in self._tuned_sizes}
            if any({w.shape[-2:], w.shape[:-3:-1]} & sizes for w in unreadable):
                self.reasons[module] = _NOT_PLAIN
            return
        if kind is RoutedExperts and self._top_ks:
            layer = ExpertLayer(self.dispatcher, module)
            if self._served(*layer.problems()):
                if not (obstacle := self._obstacle(layer)):
                    self.replacements[module] = layer
                    return
                self.reasons[module] = obstacle
        missing = [problems for problems in replacement.problems() if not self._served(problems)]
        if reason := self._mismatch(missing) if missing else self._obstacle(replacement):
            self.reasons.setdefault(module, reason)
        elif not missing:
            self.replacements[module] = replacement
            self.reasons.pop(module, None)

    def consider_group(self, parent: nn.Module, layers: list[nn.Module]) -> None:
        """Plans to fuse the layers if they are alike and their fused product was tuned."""
        if not all(map(Linear.recognises, layers)):
            return
        if any(self.takes(layer) or self._is_swapped(layer) for layer in layers):
            return
        kinds = {(e.weight.shape[1], e.weight.dtype, e.weight.device) for e in layers}
        tied = len({id(layer.weight) for layer in layers}) < len(layers)
        if len(kinds) > 1 or tied or not self._served(_fused_problems(layers)):
            return
        obstacles = [self._obstacle(Linear(self.dispatcher, layer)) for layer in layers]
        if any(obstacles):
            for layer, obstacle in zip(layers, obstacles, strict=True):
                self.reasons[layer] = (
                    obstacle or "it was tuned fused with a layer that is left alone"
                )
        else:
            self.groups.append((parent, layers))
            self._fused.update(layers)

    def served_by(self, module: nn.Module) -> Iterable[Problem]:
        """Returns the problems that a module runs with this bundle, after the swap."""
        if not self._is_swapped(module):
            return []
        if isinstance(module.forward, FusedLinear):
            return self._served(_fused_problems(module.forward.group.layers))
        return [each for problems in module.forward.problems() for each in self._served(problems)]

    def _is_swapped(self, module: nn.Module) -> bool:
        forward = vars(module).get("forward")
        return isinstance(forward, Replacement) and forward.dispatcher is self.dispatcher

    def _served(self, problems: list[Problem]) -> list[Problem]:
        if problems and problems[0].top_k:
            problems = [replace(each, top_k=k) for each in problems for k in self._top_ks]
        for problem in problems:
            if problem not in self._has_kernel:
                sizes = (replace(problem, m=m) for m in _ROWS)
                self._has_kernel[problem] = any(map(self.dispatcher.library.plan, sizes))
        return [problem for problem in problems if self._has_kernel[problem]]

    def _mismatch(self, missing: list[list[Problem]]) -> str | None:
        """Explains a product whose size was tuned, but with another layout, dtype or bias."""
        for needed in (problems[0] for problems in missing if problems):
            tuned = self._tuned_sizes.get((needed.n, needed.k, needed.groups))
            if tuned is not None:
                return f"it needs {replace(needed, m=tuned.m)}, and the bundle has {tuned}"
        return None

    def _obstacle(self, replacement: Replacement) -> str | None:
        """Returns why a module whose products were tuned must be left alone, or None."""
        module = replacement.module
        if isinstance(module.forward, Replacement):
            return "another table has swapped it"
        if not is_own_forward(module, module.forward):
            return "its forward has been replaced, as offloading does"
        for parameter in module.parameters():
            if not _is_plain(parameter):
                return _NOT_PLAIN
            if parameter.is_meta:
                return "its weights are not loaded"
        # All plain Linear layers run the same code. Any other module may have settings of its own.
        plain = type(module) is nn.Linear
        kind = (
            (module.weight.dtype, module.bias is None)
            if plain
            else (module, type(replacement).__name__)
        )
        if kind not in self._differences:
            self._differences[kind] = find_difference(replacement)
        return self._differences[kind]


def _child(module: nn.Module, path: str) -> nn.Module | None:
    name, _, rest = path.partition(".")
    child = module._modules.get(name)
    return _child(child, rest) if rest and child is not None else child


def _is_plain(parameter: torch.Tensor) -> bool:
    return is_plain_type(type(parameter)) and parameter.layout is torch.strided


def _fused_problems(layers: list[nn.Module]) -> list[Problem]:
    first, n = layers[0], sum(layer.weight.shape[0] for layer in layers)
    weight = torch.empty(n, first.weight.shape[1], dtype=first.weight.dtype, device="meta")
    return linear_problems(weight, any(layer.bias is not None for layer in layers))


def _same_layers(tuned: Sequence[Problem], used: set[Hashable]) -> set[Hashable]:
    """A layer runs whole or as two grouped products. If one form is used, the other is no waste."""
    keys: set[Hashable] = set()
    for layer in (each for each in tuned if each.kind == "moe"):
        sizes = {(n, k, layer.groups) for n, k in ((2 * layer.n, layer.k), (layer.k, layer.n))}
        products = {_key(p) for p in tuned if p.has_experts and (p.n, p.k, p.groups) in sizes}
        if _key(layer) in used:
            keys |= products
        elif len(products & used) == len(sizes):
            keys.add(_key(layer))
    return keys


def _key(problem: Problem) -> Hashable:
    return problem.series
