"""The element types of CUTLASS's templates, which are more than those that a problem can have."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Element:
    """A template's element type.

    Attributes:
        cpp: Its name in C++.
        size: Bytes in memory.
        accumulators: The types in which instructions sum its products, the usual one first.
        output: The usual type of C and D.
    """

    name: str
    cpp: str
    size: int
    accumulators: tuple[str, ...]
    output: str

    @property
    def is_complex(self) -> bool:
        return self.name in ("cf32", "cf64")

    @property
    def vector(self) -> int:
        """The elements that a thread moves to shared memory at once: 16 bytes, or one wide one."""
        return 1 if self.size >= 8 else 16 // self.size


ELEMENTS = {
    element.name: element
    for element in (
        Element("f16", "cutlass::half_t", 2, ("f32", "f16"), "f16"),
        Element("bf16", "cutlass::bfloat16_t", 2, ("f32",), "bf16"),
        Element("tf32", "cutlass::tfloat32_t", 4, ("f32",), "f32"),
        Element("f32", "float", 4, ("f32",), "f32"),
        Element("f64", "double", 8, ("f64",), "f64"),
        Element("e4m3", "cutlass::float_e4m3_t", 1, ("f32", "f16"), "bf16"),
        Element("e5m2", "cutlass::float_e5m2_t", 1, ("f32", "f16"), "bf16"),
        Element("s8", "int8_t", 1, ("s32",), "s32"),
        Element("s32", "int32_t", 4, ("s32",), "s32"),
        Element("cf32", "cutlass::complex<float>", 8, ("cf32",), "cf32"),
        Element("cf64", "cutlass::complex<double>", 16, ("cf64",), "cf64"),
    )
}
FP8 = ("e4m3", "e5m2")


def type_clash(a: str, b: str, accumulator: str, output: str) -> str | None:
    """Why no instruction and epilogue join these four types."""
    if a != b and not (a in FP8 and b in FP8):
        return f"A is {a} and B is {b}; give them one type"
    if accumulator not in (allowed := ELEMENTS[a].accumulators):
        return f"{a} accumulates in {' or '.join(allowed)}, not {accumulator}"
    if ELEMENTS[output].is_complex != ELEMENTS[accumulator].is_complex:
        return f"sums in {accumulator} cannot be stored as {output}; use {ELEMENTS[a].output}"
    return None
