"""`pack` and `widen`. PyTorch is optional, so it is imported only when one of them is called."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tiletune.serving.packed_weights import PackedWeights

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def pack(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    format: str,
    checkpoint: str | None = None,
    g_idx: Tensor | None = None,
) -> PackedWeights:
    """Packs a matrix of 4-bit weights, or a stack of experts, on the device that it is on.

    The result shares no memory with the arguments. With a stack, each has the experts first.

    Args:
        codes: uint8 [n,k], from 0 to 15. A code of `int4` stands for 8 less.
        scales: [n,k/group] in the activations' type, bf16 or f16; for mxfp4, e8m0 or its bytes.
        zeros: uint8 [n,k/group], from 0 to 15. An `int4` format needs none, and takes only 8.
        format: As `Problem.weight_format`.
        checkpoint: Says that the tensors are as `gptq`, `gptq_v2`, `awq`, `compressed-tensors` or
            `gpt-oss` stores them, in place of the above.
        g_idx: The group of each input. GPTQ has one, and compressed-tensors may.

    Raises:
        TiletuneError: The tensors are not such weights, or are in activation order.
    """
    import tiletune.serving.pytorch.packed.pack as in_pytorch

    return in_pytorch.pack(codes, scales, zeros, format, checkpoint, g_idx)


def widen(packed: PackedWeights, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the weights as floats: by default in the scales' type, or for mxfp4 in bf16."""
    import tiletune.serving.pytorch.packed.pack as in_pytorch

    return in_pytorch.widen(packed, dtype)
