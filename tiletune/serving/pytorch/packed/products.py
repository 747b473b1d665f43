"""Products with packed weights: the problem of a call, and PyTorch's way to compute it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tiletune.errors import TiletuneError
from tiletune.serving.pytorch import fallback
from tiletune.serving.pytorch.infer_problem import InferredProblem, is_vector, layouts
from tiletune.serving.pytorch.packed.tensors import (
    ACTIVATION_TYPES,
    PackedTensors,
    require_one_device,
    shown,
)
from tiletune.space.problem import MAX_EXTENT, Problem


def infer_linear(
    x: Tensor, words: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, format: str
) -> Iterator[InferredProblem]:
    weights = PackedTensors(words, scales, zeros, format)
    _check_linear(x, weights, bias)
    try:
        rows = x.view(math.prod(x.shape[:-1]), x.shape[-1])
    except RuntimeError:  # its leading dimensions do not merge
        return
    if is_vector(bias, words.shape[:1], x.dtype):
        for inferred in _products(rows, weights, bias is not None):
            yield inferred._replace(shape=(*x.shape[:-1], len(words)))


def linear(
    x: Tensor, words: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, format: str
) -> Tensor:
    weights = PackedTensors(words, scales, zeros, format)
    _check_linear(x, weights, bias)
    require_one_device(x, words, scales, zeros, bias)
    return fallback.linear(x, weights.widen(x.dtype), None if bias is None else bias.to(x.dtype))


def infer_grouped_mm(
    x: Tensor, words: Tensor, scales: Tensor, zeros: Tensor | None, offsets: Tensor, format: str
) -> Iterator[InferredProblem]:
    weights = PackedTensors(words, scales, zeros, format)
    _check_grouped(x, weights, offsets)
    if offsets.is_contiguous():
        for inferred in _products(x, weights, bias=False):
            yield inferred._replace(expert_stride=words[0].numel())


def grouped_mm(
    x: Tensor, words: Tensor, scales: Tensor, zeros: Tensor | None, offsets: Tensor, format: str
) -> Tensor:
    weights = PackedTensors(words, scales, zeros, format)
    _check_grouped(x, weights, offsets)
    require_one_device(x, words, scales, zeros, offsets)
    return each_expert(x, weights, offsets)


def each_expert(rows: Tensor, weights: PackedTensors, offsets: Tensor) -> Tensor:
    """A grouped product that widens one expert at a time."""

    def matrix(expert: int) -> Tensor:
        return weights.expert(expert).widen(rows.dtype).t()

    return fallback.each_group(rows, matrix, offsets, weights.shape[1])


def _products(rows: Tensor, weights: PackedTensors, bias: bool) -> Iterator[InferredProblem]:
    m, (*stack, n, k) = len(rows), weights.shape
    lda = dict(layouts(rows)).get("r")
    if lda and 0 < m <= MAX_EXTENT and weights.suit_kernels(rows):
        problem = Problem(
            "grouped" if stack else "gemm",
            m,
            n,
            k,
            dtype=ACTIVATION_TYPES[rows.dtype],
            bias=bias,
            groups=stack[0] if stack else None,
            weight_format=weights.format,
        )
        yield InferredProblem(problem, (lda, weights.words.shape[-1]), (m, n))


def _check_linear(x: Tensor, weights: PackedTensors, bias: Tensor | None) -> None:
    weights.check()
    weights.check_activations(x)
    if len(weights.shape) != 2:
        raise TiletuneError(
            f"the packed weights are a stack, {list(weights.shape)}; use grouped_mm or moe, or "
            f"pack one matrix"
        )
    if bias is not None and bias.shape != weights.shape[:1]:
        raise TiletuneError(f"bias is {shown(bias)}; it must be [{weights.shape[0]}]")


def _check_grouped(x: Tensor, weights: PackedTensors, offsets: Tensor) -> None:
    weights.check()
    weights.check_activations(x)
    if x.dim() != 2 or len(weights.shape) != 3:
        raise TiletuneError(
            f"x is {shown(x)}, and the packed weights are {list(weights.shape)}; give [m, k] and a "
            f"stack [experts, n, k]"
        )
    needed = weights.shape[:1], torch.int32
    if not isinstance(offsets, Tensor) or (offsets.shape, offsets.dtype) != needed:
        raise TiletuneError(
            f"offsets is {shown(offsets)}; give an int32 row end for each of {weights.shape[0]} "
            f"experts"
        )
