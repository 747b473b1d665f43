"""The scales of fp8 tensors: telling their kind by their shapes, and applying them in PyTorch."""

import torch
from torch import Tensor

from tiletune.errors import TiletuneError
from tiletune.serving.pytorch.suitability import require_tensors
from tiletune.space.numerics import SCALE_BLOCK

_LARGEST_E4M3, _LEAST_RANGE = 448, 1e-10


def blocks(extent: int) -> int:
    """How many block scales cover an extent."""
    return (extent + SCALE_BLOCK - 1) // SCALE_BLOCK


def of_product(a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor) -> list[str]:
    """Each `Problem.scales` that the shapes fit, for a [m,k] and b [k,n] or [groups,k,n]."""
    if a.dim() != 2 or b.dim() not in (2, 3):
        return []
    (m, k), n, groups = a.shape, b.shape[-1], b.shape[:-2]
    b_by_block = scale_b.shape == (*groups, blocks(k), blocks(n))
    if scale_a is None:
        return ["block"] if b_by_block else []
    a_single, a_by_row = scale_a.numel() == 1, scale_a.shape == ((m,) if groups else (m, 1))
    b_single = scale_b.shape == groups if groups else scale_b.numel() == 1
    b_by_row = scale_b.shape == (*(groups or (1,)), n)
    fitting = {
        "tensor": a_single and b_single,
        "row": a_by_row and b_by_row,
        "row_tensor": a_by_row and b_single,
        "tensor_row": a_single and b_by_row,
        "block": scale_a.shape == (m, blocks(k)) and b_by_block,
    }
    return [scales for scales, fits in fitting.items() if fits]


def of_layer_weights(weights: Tensor, scale: Tensor) -> list[str]:
    """Each `Problem.scales` of an expert layer that the shapes fit, for weights [experts,n,k]."""
    experts, n, k = weights.shape
    shapes: dict[str, tuple[tuple[int, ...], ...]] = {
        "block": ((experts, blocks(n), blocks(k)),),
        "row": ((experts, n), (experts, n, 1)),
        "row_tensor": ((experts,), (experts, 1), (experts, 1, 1)),
    }
    return [scales for scales, fit in shapes.items() if any(scale.shape == each for each in fit)]


def check_unquantized(a: Tensor, b: Tensor, scale_b: Tensor) -> None:
    """Refuses a call without a scale for `a`, unless `a` can be quantized for block scales."""
    require_tensors(a, b, scale_b)
    if a.dtype not in (torch.bfloat16, torch.float16) or not of_product(a, b, None, scale_b):
        raise TiletuneError(
            f"the activations are {a.dtype} {tuple(a.shape)} with no scale, and the weights "
            f"{tuple(b.shape)} with scales {tuple(scale_b.shape)}; only a bf16 or f16 matrix is "
            f"quantized, and only for weights with a scale for each 128x128"
        )


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a matrix as e4m3, and a scale for each 1x128 of it, as the kernels make them."""
    k = x.shape[1]
    parts = torch.nn.functional.pad(x.float(), (0, -k % SCALE_BLOCK))
    parts = parts.unflatten(1, (blocks(k), SCALE_BLOCK))
    scale = parts.abs().amax(2).clamp(min=_LEAST_RANGE) / _LARGEST_E4M3
    return (parts / scale[..., None]).flatten(1)[:, :k].to(torch.float8_e4m3fn), scale


def dequantize(matrix: Tensor, scale: Tensor) -> Tensor:
    """Returns it in f32. Along each side `scale` has one value, one for each, or one for 128."""
    for side, extent in enumerate(matrix.shape):
        if scale.shape[side] not in (1, extent):
            scale = scale.repeat_interleave(SCALE_BLOCK, side).narrow(side, 0, extent)
    return matrix.float() * scale.float()
