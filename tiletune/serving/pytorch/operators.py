"""The operators of `torch.ops.tiletune`, and the way to them.

An eager call skips PyTorch's dispatcher, which would cost several microseconds. A call that is
being compiled or traced goes through it, and ends in the same place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from tiletune.errors import TiletuneError, require_choice
from tiletune.serving.dispatcher import BY_NAME, Dispatcher
from tiletune.serving.pytorch import fallback, infer_problem
from tiletune.serving.pytorch.eager import Operator, run
from tiletune.space.problem import TRIANGLE_CHOICES

PLAIN = (Tensor, torch.nn.Parameter)
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_LIBRARY = torch.library.Library("tiletune", "DEF")
OPERATORS: dict[str, Operator] = {}


def call(
    dispatcher: Dispatcher, name: str, tensors: Sequence[Any], options: tuple[Any, ...] = ()
) -> Tensor:
    operator = OPERATORS[name]
    if not suits_kernels(tensors):
        output = operator.stock(*tensors, *options)
        if not torch.compiler.is_compiling():
            dispatcher.counts["unsuitable"] += 1
        return output
    if is_traced():
        registered: Callable[..., Tensor] = getattr(torch.ops.tiletune, name)
        return registered(dispatcher.name, *tensors, *options)
    return run(dispatcher, operator, tensors, options)


def is_traced() -> bool:
    return bool(is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing())


def suits_kernels(tensors: Sequence[Tensor | None]) -> bool:
    """Kernels see only memory: no gradients, no casts, and nothing that a subclass would add."""
    cast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else None
    for tensor in tensors:
        if tensor is not None and (
            (type(tensor) not in PLAIN and not isinstance(tensor, _STAND_INS))
            or (tensor.requires_grad and torch.is_grad_enabled())
            or tensor.layout is not torch.strided
            or tensor.is_nested
            or (cast is not None and tensor.dtype != cast and tensor.dtype in _CASTABLE)
        ):
            return False
    return True


def check_trmm(a: Tensor, b: Tensor, side: str, fill: str, diag: str) -> None:
    for key, value in (("side", side), ("fill", fill), ("diag", diag)):
        require_choice(key, value, TRIANGLE_CHOICES[key])
    if b.dim() != 2 or a.shape != (b.shape[0 if side == "left" else 1],) * 2:
        raise TiletuneError(
            f"a is {tuple(a.shape)} and b is {tuple(b.shape)}; b must be a matrix, and a must be "
            f"square and fit on its {side}"
        )


def define(
    name: str, schema: str, body: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> None:
    """Add an operator, whose first argument names a loaded bundle."""

    def named(bundle: str, *arguments: Any) -> Tensor:
        if (dispatcher := BY_NAME.get(bundle)) is None:
            raise TiletuneError(f"the table {bundle!r} is not loaded; keep it while its graphs run")
        return body(dispatcher, *arguments).contiguous()

    # Without the tag, a compiler may lay the weights out anew, and so leave the tuned layout.
    _LIBRARY.define(f"{name}(str bundle, {schema}) -> Tensor", tags=[torch.Tag.needs_exact_strides])
    _LIBRARY.impl(name, named, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"tiletune::{name}", lambda bundle, *arguments: fake(*arguments), lib=_LIBRARY
    )


def _add(name: str, schema: str, fake: Callable[..., Tensor], *vectors: str) -> None:
    operator = OPERATORS[name] = Operator(
        getattr(infer_problem, name), getattr(fallback, name), vectors
    )
    count = 2 + len(vectors)

    def body(dispatcher: Dispatcher, *arguments: Any) -> Tensor:
        return run(dispatcher, operator, arguments[:count], arguments[count:])

    define(name, schema, body, fake)


def _product_like(a: Tensor, b: Tensor, *rest: object) -> Tensor:
    dtype = torch.bfloat16 if a.dtype in infer_problem.FP8 else a.dtype
    return a.new_empty((a.shape[0], b.shape[-1]), dtype=dtype)


_STAND_INS = (
    torch._subclasses.fake_tensor.FakeTensor,
    torch._subclasses.functional_tensor.FunctionalTensor,
)
_SCALED = "Tensor a, Tensor b, Tensor scale_a, Tensor scale_b"

_add(
    "linear",
    "Tensor x, Tensor weight, Tensor? bias",
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], *weight.shape[:-1])),
    "bias",
)
_add("grouped_mm", "Tensor x, Tensor weights, Tensor offsets", _product_like, "offsets")
_add(
    "scaled_mm",
    f"{_SCALED}, Tensor? bias, bool use_fast_accum",
    _product_like,
    *("scale_a", "scale_b", "bias"),
)
_add(
    "scaled_grouped_mm",
    f"{_SCALED}, Tensor offsets, bool use_fast_accum",
    _product_like,
    *("scale_a", "scale_b", "offsets"),
)
_add(
    "trmm",
    "Tensor a, Tensor b, str side, str fill, str diag, bool trans, bool conj, float alpha",
    lambda a, b, *options: b.new_empty(b.shape),
)
