"""The values that the fields of a `Problem` may have, alone and together."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tiletune.errors import TiletuneError, require_choice
from tiletune.space.dtypes import DTYPES
from tiletune.space.numerics import SCALINGS
from tiletune.space.tensors import ACTIVATIONS, Size
from tiletune.space.weight_formats import PACKED_DTYPES, WEIGHT_FORMATS

if TYPE_CHECKING:
    from tiletune.space.problem import Problem

PRODUCT_KINDS = ("gemm", "grouped", "trmm")
KINDS = (*PRODUCT_KINDS, "moe")
OUT_DTYPES = ("bf16", "f16")  # of fp8 problems
LAYER_DTYPES = ("bf16", "f16", "e4m3")
LAYER_SCALES = ("row", "row_tensor", "block")
LAYOUTS = ("rc", "rr", "cr", "cc", "rcc", "rrc", "crc", "ccc")
TRIANGLE_CHOICES = {
    "side": ("left", "right"),
    "fill": ("lower", "upper"),
    "diag": ("nonunit", "unit"),
}
SCALES = tuple(SCALINGS)
MAX_EXTENT = 2**31 - 1  # kernels index rows and columns with int32
MOST_TOP_K = 255  # a bundle's flags have 8 bits for it
ROUTINGS = 3  # of a problem with experts; each takes a reference of its own on the GPU


def normal_fields(problem: Problem) -> dict[str, Any]:
    """Checks each field by itself, and returns those that have a default or a normal form."""
    require_choice("problem", problem.kind, KINDS)
    require_choice("dtype", problem.dtype, DTYPES)
    normal: dict[str, Any] = {
        key: _extent(key, getattr(problem, key)) for key in ("m", "n", "k", "batch")
    }
    normal |= {key: _finite(key, getattr(problem, key)) for key in ("alpha", "beta", "weight")}
    if normal["weight"] < 0:
        raise TiletuneError(f"weight is {problem.weight!r}; it must be 0 or more")
    if not isinstance(problem.name, str | None):
        raise TiletuneError(f"name is {problem.name!r}; give it as text")
    flags = ("bias", "trans", "conj", "fast_accum")
    normal |= {key: bool(getattr(problem, key)) for key in flags}
    normal["sizes"] = tuple(map(group_size, problem.sizes))
    normal["expert_counts"] = _expert_counts(problem.expert_counts)
    layout = str(problem.layout)
    normal["layout"] = layout[:2] if layout[2:] == "r" else layout
    require_choice("layout", normal["layout"], LAYOUTS)
    if problem.kind in ("grouped", "moe"):
        normal["groups"] = _extent("groups", problem.groups)
    if problem.kind == "moe":
        normal["top_k"] = _extent("top_k", problem.top_k)
        normal["activation"] = problem.activation or ACTIVATIONS[0]
        require_choice("activation", normal["activation"], ACTIVATIONS)
    if problem.out_dtype == DTYPES[problem.dtype].output:
        normal["out_dtype"] = None
    if problem.kind == "trmm":
        for key, allowed in TRIANGLE_CHOICES.items():
            normal[key] = getattr(problem, key) or allowed[0]
            require_choice(key, normal[key], allowed)
        normal["conj"] &= DTYPES[problem.dtype].is_complex
    if DTYPES[problem.dtype].is_fp8:
        normal["scales"] = problem.scales or "row"
        require_choice("scales", normal["scales"], SCALES)
    return normal


def check_combination(problem: Problem) -> None:
    """Refuses fields that do not go together. They must be in their normal form."""
    for key, given, kinds in (
        ("batch", problem.batch != 1, ("gemm",)),
        ("bias", problem.bias, ("gemm", "moe")),
        ("beta", problem.beta != 0, ("gemm", "grouped")),
        ("alpha", problem.alpha != 1, PRODUCT_KINDS),
        ("groups", problem.groups is not None, ("grouped", "moe")),
        ("sizes", problem.sizes, ("grouped",)),
        *((key, getattr(problem, key) is not None, ("moe",)) for key in ("top_k", "activation")),
        *((key, getattr(problem, key), ("trmm",)) for key in (*TRIANGLE_CHOICES, "trans", "conj")),
    ):
        if given and problem.kind not in kinds:
            raise TiletuneError(
                f"{key} applies to {' and '.join(kinds)}, not to {problem.kind}; leave it out"
            )
    for key in ("alpha", "beta") if DTYPES[problem.dtype].is_integer else ():
        if (value := getattr(problem, key)) % 1 or abs(value) > MAX_EXTENT:
            raise TiletuneError(
                f"{key} is {value:g}; {problem.dtype} products are summed and scaled in s32, so "
                f"give a whole number that fits it"
            )
    if not DTYPES[problem.dtype].is_fp8 and (problem.scales or problem.fast_accum):
        raise TiletuneError(
            f"scales and fast_accum apply to e4m3 and e5m2, not to {problem.dtype}; leave them "
            f"out, or use dtype e4m3"
        )
    if problem.scales and (problem.batch > 1 or problem.sizes or problem.kind == "trmm"):
        raise TiletuneError(f"{problem.dtype} is for a single gemm or for experts; use bf16")
    _check_formats(problem)
    if problem.weight_format is not None:
        _check_packed_weights(problem, problem.weight_format)
    if len(problem.layout) == 3 and (problem.bias or problem.has_experts):
        what = "a bias" if problem.bias else "experts"
        raise TiletuneError(f"{what} needs a row-major output; use layout {problem.layout[:2]}")
    if problem.expert_counts and not (problem.has_experts or problem.kind == "moe"):
        raise TiletuneError("expert_counts applies to experts alone; leave it out")
    for counts in problem.expert_counts:
        if len(counts) != problem.groups:
            raise TiletuneError(
                f"a record has {len(counts)} counts for {problem.groups} experts; give one each"
            )
    order = problem.m if problem.side == "left" else problem.n
    if problem.kind == "trmm" and problem.k != order:
        raise TiletuneError(
            f"the triangle on the {problem.side} of a {problem.m}x{problem.n} product is "
            f"{order}x{order}, but k is {problem.k}; give the shape as {problem.m}x{problem.n}"
        )


def _check_formats(problem: Problem) -> None:
    if problem.out_dtype is not None:
        if not DTYPES[problem.dtype].is_fp8:
            raise TiletuneError(
                f"out_dtype applies to e4m3 and e5m2, not to {problem.dtype}; leave it out"
            )
        require_choice("out_dtype", problem.out_dtype, OUT_DTYPES)
    if problem.scales == "block" and problem.dtype != "e4m3":
        raise TiletuneError(f"block scales go with e4m3, not with {problem.dtype}; use e4m3")
    if problem.scales == "block" and problem.fast_accum:
        raise TiletuneError("block scales go with exact sums; leave out fast_accum")
    if problem.scales not in (None, "tensor", "row") and len(problem.layout) == 3:
        raise TiletuneError(f"{problem.scales} scales need a row-major output; use layout rc")
    if problem.kind != "moe":
        return
    require_choice("dtype of an expert layer", problem.dtype, LAYER_DTYPES)
    require_choice("layout of an expert layer", problem.layout, ("rc",))
    if problem.scales:
        require_choice("scales of an expert layer", problem.scales, LAYER_SCALES)
    if (problem.top_k or 0) > MOST_TOP_K:
        raise TiletuneError(f"top_k is {problem.top_k}; it must be {MOST_TOP_K} at most")


def _check_packed_weights(problem: Problem, name: str) -> None:
    require_choice("weight_format", name, WEIGHT_FORMATS)
    require_choice(f"dtype with {name} weights", problem.dtype, PACKED_DTYPES)
    if problem.batch > 1 or problem.sizes or problem.kind == "trmm":
        raise TiletuneError(
            "weight_format is for a single gemm, experts or an expert layer; leave it out"
        )
    require_choice(f"layout with {name} weights", problem.layout, ("rc",))
    group, depths = WEIGHT_FORMATS[name].group, {"k": problem.k}
    if problem.kind == "moe":
        depths = {"the hidden size": problem.k, "the experts' width": problem.n}
    for what, depth in depths.items():
        if depth % group:
            raise TiletuneError(
                f"{what} is {depth:,}, which {name}'s groups of {group} do not divide; "
                f"use a format with groups that do, or 16-bit weights"
            )


def _extent(key: str, value: Any, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if not least <= number <= MAX_EXTENT:
        raise TiletuneError(
            f"{key} is {value!r}; it must be a whole number from {least} to {MAX_EXTENT:,}"
        )
    return number


def group_size(size: Iterable[int]) -> Size:
    try:
        m, n, k = size
    except (TypeError, ValueError):
        raise TiletuneError(f"a group's size is {size!r}; give it as (m, n, k)") from None
    return _extent("m", m, least=0), _extent("n", n), _extent("k", k)


def _expert_counts(records: Iterable[Iterable[int]]) -> tuple[tuple[int, ...], ...]:
    try:
        found = tuple(tuple(map(operator.index, counts)) for counts in records)
    except TypeError:
        found = ((),)
    if len(found) > ROUTINGS or not all(any(counts) and min(counts) >= 0 for counts in found):
        raise TiletuneError(
            f"expert_counts must be at most {ROUTINGS} lists of whole numbers, none negative and "
            f"not all 0, such as [[5, 0, 3]]"
        )
    return found


def _finite(key: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise TiletuneError(f"{key} is {value!r}; it must be a finite number, and real")
    return number
