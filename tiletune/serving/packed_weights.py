"""`PackedWeights`: 4-bit weights in the layout that the kernels read."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tiletune.errors import TiletuneError
from tiletune.space.weight_formats import PACKED_LAYOUT, WORD_CODES

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeights:
    """A matrix [n,k] of 4-bit weights, or a stack [experts,n,k]. Get one from `pack`.

    To store it, keep all five attributes, and give them to this constructor.

    Attributes:
        words: int32 [...,n,k/8], with eight codes in each.
        scales: [...,k/group,n], in the activations' type; for mxfp4, uint8 exponents.
        zeros: uint8 [...,k/group,n], or None if the format has no zero points.
        format: As `Problem.weight_format`.
        layout: The version of the packed layout. Weights of another than this release's are
            refused wherever they are used.
    """

    words: Tensor
    scales: Tensor
    zeros: Tensor | None
    format: str
    layout: int

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weights which it stands for."""
        return (*self.words.shape[:-1], self.words.shape[-1] * WORD_CODES)

    def arrays(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the words, the scales and the zero points, if their layout is this release's."""
        if self.layout != PACKED_LAYOUT:
            raise TiletuneError(
                f"these weights were packed in layout {self.layout!r}, and this release reads "
                f"layout {PACKED_LAYOUT}; pack them again from the checkpoint"
            )
        return self.words, self.scales, self.zeros

    def to(self, device: torch.device | str | int) -> PackedWeights:
        """Returns the same weights on another device."""
        words, scales, zeros = (
            None if each is None else each.to(device=device) for each in self.arrays()
        )
        return replace(self, words=words, scales=scales, zeros=zeros)

    def __repr__(self) -> str:
        return f"<PackedWeights {list(self.shape)} {self.format}, layout {self.layout}>"
