"""Decides whether a kernel may take a call's tensors.

A kernel sees only memory. It cannot record a gradient, carry a tangent, add a `vmap` dimension,
autocast, or run the code of a tensor subclass, so calls that need any of these stay with PyTorch.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from tiletune.errors import TiletuneError

_PLAIN = (Tensor, Parameter)
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_TRACING_TYPES = (
    torch._subclasses.fake_tensor.FakeTensor,
    torch._subclasses.functional_tensor.FunctionalTensor,
)


def require_tensors(*values: object) -> None:
    """Refuses what is no PyTorch tensor."""
    for value in values:
        if not isinstance(value, Tensor):
            raise TiletuneError(
                f"an argument is a {type(value).__name__}; give PyTorch tensors, or use "
                f"table.prepare for other GPU arrays"
            ) from None


def is_traced() -> bool:
    """Whether a compiler, a tracer or a dispatch mode must see the call as an operator."""
    return bool(is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing())


def is_transformed() -> bool:
    """Whether tensors may carry a tangent, or be wrapped by a `torch.func` transform.

    `suits_kernels` has this inline, since every eager call pays for it.
    """
    return bool(_are_functorch_transforms_active() or forward_ad._current_level >= 0)


def suits_kernels(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the product of the tensors' memory is all that PyTorch would compute."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    cast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else None
    for tensor in tensors:
        if tensor is not None and (
            (type(tensor) not in _PLAIN and not _suits_as_subclass(tensor))
            or (tensor.requires_grad and torch.is_grad_enabled())
            or tensor.layout is not torch.strided
            or tensor.is_nested
            or (cast is not None and tensor.dtype != cast and tensor.dtype in _CASTABLE)
        ):
            return False
    return True


def _suits_as_subclass(tensor: Tensor) -> bool:
    # A fake tensor has no memory. It may reach the registered operator, but never a launch.
    return is_traced() if isinstance(tensor, _TRACING_TYPES) else is_plain_type(type(tensor))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_plain_type(cls: type) -> bool:
    """Whether it is `Tensor`, `Parameter`, or a subclass of `Parameter` that computes alike."""
    return cls in _PLAIN or _is_plain_parameter(cls)


@cache
def _is_plain_parameter(cls: type[Tensor]) -> bool:
    if not issubclass(cls, Parameter) or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    # vLLM's parameters define a `__torch_function__` that only calls `super()`. Accept one that
    # mentions no other name, so that it cannot single out an operator, and that changes nothing.
    for base in cls.__mro__[: cls.__mro__.index(Parameter)]:
        override = vars(base).get("__torch_function__", Parameter.__torch_function__)
        if override is not Parameter.__torch_function__:
            code = getattr(getattr(override, "__func__", override), "__code__", None)
            if code is None or not set(code.co_names) <= {"super", "__torch_function__"}:
                return False
            if set(code.co_freevars) - {"__class__"}:
                return False
    token = object()
    try:
        return cls.__torch_function__(lambda given: given, (cls,), (token,), {}) is token
    except Exception:  # it tried to compute with the token
        return False
