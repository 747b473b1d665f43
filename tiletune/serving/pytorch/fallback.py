"""Computes each operator with PyTorch, for the calls that no kernel of the bundle takes.

PyTorch's grouped and scaled operators ignore the strides of vectors, so those are made contiguous.
"""

import torch
from torch import Tensor

linear = torch.nn.functional.linear


def grouped_mm(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(x, weights, offsets.contiguous())


def scaled_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, fast: bool
) -> Tensor:
    scales = scale_a.contiguous(), scale_b.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch._scaled_mm(a, b, *scales, bias, out_dtype=torch.bfloat16, use_fast_accum=fast)


def scaled_grouped_mm(
    x: Tensor, weights: Tensor, scale_x: Tensor, scale_w: Tensor, offsets: Tensor, fast: bool
) -> Tensor:
    if scale_x.numel() == 1 and scale_w.dim() == 1:  # PyTorch has row scales alone
        scale_x = scale_x.reshape(1).expand(x.shape[0])
        scale_w = scale_w[:, None].expand(-1, weights.shape[-1])
    vectors = scale_x.contiguous(), scale_w.contiguous(), offsets.contiguous()
    return torch._scaled_grouped_mm(
        x, weights, *vectors, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


def trmm(
    a: Tensor, b: Tensor, side: str, fill: str, diag: str, trans: bool, conj: bool, alpha: float
) -> Tensor:
    unit = int(diag == "unit")
    triangle = a.tril(-unit) if fill == "lower" else a.triu(unit)
    if unit:
        triangle = triangle + torch.eye(a.shape[0], dtype=a.dtype, device=a.device)
    if trans:
        triangle = triangle.t()
    if conj:
        triangle = triangle.conj()
    product = triangle @ b if side == "left" else b @ triangle
    return product if alpha == 1 else alpha * product
