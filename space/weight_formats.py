"""The formats of 4-bit weights, and the one layout in which every kernel reads them.

A matrix has a row of k codes for each of its n outputs. A word of 32 bits holds 8 codes, and each
run of 32 codes fills four words, in the order of `RUN_ORDER`. Then `ldmatrix` gives each thread
the word with its own codes, and one shift and one mask give it two neighbours along k. Rows stay
whole, so a kernel may take them in any order, as gated weights need.

Scales and zero points lie apart from the codes, as `[k / group, n]`, so that a tile's are together.
"""

from dataclasses import dataclass
from typing import Literal

PACKED_LAYOUT = 1  # the version of what this module describes
WORD_CODES, RUN_CODES = 8, 32
PACKED_DTYPES = ("bf16", "f16")  # of the activations

# For each nibble of a run's four words, from the lowest on, the place along k of its code.
RUN_ORDER = tuple(
    8 * (nibble % 4) + 2 * word + nibble // 4 for word in range(4) for nibble in range(WORD_CODES)
)

# e2m1 codes do not stay nibbles. For each nibble of half a word, these are the places of its bits,
# from the lowest on. Three of the four then need only a shift and a mask to be laid out as a bf16.
E2M1_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11))


@dataclass(frozen=True)
class WeightFormat:
    """What a code from 0 to 15 stands for.

    Attributes:
        codes: `int4` is `(code - 8) * scale`, and `uint4` is `(code - zero) * scale`, with a scale
            of the activations' type and a zero point of one byte. `e2m1` is a 4-bit float, times
            an e8m0 scale.
        group: The codes along k that share a scale and a zero point.
    """

    codes: Literal["int4", "uint4", "e2m1"]
    group: int

    @property
    def has_zeros(self) -> bool:
        return self.codes == "uint4"

    def scale_type(self, activations: str) -> str:
        """The name of the type in which its scales are stored."""
        return "e8m0" if self.codes == "e2m1" else activations


# A bundle's flags hold a format's place in this list, so new ones go at the end.
WEIGHT_FORMATS = {
    "int4g32": WeightFormat("int4", 32),
    "int4g64": WeightFormat("int4", 64),
    "int4g128": WeightFormat("int4", 128),
    "uint4g32": WeightFormat("uint4", 32),
    "uint4g64": WeightFormat("uint4", 64),
    "uint4g128": WeightFormat("uint4", 128),
    "mxfp4": WeightFormat("e2m1", 32),
}
