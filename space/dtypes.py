"""Element types."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    """An element type.

    Attributes:
        size: Bytes in memory.
        precision: Significand bits that take part in a product, the hidden one included; 0 for
            an integer, which is never rounded.
        storage: The type that holds it in memory. tf32 is f32 data, rounded as it is multiplied.
        accumulator: The type in which its products are summed.
        output: The type of C, D and the bias.
    """

    name: str
    size: int
    precision: int
    storage: str
    accumulator: str
    output: str

    @property
    def is_fp8(self) -> bool:
        return self.size == 1 and not self.is_integer

    @property
    def is_integer(self) -> bool:
        return not self.precision

    @property
    def real(self) -> str:
        """The type of a complex number's two parts. Any other type is its own."""
        return self.name.removeprefix("c")

    @property
    def is_complex(self) -> bool:
        return self.real != self.name

    @property
    def parts(self) -> int:
        """The real numbers in one element."""
        return 2 if self.is_complex else 1

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to this type."""
        return 0.0 if self.is_integer else 2.0**-self.precision


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("f16", 2, 11, "f16", "f32", "f16"),
        DType("bf16", 2, 8, "bf16", "f32", "bf16"),
        DType("tf32", 4, 11, "f32", "f32", "f32"),
        DType("f32", 4, 24, "f32", "f32", "f32"),
        DType("f64", 8, 53, "f64", "f64", "f64"),
        DType("e4m3", 1, 4, "e4m3", "f32", "bf16"),
        DType("e5m2", 1, 3, "e5m2", "f32", "bf16"),
        DType("s8", 1, 0, "s8", "s32", "s32"),
        DType("cf32", 8, 24, "cf32", "cf32", "cf32"),
        DType("cf64", 16, 53, "cf64", "cf64", "cf64"),
    )
}
# Every type that lies in memory: those that a problem can have, s8's sums, and the words, zero
# points and exponents of 4-bit weights.
STORED = DTYPES | {
    name: DType(name, size, 0, name, name, name)
    for name, size in (("s32", 4), ("u32", 4), ("u8", 1), ("e8m0", 1))
}
