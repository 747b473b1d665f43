"""Registers the `torch.ops.tiletune` operators, and routes each call to a kernel or to PyTorch.

An eager call skips PyTorch's dispatcher, which would cost several microseconds. A call that is
being compiled or traced goes through the registered operator. Both end in `eager.run`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tiletune.errors import TiletuneError, require_choice
from tiletune.serving.dispatcher import BY_NAME, Dispatcher
from tiletune.serving.pytorch import fallback, infer_problem, moe, moe_fallback
from tiletune.serving.pytorch.eager import Operator, run
from tiletune.serving.pytorch.moe_call import MoeCall as MoeCall
from tiletune.serving.pytorch.packed import products
from tiletune.serving.pytorch.scales import check_unquantized as check_unquantized
from tiletune.serving.pytorch.suitability import is_traced, require_tensors, suits_kernels
from tiletune.space.problem import TRIANGLE_CHOICES

_LIBRARY = torch.library.Library("tiletune", "DEF")
OPERATORS: dict[str, Operator] = {}


def call(
    dispatcher: Dispatcher, name: str, tensors: Sequence[Any], options: tuple[Any, ...] = ()
) -> Tensor:
    """Computes an operator on any tensors."""
    try:
        if suits_kernels(tensors):
            return call_suitable(dispatcher, name, tensors, options)
        output = OPERATORS[name].fallback(*tensors, *options)
    except (AttributeError, TypeError):  # looking only now costs a good call nothing
        require_tensors(*tensors[:2], *(each for each in tensors[2:] if each is not None))
        raise
    count_unsuitable(dispatcher)
    return output


def call_suitable(
    dispatcher: Dispatcher, name: str, tensors: Sequence[Any], options: tuple[Any, ...] = ()
) -> Tensor:
    """Computes an operator on tensors that have passed `suits_kernels`."""
    if is_traced():
        registered: Callable[..., Tensor] = getattr(torch.ops.tiletune, name)
        return registered(dispatcher.name, *tensors, *options)
    return run(dispatcher, OPERATORS[name], tensors, options)


def call_moe(dispatcher: Dispatcher, layer: MoeCall, out: Tensor | None = None) -> Tensor:
    """Computes a whole expert layer on any tensors."""
    layer.check_types(out)
    if not suits_kernels((*layer.tensors, out)):
        layer.check()
        output = moe_fallback.moe(layer)
        count_unsuitable(dispatcher)
    elif is_traced():
        output = torch.ops.tiletune.moe(dispatcher.name, *layer)
    else:
        return moe.run(dispatcher, layer, out)
    return output if out is None else out.copy_(output)


def count_unsuitable(dispatcher: Dispatcher) -> None:
    """Counts a call that was left to PyTorch. A compiled graph cannot keep the count."""
    if not torch.compiler.is_compiling():
        dispatcher.counts["unsuitable"] += 1


def check_trmm(a: Tensor, b: Tensor, side: str, fill: str, diag: str) -> None:
    """Refuses options or shapes that do not make a TRMM."""
    require_tensors(a, b)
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
    """Registers an operator. Its first argument is the name of a loaded bundle."""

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
    operator = Operator(getattr(infer_problem, name), getattr(fallback, name), vectors)
    _register(name, schema, fake, operator)


def _register(name: str, schema: str, fake: Callable[..., Tensor], operator: Operator) -> None:
    OPERATORS[name] = operator
    count = 2 + len(operator.vectors)

    def body(dispatcher: Dispatcher, *arguments: Any) -> Tensor:
        return run(dispatcher, operator, arguments[:count], arguments[count:])

    define(name, schema, body, fake)


def _product_like(a: Tensor, b: Tensor, *rest: object) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[-1]))


def _scaled_like(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    out_dtype = rest[-1] if isinstance(rest[-1], torch.dtype) else None
    return a.new_empty((a.shape[0], b.shape[-1]), dtype=fallback.scaled_output(a, out_dtype))


def _packed_like(x: Tensor, words: Tensor, *rest: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], words.shape[-2]))


_PACKED = "Tensor x, Tensor words, Tensor scales, Tensor? zeros"
_SCALED = "Tensor a, Tensor b, Tensor? scale_a, Tensor scale_b"
_SCALED_OPTIONS = "bool use_fast_accum, ScalarType? out_dtype=None"

_add(
    "linear",
    "Tensor x, Tensor weight, Tensor? bias",
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], *weight.shape[:-1])),
    "bias",
)
_add("grouped_mm", "Tensor x, Tensor weights, Tensor offsets", _product_like, "offsets")
_add(
    "scaled_mm",
    f"{_SCALED}, Tensor? bias, {_SCALED_OPTIONS}",
    _scaled_like,
    *("scale_a", "scale_b", "bias"),
)
_add(
    "scaled_grouped_mm",
    f"{_SCALED}, Tensor offsets, {_SCALED_OPTIONS}",
    _scaled_like,
    *("scale_a", "scale_b", "offsets"),
)
_add(
    "trmm",
    "Tensor a, Tensor b, str side, str fill, str diag, bool trans, bool conj, float alpha",
    lambda a, b, *options: b.new_empty(b.shape),
)
_register(
    "packed_linear",
    f"{_PACKED}, Tensor? bias, str weight_format",
    _packed_like,
    Operator(products.infer_linear, products.linear, ("group_scales_b", "zeros_b", "bias")),
)
_register(
    "packed_grouped_mm",
    f"{_PACKED}, Tensor offsets, str weight_format",
    _packed_like,
    Operator(
        products.infer_grouped_mm, products.grouped_mm, ("group_scales_b", "zeros_b", "offsets")
    ),
)
define(
    "moe",
    "Tensor x, Tensor w13, Tensor w2, Tensor topk_ids, Tensor topk_weights, Tensor? w13_scale, "
    "Tensor? w2_scale, Tensor? w13_bias, Tensor? w2_bias, str activation, bool use_fast_accum, "
    "Tensor? w13_zeros=None, Tensor? w2_zeros=None, str? weight_format=None",
    lambda dispatcher, *arguments: moe.run(dispatcher, MoeCall(*arguments)),
    lambda x, *rest: x.new_empty(x.shape),
)
