"""Launches a whole expert layer for an eager call. Every call pays for `run`: keep it short."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiletune.formats.abi import Arguments, Layer, Product, Strides
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.library import MISALIGNED
from tiletune.serving.missed import Miss
from tiletune.serving.pytorch import eager, moe_fallback
from tiletune.serving.pytorch.infer_problem import has_own_elements
from tiletune.serving.pytorch.moe_call import TENSOR_NAMES, MoeCall, has_rows

_ALIGNMENT_BYTES = 16


class _Launch(NamedTuple):
    """A prepared launch, which lacks only the addresses of the tensors.

    Attributes:
        copies: The place of each tensor that the kernel needs as a packed copy, with its type.
        has_group_scales: Whether the scales are those of 4-bit weights.
    """

    plan: int
    device: int
    arguments: bytes
    copies: tuple[tuple[int, torch.dtype], ...]
    workspace_bytes: int
    has_group_scales: bool


def run(
    dispatcher: Dispatcher, call: MoeCall, out: Tensor | None = None, may_repack: bool = True
) -> Tensor:
    """Computes a layer with a kernel of the bundle, or with PyTorch if the bundle has none."""
    tensors = list(call.tensors)
    forms = [t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]
    key = (call.activation, call.use_fast_accum, call.weight_format, *forms)
    launch: _Launch | Miss | str | None = dispatcher.calls.get(key)
    if launch is None:
        if len(dispatcher.calls) >= eager.MOST_CALLS:
            dispatcher.calls.clear()
        launch = dispatcher.calls[key] = _decide(dispatcher, call)

    if isinstance(launch, _Launch):
        for place, dtype in launch.copies:
            tensors[place] = _packed(tensors[place], dtype)
        output = out
        if output is None or not output.is_contiguous() or output.data_ptr() % _ALIGNMENT_BYTES:
            output = call.x.new_empty(call.x.shape)
        status = _launch(dispatcher, launch, tensors, output)
        if not status:
            dispatcher.counts["tiletune"] += 1
            if output is out:
                torch.autograd.graph.increment_version(output)
            return output if out is None or output is out else out.copy_(output)
        if status != MISALIGNED:
            dispatcher.library.check(status)
        if may_repack:  # all but the weights are cheap to copy
            packed = {
                name: _packed(tensor, tensor.dtype)
                for name, tensor in zip(TENSOR_NAMES, tensors, strict=True)
                if tensor is not None and name not in ("w13", "w2")
            }
            return run(dispatcher, MoeCall._make((call._asdict() | packed).values()), out, False)
        launch = "unsuitable"

    output = moe_fallback.moe(call)
    if isinstance(launch, Miss):
        launch.calls += 1
        launch = "untuned"
    dispatcher.counts[launch] += bool(len(output))  # with no token, nothing computed it
    return output if out is None else out.copy_(output)


def _launch(dispatcher: Dispatcher, launch: _Launch, tensors: list[Any], output: Tensor) -> int:
    arguments = Arguments.from_buffer_copy(launch.arguments)
    product, layer = arguments.product, arguments.layer
    (
        product.a,
        product.b,
        layer.down,
        layer.expert_ids,
        layer.routing_weights,
        scale_b,
        scale_down,
        arguments.bias,
        layer.bias_down,
        zeros_b,
        zeros_down,
    ) = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    if launch.has_group_scales:
        arguments.group_scales_b, layer.group_scales_down = scale_b, scale_down
        arguments.zeros_b, layer.zeros_down = zeros_b, zeros_down
    else:
        arguments.scale_b, layer.scale_down = scale_b, scale_down
    workspace = output.new_empty(launch.workspace_bytes, dtype=torch.uint8)
    product.d, arguments.workspace = output.data_ptr(), workspace.data_ptr()
    stream = torch._C._cuda_getCurrentRawStream(launch.device)
    return int(dispatcher.library.launch(launch.plan, arguments, stream))


def _packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _decide(dispatcher: Dispatcher, call: MoeCall) -> _Launch | Miss | str:
    """Prepares the launch for a call, or returns the reason why there is none."""
    call.check()
    device, problems = call.x.device, list(call.problems())
    if device.type != eager.KERNEL_DEVICE or not problems:
        return "unsuitable"
    for problem in problems:
        if plan := dispatcher.library.plan(problem, device.index):
            break
    else:
        return dispatcher.misses.counter(problems[0])

    by_block = problem.scales == "block"
    in_f32 = ("_weights", "_scale") if problem.scales else ("_weights",)
    copies, strides = [], {}
    for place, (name, tensor) in enumerate(zip(TENSOR_NAMES, call.tensors, strict=True)):
        if tensor is None:
            continue
        dtype = torch.float32 if name.endswith(in_f32) else tensor.dtype
        dtype = call.x.dtype if name.endswith("_bias") else dtype
        if name in ("x", "w13", "w2"):
            usable = has_rows(tensor)
        elif by_block and name.endswith("_scale"):
            usable = has_own_elements(tensor)
        else:
            usable = tensor.is_contiguous()
        if not usable or dtype != tensor.dtype:
            copies.append((place, dtype))
            tensor = torch.empty(tensor.shape, device="meta")
        strides[name] = tensor.stride()

    (stride_b, ldb, _), (stride_down, ld_down, _) = strides["w13"], strides["w2"]
    product = Product(problem.m, problem.n, problem.k, lda=strides["x"][0], ldb=ldb, ldd=problem.k)
    layer = Layer(id_bytes=call.topk_ids.element_size(), ld_down=ld_down, stride_down=stride_down)
    arguments = Arguments(product, stride_b=stride_b, alpha=1, layer=layer)
    if by_block:
        arguments.scale_b_strides, arguments.layer.scale_down_strides = (
            Strides(outer, k, expert)
            for expert, outer, k in (strides["w13_scale"], strides["w2_scale"])
        )
    workspace_bytes = dispatcher.library.workspace_bytes(plan, arguments)
    return _Launch(
        plan.address,
        device.index,
        bytes(arguments),
        tuple(copies),
        workspace_bytes,
        problem.weight_format is not None,
    )
