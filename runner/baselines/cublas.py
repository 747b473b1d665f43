"""The cuBLAS and cuBLASLt calls that serve as baselines.

cuBLAS is column-major, so every call here computes the transposed product: D' = B' A'.
"""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from tiletune.errors import TiletuneError
from tiletune.formats.abi import Product
from tiletune.runner.driver import Memory, Stream
from tiletune.runner.operands import Vectors
from tiletune.space.dtypes import DTYPES
from tiletune.space.numerics import PER_ROW, SCALE_BLOCK, Scaling
from tiletune.space.problem import Problem

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper, and PyTorch gives it

# From library_types.h, cublas_api.h and cublasLt.h.
_DATA_TYPES = {"f32": 0, "f64": 1, "f16": 2, "s8": 3, "cf32": 4, "cf64": 5, "s32": 10}
_DATA_TYPES |= {"bf16": 14, "e4m3": 28, "e5m2": 29}
_COMPUTE_32F, _COMPUTE_TYPES = 68, {"f64": 70, "s8": 72, "tf32": 77}
_TRANSPOSE, _CONJUGATE_TRANSPOSE = 1, 2
_DEFAULT_ALGORITHM = -1
_TRANS_A, _TRANS_B, _EPILOGUE, _EPILOGUE_BIAS = 3, 4, 7, 4
_FAST_ACCUM, _SCALE_MODES = 25, (32, 31)  # of our a and b
_SCALINGS = {PER_ROW: 3, Scaling(1, SCALE_BLOCK): 4, Scaling(SCALE_BLOCK, SCALE_BLOCK): 5}
_VECTOR_POINTERS = (8, 18, 17)  # of our bias, scale_a and scale_b
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MAX_WORKSPACE, _MIN_ALIGNMENTS = 1, (6, 5, 7, 8)  # of our a, b, c and d

BLAS_LETTERS = {"f32": "S", "f64": "D", "cf32": "C", "cf64": "Z"}

Matmul = Callable[[Product, Vectors], None]


class CublasError(Exception):
    """cuBLAS refused a call."""


class _Heuristic(ctypes.Structure):
    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int * 6))


@cache
def _library(name: str) -> Any:
    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except DynamicLibNotFoundError:
        raise TiletuneError("found no cuBLAS; run `pip install nvidia-cublas`") from None


def _call(function: str, *arguments: Any) -> None:
    library = _library("cublasLt" if function.startswith("cublasLt") else "cublas")
    if status := library[function](*arguments):
        raise CublasError(f"{function} failed with status {status}")


