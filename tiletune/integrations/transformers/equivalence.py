"""Checks that a replacement computes the same as a module's own `forward`.

Attributes do not tell what a module does: a subclass or a new release may add a norm, a scale or a
clamp. So both versions are run on random inputs, with PyTorch's products on both sides.
"""

import copy
from collections import OrderedDict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tiletune.integrations.transformers.replacement import ForwardWrapper, Replacement
from tiletune.serving.pytorch.infer_problem import allows_tf32

# The input's standard deviation, and whether the module is in training mode. Large inputs reveal
# clamps and soft caps; training mode reveals dropout.
_CONDITIONS = ((1.0, False), (32.0, True), (1024.0, False))
_MOST_PERTURBED_ELEMENTS = 1 << 22


def find_difference(replacement: Replacement) -> str | None:
    """Returns how the replacement differs from the module's own `forward`, or None.

    The module, its hooks and the random number generators are left untouched.
    """
    matrices = replacement.matrices()
    device, dtype = matrices[0].device, matrices[0].dtype
    with (
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        torch.autocast(device.type, enabled=False),
        torch.no_grad(),
    ):
        generator = torch.Generator(device).manual_seed(0)
        module = _test_copy(replacement.module, matrices, generator)
        ours, compared = type(replacement)(None, module), False

        def random(*shape: int, deviation: float) -> Tensor:
            empty = torch.empty(shape, dtype=dtype, device=device)
            return empty.normal_(std=deviation, generator=generator)

        for deviation, training in _CONDITIONS:
            module.train(training)
            for arguments in ours.examples(partial(random, deviation=deviation)):
                try:
                    expected = _as_tuple(module.forward(*(each.clone() for each in arguments)))
                    found = _as_tuple(ours.compute(*arguments))
                except Exception as error:  # the module's code may raise anything
                    cause = f"{type(error).__name__}: {error}".splitlines()[0]
                    return f"it could not be compared with its own forward ({cause})"
                if list(map(_describe, expected)) != list(map(_describe, found)):
                    return "its own forward returns another shape or type"
                if all(each.isfinite().all() for each in expected):  # f16 may overflow
                    compared = True
                    if not all(map(partial(_agree, dtype), found, expected)):
                        return "its own forward computes something else"
    return None if compared else "its own forward gives no finite result to compare with"


def _test_copy(module: nn.Module, matrices: list[Tensor], generator: torch.Generator) -> nn.Module:
    """Copies a module without its hooks, sharing its large weights and perturbing the others.

    A bias of zeros or a scale of ones would hide a difference until other values are loaded.
    """

    def test_value(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if any(tensor is matrix for matrix in matrices):
            corner = tensor[..., :8, :]
            if corner.isfinite().all() and corner.any():
                return tensor
            return torch.empty_like(tensor).normal_(std=0.02, generator=generator)  # not loaded yet
        if tensor.numel() > _MOST_PERTURBED_ELEMENTS:
            return tensor
        if not tensor.is_floating_point() or tensor.device != generator.device:
            return tensor.clone()
        return torch.empty_like(tensor).normal_(std=0.25, generator=generator).add_(tensor)

    twin = object.__new__(type(module))
    state = vars(twin)
    for name, value in vars(module).items():
        if not (name == "forward" and is_own_forward(module, unwrapped(value))):
            state[name] = copy.copy(value) if type(value) in (list, dict, set) else value
    for name in ("_parameters", "_buffers"):
        state[name] = {key: test_value(tensor) for key, tensor in state[name].items()}
    state["_modules"] = {
        key: None if child is None else _test_copy(child, matrices, generator)
        for key, child in module._modules.items()
    }
    state["_forward_hooks"], state["_forward_pre_hooks"] = OrderedDict(), OrderedDict()
    return twin


def unwrapped(forward: Any) -> Any:
    """Returns the `forward` that was there before any swap."""
    while isinstance(forward, ForwardWrapper):
        forward = forward.original
    return forward


def is_own_forward(module: nn.Module, forward: Any) -> bool:
    """Whether it is the method of the module's class, and not something assigned to the module."""
    return getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module


def _as_tuple(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else (output,)


def _describe(value: Any) -> object:
    return (value.shape, value.dtype) if isinstance(value, Tensor) else type(value)


def _agree(dtype: torch.dtype, found: Tensor, expected: Tensor) -> bool:
    """Whether they differ by rounding alone.

    Rounding errors average out and a scale does not, so the overall gain has a tighter limit.
    """
    in_tf32 = dtype == torch.float32 and allows_tf32()
    limit = max(2 * torch.finfo(torch.float16 if in_tf32 else dtype).eps, 1e-4)
    wide = torch.promote_types(expected.dtype, torch.float64)
    expected = expected.to(wide).flatten()
    error, size = found.to(wide).flatten() - expected, expected.norm()
    gain = torch.vdot(expected, error).abs()
    return bool((error.norm() <= limit * size) & (gain <= limit / 4 * size**2))
