"""Describes a PyTorch tensor for a `Plan`, which has no fallback for one that no kernel takes."""

import torch
from torch import Tensor

from tiletune.errors import TiletuneError
from tiletune.serving.arrays import Form
from tiletune.serving.pytorch.infer_problem import DTYPES, FP8
from tiletune.serving.pytorch.suitability import is_plain_type, is_transformed

_NAMES = DTYPES | FP8 | {torch.int8: "s8", torch.int32: "s32", torch.int64: "s64"}
_NAMES |= {torch.uint8: "u8", torch.uint32: "u32"}


def describe(name: str, tensor: Tensor) -> tuple[int, Form]:
    """Returns its address and form, if its memory is all there is to it."""
    if not is_plain_type(type(tensor)):
        raise TiletuneError(f"{name} is a {type(tensor).__name__}; give a plain tensor")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TiletuneError(f"{name} is sparse or nested; give a dense tensor")
    if tensor.is_conj() or tensor.is_neg():
        raise TiletuneError(f"{name} is a lazy view; call resolve_conj() and resolve_neg() on it")
    if is_transformed() or (tensor.requires_grad and torch.is_grad_enabled()):
        raise TiletuneError(
            f"{name} needs a gradient or is inside a transform, and a plan supports neither; call "
            f"it under torch.no_grad() and outside torch.func"
        )
    if name == "out":  # so that autograd notices if a backward pass needed what it held
        torch.autograd.graph.increment_version(tensor)
    dtype = _NAMES.get(tensor.dtype) or str(tensor.dtype)
    form = Form(tensor.shape, tensor.stride(), dtype, tensor.element_size(), str(tensor.device))
    return tensor.data_ptr(), form
