"""Moves 4-bit codes into and out of words, and says what number each stands for.

Nothing here copies from the host or reads on it, so a CUDA graph can capture it.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from tiletune.space.weight_formats import E2M1_BITS, RUN_CODES, RUN_ORDER, WeightFormat

ZERO_OF_INT4 = 8
_SLAB_CODES = 1 << 22

# `RUN_ORDER` permutes the bits of a code's place, so it is a transpose of a run that has an axis
# for each bit. Axis 0 counts the runs, and the last is the lowest bit.
_BITS = RUN_CODES.bit_length() - 1
_TO_WORDS = (0, *(_BITS + 1 - RUN_ORDER[1 << bit].bit_length() for bit in reversed(range(_BITS))))
_FROM_WORDS = tuple(_TO_WORDS.index(axis) for axis in range(_BITS + 1))
_E2M1_MOVES = tuple(enumerate(place for places in E2M1_BITS for place in places))


def slabs(n: int, k: int) -> list[slice]:
    """Divides a matrix's rows, at multiples of 8, to bound the memory that a step takes."""
    rows = max(1, _SLAB_CODES // (8 * k)) * 8
    return [slice(start, start + rows) for start in range(0, n, rows)]


def nibbles(integers: Tensor) -> Tensor:
    """Returns the nibbles along the last axis as uint8, each integer's from its lowest on."""
    pairs = integers.contiguous().unsqueeze(-1).view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-3)


def to_words(codes: Tensor) -> Tensor:
    """Packs uint8 codes [rows,k] as int32 [rows,k/8]."""
    ordered = _reordered(codes, _TO_WORDS)
    return (ordered[:, ::2] | ordered[:, 1::2] << 4).view(torch.int32)


def from_words(words: Tensor) -> Tensor:
    """Undoes `to_words`."""
    return _reordered(nibbles(words), _FROM_WORDS)


def scatter_bits(words: Tensor, format: WeightFormat) -> Tensor:
    """Moves the bits of `to_words`'s nibbles to where the format keeps them."""
    return _moved(words, _E2M1_MOVES) if format.codes == "e2m1" else words


def gather_bits(words: Tensor, format: WeightFormat) -> Tensor:
    """Undoes `scatter_bits`."""
    return _moved(words, [(to, at) for at, to in _E2M1_MOVES]) if format.codes == "e2m1" else words


def values(codes: Tensor, scales: Tensor, zeros: Tensor | None, format: WeightFormat) -> Tensor:
    """Returns codes [rows,k] in f32, given their scales and zero points as [rows,k/group]."""
    groups = codes.unflatten(1, (-1, format.group))
    if format.codes == "e2m1":
        numbers, scales = _e2m1(groups), scales.view(torch.float8_e8m0fnu)
    else:
        numbers = groups.float() - (ZERO_OF_INT4 if zeros is None else zeros[..., None])
    return (numbers * scales.float()[..., None]).flatten(1)


def _moved(words: Tensor, moves: Sequence[tuple[int, int]]) -> Tensor:
    """Moves each bit of each half of a word, and all that go equally far at once."""
    masks: Counter[int] = Counter()
    for at, to in moves:
        masks[to - at] += -(1 << to) if to == 15 else 1 << to
    halves = words.contiguous().view(torch.int16)
    moved = torch.zeros_like(halves)
    for shift, mask in masks.items():
        moved |= (halves << shift if shift > 0 else halves >> -shift) & mask
    return moved.view(torch.int32)


def _reordered(codes: Tensor, axes: tuple[int, ...]) -> Tensor:
    runs = codes.reshape(-1, *[2] * _BITS)
    return runs.permute(axes).contiguous().view(codes.shape)


def _e2m1(codes: Tensor) -> Tensor:
    """The low three bits count 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the fourth is the sign."""
    step = codes & 7
    magnitude = (step + (step.clamp(min=4) - 4) + 2 * (step == 7)).float() / 2
    return torch.where(codes > 7, -magnitude, magnitude)
