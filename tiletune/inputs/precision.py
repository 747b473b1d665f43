"""Element types by the names that other tools give them, and whether we can tune them."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from tiletune.inputs.source import Source
from tiletune.inputs.values import label, plain
from tiletune.space.dtypes import DTYPES
from tiletune.space.problem import SCALES
from tiletune.space.weight_formats import WEIGHT_FORMATS

_SPELLINGS = {
    "f16": "fp16 float16 half r16f f16r h",
    "bf16": "bfloat16 bfp16 r16bf bf16r",
    "tf32": "tfloat32 tensorfloat32",
    "f32": "fp32 float32 float single r32f f32r s",
    "f64": "fp64 float64 double r64f f64r d",
    "e4m3": "fp8 f8 float8 fp8e4m3 f8e4m3 fe4m3 e4m3fn fp8e4m3fn float8e4m3 float8e4m3fn "
    "floate4m3 r8fe4m3",
    "e5m2": "bf8 fp8e5m2 f8e5m2 fe5m2 float8e5m2 floate5m2 r8fe5m2",
    "s8": "int8 i8 r8i",
    "s32": "int32 i32 r32i",
    "cf32": "complex64 c32f complex<float>",
    "cf64": "complex128 c64f complex<double>",
}
_NAMES = {each: name for name, others in _SPELLINGS.items() for each in (name, *others.split())}
_TYPE_LIKE = re.compile(r"(?:int|fp|float|complex|^[sufw]|^cf)\d|e\dm\d")
_OTHER_TYPE = re.compile(
    r"(?:\w+\.)?(?:(?:u?int|(?:mx|nv)?fp|float)(?:4|6|8|16)(?:_?e\dm\d\w*|_t|_block\w*)?"
    r"|e\dm\d\w*|w\d+a\d+\w*|nf4|u8)"
)


@dataclass(frozen=True)
class Precision:
    """What a file says of a problem's numbers.

    Attributes:
        dtype: One of ours; None if the file names none, or an obstacle concerns the activations.
        scales, fast_accum, out_dtype: As in `Problem`. They count only if fp8 is tuned.
        weight_format: As in `Problem`.
        obstacle: Why the problem cannot be tuned in the file's own type.
    """

    dtype: str | None = None
    scales: str | None = None
    fast_accum: bool = False
    weight_format: str | None = None
    obstacle: str | None = None
    out_dtype: str | None = None


def dtype_name(written: object) -> str:
    """Our name for a type, or the name as it was written."""
    bare = re.sub(r"^(torch\.|np\.|numpy\.|cuda_|c10::|at::|cutlass::)|_t$", "", plain(written))
    return _NAMES.get(re.sub(r"[\s_-]", "", bare), label(written))


def names_a_type(written: object) -> bool:
    """Whether it is an element type, even one that we cannot tune."""
    name = dtype_name(written)
    return name in DTYPES or _TYPE_LIKE.search(name.lower()) is not None


@lru_cache(maxsize=1024)
def is_only_a_type(written: str) -> bool:
    """Whether a cell under an unknown heading can be nothing but an element type."""
    return len(plain(written)) > 1 and (
        dtype_name(written) in _SPELLINGS or _OTHER_TYPE.fullmatch(plain(written)) is not None
    )


def of_operands(
    a: object, b: object, scales: str | None = None, fast_accum: bool = False
) -> Precision:
    first, second = dtype_name(a), dtype_name(b)
    for name in (first, second):
        if name not in DTYPES:
            return Precision(obstacle=f"no kernel takes the type {name}")
    if first != second:
        return Precision(obstacle=f"no kernel multiplies {first} by {second}")
    if scales not in (None, *SCALES):
        return Precision(obstacle=f"{scales} scales are unsupported")
    return Precision(first, scales, fast_accum)


def with_weight_format(activations: Precision, name: str, obstacle: str | None = None) -> Precision:
    """Weights that are stored narrower than the activations, if a kernel takes them so."""
    if name not in WEIGHT_FORMATS:
        obstacle = f"no kernel takes weight-only quantization ({label(name)})"
    if obstacle := activations.obstacle or obstacle:
        return replace(activations, obstacle=obstacle)
    return replace(activations, weight_format=name)


def with_other_types(
    source: Source, precision: Precision, output: object = None, accumulator: object = None
) -> Precision:
    """Take an f16 output of fp8. Any other output or accumulator than our kernels' gets a note."""
    if precision.dtype is None:
        return precision
    ours = DTYPES[precision.dtype]
    if ours.is_fp8 and output is not None and dtype_name(output) == "f16":
        precision = replace(precision, out_dtype="f16")
    for role, theirs, tuned in (
        ("output", output, precision.out_dtype or ours.output),
        ("accumulator", accumulator, ours.accumulator),
    ):
        if theirs is not None and dtype_name(theirs) not in (tuned, "void", "tf32"):
            source.note(
                f"the {role} of {ours.name} products is {dtype_name(theirs)} in the file, and is "
                f"tuned as {tuned}"
            )
    return precision