def _create(function: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    _call(function, byref(handle), *arguments)
    return handle


def _set(function: str, handle: c_void_p, attribute: int, value: Any) -> None:
    _call(function, handle, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def version() -> str:
    parts = [c_int() for _ in range(3)]
    for index, part in enumerate(parts):
        _call("cublasGetProperty", index, byref(part))
    return ".".join(str(part.value) for part in parts)


class _Terms:
    """A problem in cuBLAS's words."""

    def __init__(self, problem: Problem) -> None:
        dtype = DTYPES[problem.dtype]
        self.real: Any = c_int if dtype.is_integer else c_double if dtype.real == "f64" else c_float
        self.alpha, self.beta = self.scalar(problem.alpha), self.scalar(problem.beta)
        self.data, self.output = (
            _DATA_TYPES[dtype.storage],
            _DATA_TYPES[problem.numerics.output.name],
        )
        self.scale = _DATA_TYPES[dtype.accumulator]
        self.compute = _COMPUTE_TYPES.get(dtype.real, _COMPUTE_32F)
        self.trans_a, self.trans_b = (int(layout == "c") for layout in problem.factor_layouts)

    def scalar(self, value: float) -> Any:
        """A pointer to it. The 0 that follows is the imaginary part, where one is read."""
        return (self.real * 2)(int(value) if self.real is c_int else value)


class Cublas:
    """Handles that enqueue on one stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream = c_void_p(stream.handle)
        self._workspace = c_void_p(Memory().allocate(WORKSPACE_BYTES)), c_size_t(WORKSPACE_BYTES)
        self._lt = _create("cublasLtCreate")
        self._handle = _create("cublasCreate_v2")
        _call("cublasSetStream_v2", self._handle, self._stream)
        _call("cublasSetWorkspace_v2", self._handle, *self._workspace)

    def gemm(self, problem: Problem, p: Product) -> None:
        """What `torch.mm` and `torch.bmm` call. It has no separate C."""
        t, batched = _Terms(problem), problem.batch > 1

        def matrix(address: int, ld: int, elements: int, data: int = t.data) -> tuple[Any, ...]:
            return (c_void_p(address), data, ld, *([c_int64(elements)] if batched else []))

        _call(
            "cublasGemmStridedBatchedEx" if batched else "cublasGemmEx",
            *(self._handle, t.trans_b, t.trans_a, p.n, p.m, p.k, t.alpha),
            *(*matrix(p.b, p.ldb, p.k * p.n), *matrix(p.a, p.lda, p.m * p.k), t.beta),
            *matrix(p.d, p.ldd, p.m * p.n, t.output),
            *([problem.batch] if batched else []),
            *(t.compute, _DEFAULT_ALGORITHM),
        )

    def grouped(self, problem: Problem, products: Sequence[Product], pointers: int) -> None:
        """`pointers` is a device array: every a, then every b, then every d."""
        t, count = _Terms(problem), len(products)

        def each(value: Any, kind: Any = c_int) -> Any:
            if isinstance(value, str):
                return (kind * count)(*(getattr(p, value) for p in products))
            return (kind * count)(*[value] * count)

        a, b, d = (c_void_p(pointers + 8 * count * index) for index in range(3))
        _call(
            "cublasGemmGroupedBatchedEx",
            *(self._handle, each(t.trans_b), each(t.trans_a), each("n"), each("m"), each("k")),
            *(each(problem.alpha, t.real), b, t.data, each("ldb"), a, t.data, each("lda")),
            *(each(0, t.real), d, t.data, each("ldd"), count, each(1), t.compute),
        )

    def trmm(self, problem: Problem, p: Product) -> None:
        """A row-major triangle is not conjugated, since cuBLAS does that only as it transposes."""
        t, letter = _Terms(problem), BLAS_LETTERS[DTYPES[problem.dtype].storage]
        factors = [(c_void_p(p.a), p.lda), (c_void_p(p.b), p.ldb)]
        triangle, dense = factors if problem.side == "left" else reversed(factors)
        output = (c_void_p(p.d), p.ldd)
        if problem.layout[1] == "c":  # B must be laid out as D is: transpose it, then work in place
            one, zero = t.scalar(1), t.scalar(0)
            sizes = (self._handle, 1, 0, p.n, p.m)
            _call(f"cublas{letter}geam", *sizes, one, *dense, zero, *output, *output)
            dense = output
        row_major = problem.layout[0] == "r"
        upper = (problem.fill == "lower") == row_major
        operation = 0 if row_major else _CONJUGATE_TRANSPOSE if problem.conj else _TRANSPOSE
        modes = (problem.side == "left", upper, operation, problem.diag == "unit")
        _call(
            f"cublas{letter}trmm_v2",
            *(self._handle, *map(int, modes), p.n, p.m, t.alpha, *triangle, *dense, *output),
        )

    def matmuls(
        self, problem: Problem, like: Product, vectors: Vectors, count: int = 1
    ) -> list[Matmul]:
        """cuBLASLt's heuristic answers for products like this one, the favourite first."""
        t = _Terms(problem)
        operation = _create("cublasLtMatmulDescCreate", t.compute, t.scale)

        def describe(attribute: int, value: Any) -> None:
            _set("cublasLtMatmulDescSetAttribute", operation, attribute, value)

        def point_to(addresses: Vectors) -> None:
            for attribute, address in zip(_VECTOR_POINTERS, addresses, strict=True):
                if address:
                    describe(attribute, c_void_p(address))

        def layout(data: int, rows: int, columns: int, transposed: int, ld: int) -> c_void_p:
            extents = map(c_uint64, (columns, rows) if transposed else (rows, columns))
            made = _create("cublasLtMatrixLayoutCreate", data, *extents, c_int64(ld))
            if problem.batch > 1:
                setter = "cublasLtMatrixLayoutSetAttribute"
                _set(setter, made, _BATCH_COUNT, c_int(problem.batch))
                _set(setter, made, _BATCH_STRIDE, c_int64(rows * columns))
            return made

        describe(_TRANS_A, c_int(t.trans_b))
        describe(_TRANS_B, c_int(t.trans_a))
        if vectors.bias:
            describe(_EPILOGUE, c_int(_EPILOGUE_BIAS))
        if problem.fast_accum:
            describe(_FAST_ACCUM, ctypes.c_int8(1))
        for attribute, operand in zip(
            _SCALE_MODES, (problem.numerics.a, problem.numerics.b), strict=True
        ):
            if operand.scaling and operand.scaling in _SCALINGS:
                describe(attribute, c_int(_SCALINGS[operand.scaling]))
        point_to(vectors)
        b = layout(t.data, like.n, like.k, t.trans_b, like.ldb)
        a = layout(t.data, like.k, like.m, t.trans_a, like.lda)
        d = layout(t.output, like.n, like.m, 0, like.ldd)

        preference = _create("cublasLtMatmulPreferenceCreate")
        setter = "cublasLtMatmulPreferenceSetAttribute"
        _set(setter, preference, _MAX_WORKSPACE, c_size_t(WORKSPACE_BYTES))
        for attribute, at in zip(_MIN_ALIGNMENTS, (like.a, like.b, like.d, like.d), strict=True):
            _set(setter, preference, attribute, c_int(min(256, at & -at)))
        answers, found = (_Heuristic * count)(), c_int()
        _call(
            "cublasLtMatmulAlgoGetHeuristic",
            *(self._lt, operation, b, a, d, d, preference, count, answers, byref(found)),
        )
        _call("cublasLtMatmulPreferenceDestroy", preference)
        if not found.value:
            raise CublasError("cuBLASLt has no algorithm for this product")

        def using(answer: _Heuristic) -> Matmul:
            def matmul(p: Product, vectors: Vectors) -> None:
                point_to(vectors)
                _call(
                    "cublasLtMatmul",
                    *(self._lt, operation, t.alpha, c_void_p(p.b), b, c_void_p(p.a), a, t.beta),
                    *(c_void_p(p.c or p.d), d, c_void_p(p.d), d, byref(answer)),
                    *(*self._workspace, self._stream),
                )

            return matmul

        return [using(answers[index]) for index in range(found.value)]
