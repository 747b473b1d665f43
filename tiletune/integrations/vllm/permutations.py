"""Undoes a rearrangement of weights that is known only by the function that makes it.

vLLM's kernels each keep 4-bit codes in an order of their own. Their packing functions only move
codes, so packing a few numbered samples shows where each one goes.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tiletune.integrations.vllm.site import Unsupported
from tiletune.serving.pytorch.packed.codes import from_words, nibbles

BAND = 64  # inputs; Marlin and Machete store each such band of a matrix whole, and all alike
_STEP_BYTES = 1 << 25


def find_places(
    rearrange: Callable[[Tensor], Tensor], shape: tuple[int, ...], device: torch.device
) -> Tensor:
    """Returns, for each element of a tensor, its index in what `rearrange` makes of it.

    Args:
        rearrange: Moves uint8 numbers from 0 to 15, and may return them in any type.

    Raises:
        Unsupported: It does more than move them.
    """
    numbers = torch.arange(math.prod(shape), device=device)
    origins = torch.zeros_like(numbers)
    for shift in range(0, len(numbers).bit_length(), 4):
        digits = rearrange((numbers >> shift & 15).to(torch.uint8).view(shape)).flatten()
        if digits.shape != numbers.shape:
            raise Unsupported("vLLM pads its 4-bit weights")
        origins |= digits.long() << shift
    ordered, places = origins.sort()
    if not torch.equal(ordered, numbers):
        raise Unsupported("vLLM's kernel changes its 4-bit weights, and does not only move them")
    return places


def pack_nibbles(codes: Tensor) -> Tensor:
    """Undoes `nibbles`: eight neighbours along the last axis become one int32."""
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)


class CodeOrder:
    """Where a kernel of vLLM keeps each code of a matrix with n outputs.

    Args:
        repack: Makes that kernel's tensor from a band in GPTQ's form, int32 [BAND/8,n].
    """

    def __init__(self, repack: Callable[[Tensor], Tensor], n: int, device: torch.device) -> None:
        def rearrange(ours: Tensor) -> Tensor:
            by_output = pack_nibbles(from_words(pack_nibbles(ours)))
            return nibbles(_in_memory_order(repack(by_output.t())))

        places = find_places(rearrange, (n, BAND), device).view(-1, 2).t().contiguous()
        # For the low and the high half of each of our bytes: vLLM's byte, and the shift in it.
        self._bytes, self._shifts = (places >> 1).int(), (4 * (places & 1)).to(torch.uint8)
        self._n = n

    def words(self, stored: Tensor, experts: int) -> Tensor:
        """Returns a copy of a stack in the packed layout, as int32 [experts,n,k/8]."""
        n, band_bytes = self._n, self._n * BAND // 2
        bands = _in_memory_order(stored).view(torch.uint8).view(experts, -1, band_bytes)
        words = stored.new_empty((experts, n, bands.shape[1], BAND // 8), dtype=torch.int32)
        bands_at_once = max(1, _STEP_BYTES // band_bytes)
        experts_at_once = max(1, bands_at_once // bands.shape[1])
        for source, target in zip(
            bands.split(experts_at_once), words.transpose(1, 2).split(experts_at_once), strict=True
        ):
            for theirs, ours in zip(
                source.split(bands_at_once, 1), target.split(bands_at_once, 1), strict=True
            ):
                low, high = (
                    theirs.index_select(2, places) >> shifts
                    for places, shifts in zip(self._bytes, self._shifts, strict=True)
                )
                ours.copy_((low & 15 | high << 4).view(torch.int32).view(ours.shape))
        return words.flatten(2)


def _in_memory_order(tensor: Tensor) -> Tensor:
    """A repacked tensor's shape and strides mean nothing to its kernel."""
    return tensor.detach().as_strided((tensor.numel(),), (1,))
