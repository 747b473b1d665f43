"""The numbers of tokens at which layers are recorded and timed."""

import math
from collections.abc import Iterable, Sequence


def standard_sizes(graph_sizes: Iterable[int], most_tokens: int) -> list[int]:
    """The sizes of the CUDA graphs, the powers of two, and the largest step, in order."""
    powers = (1 << exponent for exponent in range(most_tokens.bit_length()))
    return sorted({size for size in (*graph_sizes, *powers, most_tokens) if size <= most_tokens})


def nearest(sizes: Sequence[int], tokens: int) -> int:
    """The bucket of a step: the size that is nearest by ratio."""
    return min(sizes, key=lambda size: abs(math.log(size / tokens)))
