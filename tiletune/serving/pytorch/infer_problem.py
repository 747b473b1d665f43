"""Infers the `Problem` of a call from the shapes, strides and dtypes of its tensors.

Each public function takes the arguments of the operator of the same name. Several problems can
describe one call (a single row is both row-major and column-major), so it yields all of them, the
preferred one first. It yields none if no kernel could use the tensors without a copy.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiletune.serving.pytorch import fallback, scales
from tiletune.space.problem import MAX_EXTENT, OUT_DTYPES, Problem

DTYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "cf32",
    torch.complex128: "cf64",
}
FP8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


class InferredProblem(NamedTuple):
    """A problem that describes a call, with the strides that a launch needs.

    Attributes:
        lds: The leading dimensions of the operator's first and second tensor.
        shape: The shape of the output.
        expert_stride: The elements from one expert's weights to the next one's.
        same_routine: The cuBLAS routine that PyTorch calls for this problem, if tuning timed it.
        scale_strides: For block scales, the `tiletune_strides` of A's and of B's.
    """

    problem: Problem
    lds: tuple[int, int]
    shape: tuple[int, ...]
    expert_stride: int = 0
    same_routine: str | None = None
    scale_strides: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())


def allows_tf32() -> bool:
    """Whether PyTorch's global setting lets float32 products use TF32."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[InferredProblem]:
    if x.dim() < 1 or weight.dim() != 2 or not is_vector(bias, weight.shape[:1], x.dtype):
        return
    try:
        rows = x.view(math.prod(x.shape[:-1]), x.shape[-1])
    except RuntimeError:  # its leading dimensions do not merge
        return
    shape = (*x.shape[:-1], weight.shape[0])
    routine = "cublasGemmEx" if bias is None else "cublasLtMatmul"
    for inferred in _products("gemm", rows, weight.t(), DTYPES, bias=bias is not None):
        # PyTorch computes f32 and tf32 by one call, whose precision is a global setting.
        same = inferred.problem.dtype != "f32" or not allows_tf32()
        yield inferred._replace(shape=shape, same_routine=routine if same else None)


def grouped_mm(x: Tensor, weights: Tensor, offsets: Tensor) -> Iterator[InferredProblem]:
    return _experts(x, weights, offsets, DTYPES)


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | None,
    scale_b: Tensor,
    bias: Tensor | None,
    fast: bool,
    out_dtype: torch.dtype | None = None,
) -> Iterator[InferredProblem]:
    output = fallback.scaled_output(a, out_dtype)
    if a.dim() != 2 or b.dim() != 2 or not is_vector(bias, b.shape[1:], output):
        return
    stored = _quantized_like(a) if scale_a is None else a
    for options, strides in _scalings(a, b, scale_a, scale_b, fast, output):
        same = options["scales"] == "tensor" and options["fast_accum"] == fast
        if options["scales"] == "block" and scale_a is not None and bias is None:
            same = len(a) % 4 == 0 and fallback.takes_block_scales(a, b, output)
        routine = "cublasLtMatmul" if same else None
        for inferred in _products("gemm", stored, b, FP8, bias=bias is not None, **options):
            yield inferred._replace(same_routine=routine, scale_strides=strides)


def scaled_grouped_mm(
    x: Tensor,
    weights: Tensor,
    scale_x: Tensor | None,
    scale_w: Tensor,
    offsets: Tensor,
    fast: bool,
    out_dtype: torch.dtype | None = None,
) -> Iterator[InferredProblem]:
    output = fallback.scaled_output(x, out_dtype)
    stored = _quantized_like(x) if scale_x is None else x
    for options, strides in _scalings(x, weights, scale_x, scale_w, fast, output):
        for inferred in _experts(stored, weights, offsets, FP8, **options):
            yield inferred._replace(scale_strides=strides)


