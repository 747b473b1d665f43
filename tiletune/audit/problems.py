"""Random problems that are awkward for a kernel: no size is a multiple of a tile."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tiletune.space.dtypes import DTYPES
from tiletune.space.problem import LAYER_DTYPES, LAYER_SCALES, SCALES, TRIANGLE_CHOICES, Problem
from tiletune.space.tensors import ACTIVATIONS
from tiletune.space.weight_formats import WEIGHT_FORMATS


def plain_problem(kind: str, dtype: str) -> Problem | None:
    """The one that any kernel of this kind and type would take, or None if there is none."""
    if kind == "trmm" and DTYPES[dtype].is_fp8:
        return None
    if kind == "moe":
        return Problem.moe(512, 512, 512, 4, 2, dtype=dtype) if dtype in LAYER_DTYPES else None
    return Problem(kind, 512, 512, 512, dtype=dtype, groups=4 if kind == "grouped" else None)


def ragged_problem(kind: str, dtype: str, rng: random.Random) -> Problem:
    """Mostly large enough for several of the widest tiles, and to go round the longest pipeline."""
    fp8 = DTYPES[dtype].is_fp8
    step = rng.choice([16, 16, 16, 8, 4, 2, 1])

    def extent(least: int, most: int) -> int:
        """An odd multiple of the step, so that the rows allow no wider access."""
        return (rng.randrange(least, most) // step | 1) * step

    def size() -> tuple[int, int, int]:
        short = rng.random() < 0.1
        return extent(260, 420), extent(260, 420), extent(1, 64) if short else extent(500, 1500)

    options: dict[str, Any] = {"dtype": dtype, "alpha": rng.choice([1, -3])}
    options["layout"] = rng.choice(["rc", "rc", "rr", "cr", "cc"])
    if kind == "moe":
        return _ragged_layer(dtype, rng)
    if kind == "trmm":
        options |= {key: rng.choice(allowed) for key, allowed in TRIANGLE_CHOICES.items()}
        options |= {key: rng.random() < 0.5 for key in ("trans", "conj")}
        return Problem.trmm(*size()[:2], **options)
    options["beta"] = rng.choice([0, 0, 2])
    if fp8:
        options |= _fp8_options(dtype, SCALES, rng)
    if kind == "gemm":
        batch = 1 if fp8 else rng.choice([1, 1, 1, 3])
        return Problem.gemm(*size(), batch=batch, bias=rng.random() < 0.25, **options)
    if not fp8 and rng.random() < 0.5:
        return Problem.grouped([size(), (0, step, step), size()], **options)
    m, n, k = size()
    return Problem.experts(3 * m, n, k, rng.choice([3, 40]), **options)


def with_packed_weights(problem: Problem, weight_format: str) -> Problem:
    """The nearest 4-bit problem to a 16-bit one. Its k is an odd number of groups."""
    group = WEIGHT_FORMATS[weight_format].group
    step = group if problem.kind == "moe" else 8
    n, k = (problem.n // step | 1) * step, (problem.k // group | 1) * group
    return replace(problem, n=n, k=k, layout="rc", batch=1, sizes=(), weight_format=weight_format)


def _ragged_layer(dtype: str, rng: random.Random) -> Problem:
    options = _fp8_options(dtype, LAYER_SCALES, rng) if DTYPES[dtype].is_fp8 else {}
    options |= {"bias": rng.random() < 0.3, "activation": rng.choice(ACTIVATIONS)}
    experts, top_k = rng.choice([(3, 2), (40, 6), (5, 9)])
    tokens, hidden = rng.choice([1, 3, 77, 333, 700]), 16 * rng.randrange(17, 70, 2)
    width = (32 if options.get("scales") == "block" else 16) * rng.randrange(7, 25, 2)
    return Problem.moe(tokens, hidden, width, experts, top_k, dtype=dtype, **options)


def _fp8_options(dtype: str, scalings: Sequence[str], rng: random.Random) -> dict[str, Any]:
    """Block scales have a main loop of their own, so they get half of e4m3's problems."""
    if dtype == "e4m3" and rng.random() < 0.5:
        options = {"scales": "block", "fast_accum": False}
    else:
        others = [each for each in scalings if each != "block"]
        options = {"scales": rng.choice(others), "fast_accum": rng.random() < 0.5}
    return options | {"out_dtype": rng.choice([None, None, None, "f16"])}
