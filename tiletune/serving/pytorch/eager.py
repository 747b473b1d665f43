"""Launches the kernel for an eager call. Every call pays for `run` on the host: keep it short."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from tiletune.formats.abi import Arguments, Product, Strides
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.library import MISALIGNED, Plan
from tiletune.serving.missed import Miss
from tiletune.serving.pytorch.infer_problem import DTYPES, InferredProblem, allows_tf32

MOST_CALLS = 1 << 16  # cached decisions, one for each combination of shapes, strides and dtypes
KERNEL_DEVICE = "cuda"
_REPACK = "repack"
_TORCH_DTYPES = {name: dtype for dtype, name in DTYPES.items()}


@dataclass(frozen=True, eq=False)
class Operator:
    """An operator whose arguments are two matrices, then vectors, then options.

    Attributes:
        infer: Yields the problems that describe a call.
        fallback: Computes the call with PyTorch.
        vectors: The field of `Arguments` that receives each vector.
    """

    infer: Callable[..., Iterable[InferredProblem]]
    fallback: Callable[..., Tensor]
    vectors: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class _Call:
    """A prepared launch, which lacks only the addresses of the tensors.

    Attributes:
        exchanged: Whether the second matrix is the kernel's left factor.
        vectors: The index of each vector among the tensors, and its field of `Arguments`.
        allocate: Makes the output.
    """

    plan: int
    device: int
    arguments: bytes
    exchanged: bool
    vectors: tuple[tuple[int, str], ...]
    allocate: Callable[[], Tensor]
    workspace_bytes: int


def run(
    dispatcher: Dispatcher,
    operator: Operator,
    tensors: Sequence[Any],
    options: tuple[Any, ...],
    may_repack: bool = True,
) -> Tensor:
    """Computes a call with a kernel of the bundle, or with PyTorch if the bundle has none."""
    first, second = tensors[0], tensors[1]
    if first.dtype.is_complex:  # a conjugate view has the memory of its original
        first, second, *_ = tensors = [t if t is None else t.resolve_conj() for t in tensors]
    key: tuple[object, ...] = (operator, options, first.dtype is torch.float32 and allows_tf32())
    for tensor in tensors:
        if tensor is not None:
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    call: _Call | Miss | str | None = dispatcher.calls.get(key)
    if call is None:
        if len(dispatcher.calls) >= MOST_CALLS:
            dispatcher.calls.clear()
        call = dispatcher.calls[key] = _decide(dispatcher, operator, tensors, options)

    if isinstance(call, _Call):
        output: Tensor = call.allocate()
        arguments = Arguments.from_buffer_copy(call.arguments)
        product = arguments.product
        if call.exchanged:
            first, second = second, first
        product.a, product.b, product.d = first.data_ptr(), second.data_ptr(), output.data_ptr()
        for place, field in call.vectors:
            setattr(arguments, field, tensors[place].data_ptr())
        if call.workspace_bytes:  # PyTorch's allocator keeps streams and graphs apart
            workspace = output.new_empty(call.workspace_bytes, dtype=torch.uint8)
            arguments.workspace = workspace.data_ptr()
        stream = torch._C._cuda_getCurrentRawStream(call.device)
        if not (status := dispatcher.library.launch(call.plan, arguments, stream)):
            dispatcher.counts["tiletune"] += 1
            return output
        if status != MISALIGNED:
            dispatcher.library.check(status)
        call = _REPACK

    if call == _REPACK and may_repack:  # all but the second matrix, the weights, are cheap to copy
        packed = [t if place == 1 else _packed(t) for place, t in enumerate(tensors)]
        return run(dispatcher, operator, packed, options, may_repack=False)
    output = operator.fallback(*tensors, *options)
    if isinstance(call, Miss):
        call.calls += 1
        call = "untuned"
    dispatcher.counts["unsuitable" if call == _REPACK else call] += 1
    return output


def _packed(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)


def _decide(
    dispatcher: Dispatcher, operator: Operator, tensors: Sequence[Any], options: tuple[Any, ...]
) -> _Call | Miss | str:
    """Prepares the launch for a call, or returns the reason why there is none."""
    device = tensors[0].device
    if device.type != KERNEL_DEVICE or any(t is not None and t.device != device for t in tensors):
        return "unsuitable"

    def find(candidates: Iterable[InferredProblem]) -> tuple[InferredProblem, Plan] | None:
        plans = ((each, dispatcher.library.plan(each.problem, device.index)) for each in candidates)
        return next(((inferred, plan) for inferred, plan in plans if plan), None)

    if (found := find(operator.infer(*tensors, *options))) is None:
        packed = [
            t if t is None or place == 1 else torch.empty(t.shape, dtype=t.dtype, device="meta")
            for place, t in enumerate(tensors)
        ]
        candidates = list(operator.infer(*packed, *options))
        if not candidates:
            return "unsuitable"
        if find(candidates):
            return _REPACK
        as_given = next(iter(operator.infer(*tensors, *options)), candidates[0])
        return dispatcher.misses.counter(as_given.problem)
    inferred, plan = found
    if plan.faster_vendor and plan.faster_vendor == inferred.same_routine:
        return "vendor"

    problem = inferred.problem.row_major
    transposed = len(inferred.problem.layout) == 3
    exchanged = problem.side == "right"  # only a TRMM's output is ever transposed
    lda, ldb = inferred.lds[::-1] if exchanged else inferred.lds
    product = Product(
        problem.m, problem.n, problem.k, lda=lda, ldb=ldb, ldc=problem.n, ldd=problem.n
    )
    arguments = Arguments(product, stride_b=inferred.expert_stride, alpha=problem.alpha)
    arguments.scale_a_strides, arguments.scale_b_strides = starmap(Strides, inferred.scale_strides)
    vectors = tuple(each for each in enumerate(operator.vectors, 2) if tensors[each[0]] is not None)
    for place, field in vectors:  # the workspace depends on which of them a call has
        setattr(arguments, field, tensors[place].data_ptr())
    dtype = _TORCH_DTYPES[problem.numerics.output.name]
    nothing = torch.empty(0, dtype=dtype, device=device)  # the quickest way to name both
    return _Call(
        plan.address,
        device.index,
        bytes(arguments),
        exchanged,
        vectors,
        partial(nothing.new_empty_strided, inferred.shape, (1, problem.n))
        if transposed
        else partial(nothing.new_empty, *inferred.shape),
        dispatcher.library.workspace_bytes(plan, arguments),
    )
