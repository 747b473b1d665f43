"""Call sites with 4-bit weights, which vLLM and a bundle each need in a layout of their own."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiletune.integrations.vllm.site import Site


class Matrix(NamedTuple):
    """The tensors of a 4-bit matrix, or of a stack, in either side's layout."""

    words: Tensor
    scales: Tensor
    zeros: Tensor | None
    bias: Tensor | None


class RepackedSite(Site):
    """The weights are held once, so one side computes every call: vLLM until `repack`, then we.

    Attributes:
        stored: vLLM's own tensors.
        packed: The same in our layout. It is empty until `repack`, except during a `trial`.
        row_operands: How many of the first operands have a row for each token.
    """

    stored: Sequence[Matrix]
    packed: Sequence[Matrix] = ()
    is_repacked = False
    row_operands: int

    @abstractmethod
    def read(self) -> Sequence[Matrix]:
        """Returns a copy of `stored` in our layout."""

    @property
    def trial_bytes(self) -> int:
        return sum(matrix.words.nbytes for matrix in self.stored)

    @contextmanager
    def trial(self) -> Iterator[None]:
        self.packed = self.read()
        try:
            yield
        finally:
            self.packed = ()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def repack(self) -> None:
        """Rewrites the weights where they lie. There is no way back."""
        self.packed = [
            Matrix._make((*map(_take_memory, theirs[:3], ours[:3]), ours.bias))
            for theirs, ours in zip(self.stored, self.read(), strict=True)
        ]
        self.is_repacked = True


def _take_memory(theirs: Any, ours: Tensor | None) -> Tensor | None:
    """Moves our tensor into the memory of vLLM's, if that has room.

    vLLM's is left empty, so that code which still reads it fails, and does not misread it.
    """
    if ours is None:
        return None
    memory = theirs.untyped_storage()
    if memory.nbytes() == theirs.nbytes >= ours.nbytes:
        ours = ours.new_empty(0).set_(memory, 0, ours.shape).copy_(ours)
    theirs.data = theirs.data.new_empty(0)
    return ours
