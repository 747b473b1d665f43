"""The options that several commands share, and the problems that they describe."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tiletune.errors import TiletuneError, require_choice
from tiletune.space.families.cutlass2x.parsing import OP_CLASSES
from tiletune.space.family import Axes
from tiletune.space.keys import parse_extents
from tiletune.space.problem import KINDS, Problem


def _option(name: str, metavar: str | None, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


Kind = Annotated[str, _option("--problem", "KIND", "gemm, grouped, trmm or moe.")]
KindOrFilter = Annotated[
    str | None,
    _option("--problem", "KIND", "gemm, grouped, trmm or moe. With a file, only a filter."),
]
Arch = Annotated[
    str, _option("--arch", "ARCH", "The architecture to deploy on: sm80, ...; default: the GPU's.")
]
Shapes = Annotated[
    list[str] | None,
    _option(
        "--shape",
        "MxNxK",
        "Repeatable; trmm takes MxN. For grouped: with --groups, each is a problem of M rows in "
        "all; without, they are the groups of one problem. For moe: tokens x width x hidden.",
    ),
]
Model = Annotated[
    Path | None, _option("--model", "FILE", "A Hugging Face config.json, or its folder.")
]
ShapeFiles = Annotated[
    list[Path] | None,
    _option("--shapes", "FILE", "Repeatable: a list, a recording, or another tool's file or log."),
]
Tokens = Annotated[
    list[str] | None,
    _option("--tokens", "N,N,...", "A model's tokens in a step; default: 1,16,128,1024."),
]
Tp = Annotated[int, _option("--tp", "N", "A model's ranks of tensor parallelism; default: 1.")]
Ep = Annotated[
    int,
    _option("--ep", "N", "A model's ranks that share its experts, each kept whole; default: 1."),
]
ExpertCounts = Annotated[
    Path | None,
    _option("--expert-counts", "FILE", "Recorded rows of each expert, for the routings."),
]
Groups = Annotated[int | None, _option("--groups", "N", "The number of experts (grouped, moe).")]
TopK = Annotated[int | None, _option("--top-k", "N", "The experts of each token (moe).")]
Activation = Annotated[
    str | None,
    _option("--activation", "NAME", "silu (default), gelu, gelu_tanh or swiglu_oai (moe)."),
]
Batch = Annotated[int, _option("--batch", "N", "Products of the same size (gemm).")]
Dtype = Annotated[
    str | None,
    _option(
        "--dtype",
        "TYPE",
        "f16, bf16, tf32, f32, f64, e4m3, e5m2, s8, or complex cf32 or cf64; default: bf16, and "
        "f32 for trmm.",
    ),
]
Layout = Annotated[
    str | None,
    _option(
        "--layout",
        "LETTERS",
        "r(ow) or c(olumn) for A, B and optionally the output; default: rc, and rr for trmm.",
    ),
]
Bias = Annotated[bool, _option("--bias", None, "Add a vector to every row (gemm, moe).")]
Alpha = Annotated[float | None, _option("--alpha", "X", "The factor of the product; default: 1.")]
Beta = Annotated[float | None, _option("--beta", "X", "The factor of C; default: 0.")]
Side = Annotated[str | None, _option("--side", "SIDE", "left (default) or right (trmm).")]
Fill = Annotated[str | None, _option("--fill", "FILL", "lower (default) or upper (trmm).")]
Diag = Annotated[str | None, _option("--diag", "DIAG", "nonunit (default) or unit (trmm).")]
Trans = Annotated[bool, _option("--trans", None, "Transpose the triangle (trmm).")]
Conj = Annotated[
    bool, _option("--conj", None, "Conjugate the triangle (trmm); with --trans, BLAS's C.")
]
Scales = Annotated[
    str | None,
    _option(
        "--scales",
        "KIND",
        "row (default: per token and channel), tensor, row_tensor or tensor_row (A's first), or "
        "block: 1x128 of A and 128x128 of B (fp8).",
    ),
]
OutDtype = Annotated[str | None, _option("--out-dtype", "TYPE", "bf16 (default) or f16 (fp8).")]
WeightFormat = Annotated[
    str | None,
    _option(
        "--weight-format",
        "FORMAT",
        "4-bit weights: int4g32, int4g64, int4g128, the same with zero points as uint4g32 and so "
        "on, or mxfp4. With a file, none means unquantized weights.",
    ),
]
FastAccum = Annotated[bool, _option("--fast-accum", None, "Allow sums of about 14 bits (fp8).")]
OpClass = Annotated[str | None, _option("--op-class", "CLASS", "CUTLASS's operator class.")]
Families = Annotated[
    list[str] | None,
    _option("--family", "NAME", "Repeatable; default: the first that can serve each problem."),
]
Json = Annotated[bool, _option("--json", None, "Print JSON Lines.")]

DEFAULT_EXPERTS, DEFAULT_TOP_K = 128, 8
# For each kind: what the default is, and its shapes by name.
DEFAULTS: dict[str, tuple[str, list[tuple[str | None, str]]]] = {
    "gemm": (
        "Llama-3-8B's qkv projection at 16 and 1024 tokens",
        [("qkv", "16x6144x4096"), ("qkv", "1024x6144x4096")],
    ),
    "grouped": (
        "Qwen3-30B-A3B's two expert layers at 16 and 128 tokens, 8 experts a token",
        [
            ("gate_up", "128x1536x2048"),
            ("gate_up", "1024x1536x2048"),
            ("down", "128x2048x768"),
            ("down", "1024x2048x768"),
        ],
    ),
    "trmm": ("square matrices of order 2048 and 4096", [(None, "2048x2048"), (None, "4096x4096")]),
    "moe": (
        "Qwen3-30B-A3B's expert layer at 16 and 1024 tokens",
        [("moe", "16x768x2048"), ("moe", "1024x768x2048")],
    ),
}


def make_problems(
    kind: str, shapes: list[str] | None, groups: int | None, **options: Any
) -> list[Problem]:
    """The problems that the options describe. Options that are None keep their defaults."""
    require_choice("problem", kind, KINDS)
    options = {key: value for key, value in options.items() if value is not None}
    named: list[tuple[str | None, str]] = [(None, shape) for shape in shapes or ()]
    if not named:
        named = DEFAULTS[kind][1]
        groups = DEFAULT_EXPERTS if kind in ("grouped", "moe") and groups is None else groups
        if kind == "moe" and groups:
            options.setdefault("top_k", min(DEFAULT_TOP_K, groups))
    if kind == "moe" and (groups is None or "top_k" not in options):
        raise TiletuneError(
            "an expert layer needs --groups, its experts, and --top-k, those of each token; its "
            "--shape is tokens x width x hidden"
        )
    forms = ["MxN", "MxNxK"] if kind == "trmm" else ["MxNxK"]
    sizes: list[tuple[str | None, Any]] = [
        (name, parse_extents(shape, "shape", forms)) for name, shape in named
    ]

    if kind == "grouped" and groups is None:
        if len(sizes) == 1:
            raise TiletuneError(
                "one shape is no group; add --groups N to share its rows among N experts, or "
                "repeat --shape for each group"
            )
        return [Problem.grouped([size for _, size in sizes], **options)]
    problems = []
    for name, size in sizes:
        if kind == "trmm":
            problem = Problem.trmm(*size[:2], groups=groups, name=name, **options)
            k = size[2] if len(size) == 3 else problem.k
            problems.append(Problem.from_row(problem.to_row() | {"k": k}))
        else:
            problems.append(Problem(kind, *size, groups=groups, name=name, **options))
    return problems


def with_layer_family(families: tuple[str, ...]) -> tuple[str, ...]:
    """`--family wgmma` brings `moe`, whose expert layers are made of `wgmma` products."""
    return (*families, "moe") if "wgmma" in families and "moe" not in families else families


def narrowed_axes(op_class: str | None) -> Axes:
    if op_class is None:
        return {}
    require_choice("operator class", op_class, OP_CLASSES)
    return {"op_class": (op_class,)}
