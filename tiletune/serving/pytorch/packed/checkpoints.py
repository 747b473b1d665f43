"""How each kind of checkpoint stores a matrix of 4-bit weights."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from tiletune.errors import TiletuneError, require_choice
from tiletune.serving.pytorch.packed.codes import nibbles
from tiletune.space.weight_formats import WeightFormat

Shape = tuple[int, ...]


class Stored(NamedTuple):
    """What one of a matrix's tensors must be. `description` says so in a message."""

    shape: Shape
    dtype: torch.dtype
    description: str


class Storage(ABC):
    """One way to store a matrix of n outputs and k inputs. Its methods take a single matrix.

    Attributes:
        codes_dtype, codes_axes: The type of the stored codes, and their axes for a message.
        scales_by_group: Whether the scales are [k/group,n], and not [n,k/group].
        needs_g_idx: Whether every such checkpoint says which group each input belongs to.
    """

    codes_dtype: torch.dtype = torch.int32
    codes_axes: tuple[str, ...]
    scales_by_group = False
    needs_g_idx = False

    @abstractmethod
    def size(self, shape: Shape) -> tuple[int, int] | None:
        """Returns n and k from the shape of the stored codes, or None if it cannot be theirs."""

    @abstractmethod
    def codes(self, stored: Tensor, rows: slice) -> Tensor:
        """Returns some rows as uint8 [rows,k]. The slice's ends are multiples of 8."""

    def stored_zeros(self, n: int, groups: int) -> Stored:
        """What the zero points must be."""
        return Stored((n, groups), torch.uint8, "[n, k/group]")

    def zeros(self, stored: Tensor) -> Tensor:
        """Returns the zero points as uint8 [k/group,n], perhaps with padding after n."""
        return _below_16("zeros", stored).t()


class Plain(Storage):
    """A byte for each code."""

    codes_dtype, codes_axes = torch.uint8, ("n", "k")

    def size(self, shape: Shape) -> tuple[int, int]:
        return shape[0], shape[1]

    def codes(self, stored: Tensor, rows: slice) -> Tensor:
        return _below_16("codes", stored[rows])


class Gptq(Storage):
    """`qweight` has eight inputs in a word, and `qzeros` eight outputs."""

    codes_axes, scales_by_group, needs_g_idx = ("k/8", "n"), True, True

    def size(self, shape: Shape) -> tuple[int, int]:
        return shape[1], 8 * shape[0]

    def codes(self, stored: Tensor, rows: slice) -> Tensor:
        return nibbles(stored.t()[rows])

    def stored_zeros(self, n: int, groups: int) -> Stored:
        return Stored((groups, -(-n // 8)), torch.int32, "[k/group, n/8]")

    def zeros(self, stored: Tensor) -> Tensor:
        return nibbles(stored)


class GptqV1(Gptq):
    """Each zero point is stored less one.

    A zero point of 0 then has no code. AutoGPTQ reads a stored 15 as 0, GPTQModel also carries one
    into the next zero point, and ExLlama's kernels read it as 16.
    """

    def zeros(self, stored: Tensor) -> Tensor:
        zeros = nibbles(stored)
        if zeros.max() == 15:
            raise TiletuneError(
                "a zero point is stored as 15, which GPTQ's libraries read in different ways; "
                "have the one that wrote the checkpoint convert it to gptq_v2, and give "
                "checkpoint='gptq_v2'"
            )
        return zeros + 1


class Awq(Storage):
    """The `gemm` version. A word has eight outputs: the even ones, then the odd ones."""

    codes_axes, scales_by_group = ("k", "n/8"), True

    def size(self, shape: Shape) -> tuple[int, int]:
        return 8 * shape[1], shape[0]

    def codes(self, stored: Tensor, rows: slice) -> Tensor:
        return self.zeros(stored[:, rows.start // 8 : rows.stop // 8]).t()

    def stored_zeros(self, n: int, groups: int) -> Stored:
        return Stored((groups, n // 8), torch.int32, "[k/group, n/8]")

    def zeros(self, stored: Tensor) -> Tensor:
        return nibbles(stored).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1)


class PackQuantized(Storage):
    """compressed-tensors' integers. Codes and zero points are both stored plus 8, as ours are."""

    codes_axes = ("n", "k/8")

    def size(self, shape: Shape) -> tuple[int, int]:
        return shape[0], 8 * shape[1]

    def codes(self, stored: Tensor, rows: slice) -> Tensor:
        return nibbles(stored[rows])

    def stored_zeros(self, n: int, groups: int) -> Stored:
        return Stored((-(-n // 8), groups), torch.int32, "[n/8, k/group]")

    def zeros(self, stored: Tensor) -> Tensor:
        return nibbles(stored.t())


class Mxfp4Pairs(Storage):
    """compressed-tensors' MXFP4: two codes in a byte, the earlier in its low half."""

    codes_dtype, codes_axes = torch.uint8, ("n", "k/2")

    def size(self, shape: Shape) -> tuple[int, int]:
        return shape[0], 2 * shape[1]

    def codes(self, stored: Tensor, rows: slice) -> Tensor:
        return nibbles(stored[rows])


class Mxfp4Blocks(Storage):
    """gpt-oss's `blocks`: such pairs, with an axis for the groups."""

    codes_dtype, codes_axes = torch.uint8, ("n", "k/32", "16")

    def size(self, shape: Shape) -> tuple[int, int] | None:
        return (shape[0], 32 * shape[1]) if shape[2] == 16 else None

    def codes(self, stored: Tensor, rows: slice) -> Tensor:
        return nibbles(stored[rows]).flatten(1)


# For each kind of checkpoint, how it stores integers and how it stores MXFP4.
_CHECKPOINTS: dict[str, tuple[Storage | None, Storage | None]] = {
    "gptq": (GptqV1(), None),
    "gptq_v2": (Gptq(), None),
    "awq": (Awq(), None),
    "compressed-tensors": (PackQuantized(), Mxfp4Pairs()),
    "gpt-oss": (None, Mxfp4Blocks()),
}


def find_storage(checkpoint: str | None, format: WeightFormat) -> Storage:
    """Returns how such a checkpoint stores weights of the format. None is for plain codes."""
    if checkpoint is None:
        return Plain()
    require_choice("checkpoint", checkpoint, tuple(_CHECKPOINTS))
    of_integers, of_floats = _CHECKPOINTS[checkpoint]
    if (storage := of_floats if format.codes == "e2m1" else of_integers) is None:
        held = "mxfp4" if of_floats else "integers, such as int4g128 or uint4g128"
        raise TiletuneError(f"a {checkpoint} checkpoint holds {held}; give that as format")
    return storage


def _below_16(name: str, plain: Tensor) -> Tensor:
    if (largest := int(plain.max())) > 15:
        raise TiletuneError(
            f"{name} holds {largest}; give one number from 0 to 15 in each byte, or name the "
            f"checkpoint that it is from with checkpoint="
        )
    return plain
