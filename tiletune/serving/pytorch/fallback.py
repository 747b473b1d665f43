"""Computes each operator with PyTorch, for the calls that no kernel of the bundle takes.

PyTorch's grouped and scaled operators ignore the strides of vectors, so those are made contiguous.
What they do not take at all is dequantized, and multiplied in f32.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from tiletune.errors import TiletuneError
from tiletune.serving.pytorch import scales
from tiletune.space.numerics import SCALE_BLOCK

linear = torch.nn.functional.linear


def grouped_mm(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(x, weights, offsets.contiguous())


def scaled_output(a: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    """The type of a scaled product: by default bf16, unless the activations are f16."""
    return out_dtype or (torch.float16 if a.dtype == torch.float16 else torch.bfloat16)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor,
    bias: Tensor | None,
    fast: bool,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    output = scaled_output(a, out_dtype)
    if scale_a is None:
        a, scale_a = scales.quantize(a)
    kind = next(iter(scales.of_product(a, b, scale_a, scale_b)), None)
    if kind == "block" and bias is None and takes_block_scales(a, b, output):
        return _block_scaled_mm(a, b, scale_a, scale_b)
    if kind in (None, "tensor") or (kind != "block" and output == torch.bfloat16):
        if kind in ("row_tensor", "tensor_row"):
            scale_a = scale_a.reshape(-1, 1).expand(a.shape[0], 1)
            scale_b = scale_b.reshape(1, -1).expand(1, b.shape[1])
        both = scale_a.contiguous(), scale_b.contiguous()
        bias = None if bias is None else bias.contiguous()
        return torch._scaled_mm(a, b, *both, bias, out_dtype=output, use_fast_accum=fast)
    if kind != "block":
        scale_a, scale_b = scale_a.reshape(-1, 1), scale_b.reshape(1, -1)
    product = scales.dequantize(a, scale_a) @ scales.dequantize(b, scale_b)
    return (product if bias is None else product + bias).to(output)


def takes_block_scales(a: Tensor, b: Tensor, output: torch.dtype) -> bool:
    """Whether `torch._scaled_mm` does. It needs a Hopper GPU, and the cuBLAS of CUDA 12.9."""
    k, n = b.shape
    if not (a.is_cuda and a.numel() and a.is_contiguous() and b.t().is_contiguous()):
        return False
    return bool(
        a.dtype == b.dtype == torch.float8_e4m3fn
        and output == torch.bfloat16
        and k % (4 * SCALE_BLOCK) == n % 16 == a.storage_offset() % 16 == 0
        and torch.cuda.get_device_capability(a.device)[0] == 9
        and tuple(map(int, str(torch.version.cuda).split(".")[:2])) >= (12, 9)
    )


def _block_scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """cuBLASLt wants m to be a multiple of 4, and both arrays of scales column-major."""
    m, pad = a.shape[0], torch.nn.functional.pad
    if rows := -m % 4:
        a = pad(a.view(torch.uint8), (0, 0, 0, rows)).view(a.dtype)
        scale_a = pad(scale_a, (0, 0, 0, rows))
    wide = scale_a.float(), scale_b.float()
    both = (each.new_empty_strided(each.shape, (1, len(each))).copy_(each) for each in wide)
    return torch._scaled_mm(a, b, *both, out_dtype=torch.bfloat16)[:m]


def scaled_grouped_mm(
    x: Tensor,
    weights: Tensor,
    scale_x: Tensor | None,
    scale_w: Tensor,
    offsets: Tensor,
    fast: bool,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    output = scaled_output(x, out_dtype)
    if scale_x is None:
        x, scale_x = scales.quantize(x)
    kind = next(iter(scales.of_product(x, weights, scale_x, scale_w)), None)
    if kind not in (None, "block"):  # PyTorch has row scales alone
        scale_x = scale_x.reshape(-1).expand(x.shape[0])
        scale_w = scale_w.reshape(len(weights), -1).expand(-1, weights.shape[-1])
    if kind is None or (kind != "block" and output == torch.bfloat16):
        vectors = scale_x.contiguous(), scale_w.contiguous(), offsets.contiguous()
        return torch._scaled_grouped_mm(x, weights, *vectors, out_dtype=output, use_fast_accum=fast)
    if offsets.shape != weights.shape[:1]:
        raise TiletuneError(
            f"offsets is {tuple(offsets.shape)}; give a row end for each of {len(weights)} groups"
        )
    if kind != "block":
        scale_x, scale_w = scale_x[:, None], scale_w[:, None]
    rows, n = scales.dequantize(x, scale_x), weights.shape[2]
    product = each_group(rows, lambda at: scales.dequantize(weights[at], scale_w[at]), offsets, n)
    return product.to(output)


def each_group(rows: Tensor, matrix: Callable[[int], Tensor], offsets: Tensor, n: int) -> Tensor:
    """A grouped product with one group's matrix in memory at a time. Rows of no group are 0.

    A graph cannot read the offsets on the host, so there each matrix multiplies all the rows.
    """
    output = rows.new_zeros(rows.shape[0], n)
    if torch.compiler.is_compiling() or (rows.is_cuda and torch.cuda.is_current_stream_capturing()):
        numbers = torch.arange(rows.shape[0], dtype=offsets.dtype, device=rows.device)
        owners = torch.searchsorted(offsets.contiguous(), numbers, right=True)[:, None]
        for group in range(offsets.shape[0]):
            output = torch.where(owners == group, rows @ matrix(group), output)
        return output
    for group, (start, end) in enumerate(itertools.pairwise([0, *offsets.tolist()])):
        if end > start:
            output[start:end] = rows[start:end] @ matrix(group)
    return output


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