def trmm(
    a: Tensor, b: Tensor, side: str, fill: str, diag: str, trans: bool, conj: bool, alpha: float
) -> Iterator[InferredProblem]:
    """Yields both layouts of the output, starting with the one that B has."""
    if not all(0 < extent <= MAX_EXTENT for extent in b.shape):
        return
    options: dict[str, Any] = {
        "side": side,
        "fill": fill,
        "diag": diag,
        "trans": trans,
        "conj": conj,
    }
    for dtype in _dtypes(a, b, DTYPES):
        for first, lda in layouts(a):
            for second, ldb in layouts(b):
                for output in (second, "c" if second == "r" else "r"):
                    layout = first + second + output
                    problem = Problem.trmm(
                        *b.shape, dtype=dtype, layout=layout, alpha=alpha, **options
                    )
                    yield InferredProblem(problem, (lda, ldb), tuple(b.shape))


def _experts(
    x: Tensor, weights: Tensor, offsets: Tensor, dtypes: dict[torch.dtype, str], **options: Any
) -> Iterator[InferredProblem]:
    if x.dim() != 2 or weights.dim() != 3 or not (len(weights) and weights.stride(0)):
        return
    if is_vector(offsets, weights.shape[:1], torch.int32):
        stride = weights.stride(0) if len(weights) > 1 else weights.numel()
        for inferred in _products("grouped", x, weights[0], dtypes, groups=len(weights), **options):
            yield inferred._replace(expert_stride=stride)


def _products(
    kind: str, a: Tensor, b: Tensor, dtypes: dict[torch.dtype, str], **options: Any
) -> Iterator[InferredProblem]:
    (m, k), n = a.shape, b.shape[1]
    if b.shape[0] != k or not all(0 < extent <= MAX_EXTENT for extent in (m, n, k)):
        return
    for dtype in _dtypes(a, b, dtypes):
        for first, lda in layouts(a):
            for second, ldb in layouts(b):
                problem = Problem(kind, m, n, k, dtype=dtype, layout=first + second, **options)
                yield InferredProblem(problem, (lda, ldb), (m, n))


def _dtypes(a: Tensor, b: Tensor, known: dict[torch.dtype, str]) -> list[str]:
    if a.dtype != b.dtype or a.dtype not in known:
        return []
    return ["tf32", "f32"] if a.dtype == torch.float32 and allows_tf32() else [known[a.dtype]]


def layouts(matrix: Tensor) -> Iterator[tuple[str, int]]:
    """Yields each layout letter that fits, with its leading dimension.

    The stride of a dimension of size 1 is ignored.
    """
    for letter, outer, inner in (("r", 0, 1), ("c", 1, 0)):
        width = matrix.shape[inner]
        ld = matrix.stride(outer) if matrix.shape[outer] > 1 else width
        if (width == 1 or matrix.stride(inner) == 1) and ld >= width:
            yield letter, ld


def is_vector(vector: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether a kernel can take it as it is. An absent one suits."""
    if vector is None:
        return True
    return bool(vector.shape == shape and vector.dtype == dtype and vector.is_contiguous())


def _quantized_like(x: Tensor) -> Tensor:
    """Stands for 16-bit activations that the kernel quantizes."""
    return torch.empty_strided(x.shape, x.stride(), dtype=torch.float8_e4m3fn, device="meta")


def _scalings(
    a: Tensor, b: Tensor, scale_a: Tensor | None, scale_b: Tensor, fast: bool, output: torch.dtype
) -> Iterator[tuple[dict[str, Any], tuple[tuple[int, ...], tuple[int, ...]]]]:
    """Yields the options that fit, each with the strides of the scales.

    Fast accumulation is offered only if it was asked for.
    """
    given = [scale for scale in (scale_a, scale_b) if scale is not None]
    if DTYPES.get(output) not in OUT_DTYPES or any(each.dtype != torch.float32 for each in given):
        return
    for kind in scales.of_product(a, b, scale_a, scale_b):
        options = {"scales": kind, "out_dtype": DTYPES[output]}
        if kind != "block":
            if all(each.is_contiguous() for each in given):
                for fast_accum in (True, False) if fast else (False,):
                    yield options | {"fast_accum": fast_accum}, ((), ())
        elif b.dtype == torch.float8_e4m3fn and all(map(has_own_elements, given)):
            if scale_a is not None:
                yield options, (scale_a.stride(), scale_b.stride()[::-1])
            elif a.dtype == output:
                yield options, ((), scale_b.stride()[::-1])


def has_own_elements(tensor: Tensor) -> bool:
    """Whether it is no expanded view."""
    return all(step or size == 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
