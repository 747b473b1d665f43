"""The tensors of packed weights, as an operator receives them: checking and widening them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tiletune.errors import TiletuneError, require_choice
from tiletune.serving.pytorch.packed import codes
from tiletune.space.weight_formats import WEIGHT_FORMATS, WORD_CODES

ACTIVATION_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


class PackedTensors(NamedTuple):
    """`PackedWeights` whose layout has been checked. That class describes the fields."""

    words: Tensor
    scales: Tensor
    zeros: Tensor | None
    format: str

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.words.shape[:-1], self.words.shape[-1] * WORD_CODES)

    def check(self) -> None:
        """Refuses tensors that `pack` cannot have made."""
        require_choice("format", self.format, WEIGHT_FORMATS)
        if not self._are_consistent():
            raise TiletuneError(
                f"words {shown(self.words)}, scales {shown(self.scales)} and zeros "
                f"{shown(self.zeros)} are no packed {self.format} weights; give the tensors that "
                f"tiletune.pack made"
            )

    def check_activations(self, x: Tensor) -> None:
        """Refuses activations that these weights cannot multiply."""
        k = self.shape[-1]
        if x.dim() == 0 or x.shape[-1] != k or not x.is_floating_point():
            raise TiletuneError(f"x is {shown(x)}; the packed weights take floats, {k} in a row")
        self.check_type(x)

    def check_type(self, x: Tensor) -> None:
        """Refuses activations of another type than the scales', as PyTorch would for weights."""
        if self.scales.dtype not in (x.dtype, torch.uint8) and not torch.is_autocast_enabled():
            raise TiletuneError(
                f"x is {x.dtype}, and the weights were packed with {self.scales.dtype} scales; "
                f"give both one type, bf16 or f16"
            )

    def suit_kernels(self, x: Tensor) -> bool:
        """Whether a kernel can take them with such activations, if both are checked."""
        tensors = self.words, self.scales, self.zeros
        return (
            x.dtype in ACTIVATION_TYPES
            and self.scales.dtype in (x.dtype, torch.uint8)
            and all(each is None or each.is_contiguous() for each in tensors)
        )

    def expert(self, number: int) -> PackedTensors:
        """One matrix of a stack."""
        zeros = None if self.zeros is None else self.zeros[number]
        return PackedTensors(self.words[number], self.scales[number], zeros, self.format)

    def widen(self, dtype: torch.dtype | None = None) -> Tensor:
        """Does what `tiletune.widen` says."""
        usual = self.scales.dtype if self.scales.is_floating_point() else torch.bfloat16
        wide = self.words.new_empty(self.shape, dtype=dtype or usual)
        if wide.dim() == 3:
            for number in range(wide.shape[0]):
                wide[number] = self.expert(number).widen(dtype)
            return wide
        for rows in codes.slabs(*wide.shape):
            zeros = None if self.zeros is None else self.zeros.t()[rows]
            format = WEIGHT_FORMATS[self.format]
            unpacked = codes.from_words(codes.gather_bits(self.words[rows], format))
            wide[rows] = codes.values(unpacked, self.scales.t()[rows], zeros, format)
        return wide

    def _are_consistent(self) -> bool:
        words, scales, zeros = self.words, self.scales, self.zeros
        format = WEIGHT_FORMATS[self.format]
        if not (isinstance(words, Tensor) and isinstance(scales, Tensor)):
            return False
        if words.dtype != torch.int32 or words.dim() not in (2, 3) or not words.numel():
            return False
        *stack, n, k = self.shape
        if format.has_zeros:
            like_scales = scales.shape, torch.uint8
            if not isinstance(zeros, Tensor) or (zeros.shape, zeros.dtype) != like_scales:
                return False
        elif zeros is not None:
            return False
        return bool(
            k % format.group == 0
            and scales.shape == (*stack, k // format.group, n)
            and scales.dtype in ((torch.uint8,) if format.codes == "e2m1" else ACTIVATION_TYPES)
        )


def require_one_device(*tensors: Tensor | None) -> None:
    """Refuses tensors that are on several."""
    first, *others = [each.device for each in tensors if each is not None]
    for other in others:
        if other != first:
            raise TiletuneError(f"the tensors are on {first} and on {other}; move them to one")


def shown(tensor: object) -> str:
    """A tensor's shape and type, for a message."""
    if isinstance(tensor, Tensor):
        return f"{list(tensor.shape)} {tensor.dtype}"
    return "missing" if tensor is None else f"a {type(tensor).__name__}"
