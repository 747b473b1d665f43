"""Element types."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    """An element type.

    Attributes:
        size: Bytes in memory.
        precision: Significand bits that take part in a product, the hidden one included.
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
    def output_size(self) -> int:
        return DTYPES[self.output].size

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to this type."""
        return 2.0**-self.precision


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
    )
}
