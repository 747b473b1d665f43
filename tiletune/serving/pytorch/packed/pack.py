"""`pack` and `widen`: from 4-bit tensors to the layout that the kernels read, and on to floats."""

import torch
from torch import Tensor

from tiletune.errors import TiletuneError, require_choice
from tiletune.serving.packed_weights import PackedWeights
from tiletune.serving.pytorch.packed.checkpoints import Shape, Storage, find_storage
from tiletune.serving.pytorch.packed.codes import ZERO_OF_INT4, scatter_bits, slabs, to_words
from tiletune.serving.pytorch.packed.tensors import (
    ACTIVATION_TYPES,
    PackedTensors,
    require_one_device,
    shown,
)
from tiletune.space.weight_formats import PACKED_LAYOUT, WEIGHT_FORMATS, WORD_CODES

_EXPONENT_TYPES = (torch.uint8, torch.float8_e8m0fnu)


def pack(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    format: str,
    checkpoint: str | None,
    g_idx: Tensor | None,
) -> PackedWeights:
    """Does what `tiletune.pack` says."""
    require_choice("format", format, tuple(WEIGHT_FORMATS))
    weight_format = WEIGHT_FORMATS[format]
    storage = find_storage(checkpoint, weight_format)
    _check_data({"codes": codes, "scales": scales, "zeros": zeros, "g_idx": g_idx})
    stack, n, k = _size(codes, storage, checkpoint)
    if k % weight_format.group:
        raise TiletuneError(
            f"k is {k:,}, which {format}'s groups of {weight_format.group} do not divide; use a "
            f"format with groups that do, or 16-bit weights"
        )
    groups = k // weight_format.group
    sides = (groups, n) if storage.scales_by_group else (n, groups)
    _check_scales(scales, format, (*stack, *sides))
    _check_zeros(zeros, format, storage, stack, n, groups)
    _check_order(g_idx, storage, stack, k, weight_format.group)

    def matrices(tensor: Tensor) -> Tensor:
        return tensor.detach() if stack else tensor.detach()[None]

    points = codes.new_empty((*stack, groups, n), dtype=torch.uint8)
    if zeros is not None:
        for stored, matrix in zip(matrices(zeros), matrices(points), strict=True):
            matrix.copy_(storage.zeros(stored)[:, :n])
        if not weight_format.has_zeros:
            _require_symmetric(points, format, storage)
    words = codes.new_empty((*stack, n, k // WORD_CODES), dtype=torch.int32)
    for stored, matrix in zip(matrices(codes), matrices(words), strict=True):
        for rows in slabs(n, k):
            matrix[rows] = scatter_bits(to_words(storage.codes(stored, rows)), weight_format)
    scales = scales.detach() if storage.scales_by_group else scales.detach().mT
    scales = scales.view(torch.uint8) if weight_format.codes == "e2m1" else scales
    scales = scales.new_empty(scales.shape).copy_(scales)
    return PackedWeights(
        words, scales, points if weight_format.has_zeros else None, format, PACKED_LAYOUT
    )


def widen(packed: PackedWeights, dtype: torch.dtype | None) -> Tensor:
    """Does what `tiletune.widen` says."""
    if not isinstance(packed, PackedWeights):
        raise TiletuneError(f"packed is {shown(packed)}; give what tiletune.pack returned")
    tensors = PackedTensors(*packed.arrays(), packed.format)
    tensors.check()
    require_one_device(*packed.arrays())
    return tensors.widen(dtype)


def _check_data(tensors: dict[str, Tensor | None]) -> None:
    for name, tensor in tensors.items():
        if tensor is None and name in ("zeros", "g_idx"):
            continue
        if not isinstance(tensor, Tensor):
            raise TiletuneError(f"{name} is {shown(tensor)}; give a PyTorch tensor")
        if tensor.is_meta or tensor.layout is not torch.strided:
            raise TiletuneError(f"{name} is sparse or not loaded; give a dense tensor with data")
    require_one_device(*tensors.values())


def _size(codes: Tensor, storage: Storage, checkpoint: str | None) -> tuple[Shape, int, int]:
    """Returns the experts, if it is a stack, and n and k."""
    axes = len(storage.codes_axes)
    fits = codes.dim() - axes in (0, 1) and codes.numel() and codes.dtype == storage.codes_dtype
    if fits and (size := storage.size(codes.shape[-axes:])):
        return tuple(codes.shape[:-axes]), *size
    needed = f"[{', '.join(storage.codes_axes)}] {storage.codes_dtype}, or a stack of such"
    if checkpoint:
        raise TiletuneError(f"codes is {shown(codes)}; give what {checkpoint} stores: {needed}")
    raise TiletuneError(
        f"codes is {shown(codes)}; give {needed}, from 0 to 15 (add 8 to signed values), or name "
        f"the checkpoint that it is from with checkpoint="
    )


def _check_scales(scales: Tensor, format: str, shape: Shape) -> None:
    if scales.shape != shape:
        raise TiletuneError(
            f"scales is {shown(scales)}, and these codes in {format} need {list(shape)}; check "
            f"the format's group size, and checkpoint="
        )
    if WEIGHT_FORMATS[format].codes == "e2m1":
        if scales.dtype not in _EXPONENT_TYPES:
            raise TiletuneError(
                f"scales is {scales.dtype}; give mxfp4's exponents, as uint8 or float8_e8m0fnu"
            )
    elif scales.dtype not in ACTIVATION_TYPES:
        raise TiletuneError(
            f"scales is {scales.dtype}; convert it to the activations' type, bf16 or f16"
        )


def _check_zeros(
    zeros: Tensor | None, format: str, storage: Storage, stack: Shape, n: int, groups: int
) -> None:
    if zeros is None:
        if WEIGHT_FORMATS[format].has_zeros:
            raise TiletuneError(
                f"{format} has zero points; give zeros, or for symmetric weights use {format[1:]}"
            )
        return
    if WEIGHT_FORMATS[format].codes == "e2m1":
        raise TiletuneError(f"{format} has no zero points; leave zeros out")
    shape, dtype, description = storage.stored_zeros(n, groups)
    if zeros.shape != (*stack, *shape) or zeros.dtype != dtype:
        raise TiletuneError(
            f"zeros is {shown(zeros)}; give {description}, which is {[*stack, *shape]} {dtype}"
        )


def _require_symmetric(zeros: Tensor, format: str, storage: Storage) -> None:
    least, most = (int(each) for each in zeros.aminmax())
    if least == most == ZERO_OF_INT4:
        return
    remedy = f"use u{format}"
    if storage.needs_g_idx and least == most:  # GPTQ's two versions differ by one
        remedy = "check whether the checkpoint_format is gptq or gptq_v2"
    raise TiletuneError(
        f"the zero points are from {least} to {most}, and those of {format} are all "
        f"{ZERO_OF_INT4}; {remedy}"
    )


def _check_order(g_idx: Tensor | None, storage: Storage, stack: Shape, k: int, group: int) -> None:
    if g_idx is None:
        if storage.needs_g_idx:
            raise TiletuneError(
                "only g_idx tells whether GPTQ weights are in activation order (desc_act); give "
                "the checkpoint's, or if it has none, torch.arange(k) // group"
            )
        return
    if g_idx.shape not in ((k,), (*stack, k)) or g_idx.dtype not in (torch.int32, torch.int64):
        raise TiletuneError(f"g_idx is {shown(g_idx)}; give {[*stack, k]} in int32 or int64")
    # One rank's part of a matrix that is divided along k starts at a later group.
    if (g_idx - g_idx[..., :1] != torch.arange(k, device=g_idx.device) // group).any():
        raise TiletuneError(
            f"g_idx does not put each {group} neighbours along k in one group. Activation order "
            f"(desc_act, or actorder 'group') is not served; use a checkpoint without it"
        )
