"""The vendor's ways of computing a problem at its accuracy. The fastest is the baseline."""

import struct
from collections.abc import Callable, Iterable
from functools import cache, partial

from tiletune.formats.abi import Product
from tiletune.runner.baselines.cublas import BLAS_LETTERS, Cublas, Matmul
from tiletune.runner.baselines.widened import WidenedOperands
from tiletune.runner.driver import Memory, Stream
from tiletune.runner.operands import Launch, Operands
from tiletune.runner.placement import Placed, needs_dense_triangle
from tiletune.space.dtypes import DTYPES


def vendor_routines(
    cublas: Cublas, operands: Operands, stream: Stream, memory: Memory
) -> dict[str, Launch]:
    """By name. For experts they are told each group's size, which our kernels must read."""
    problem, dtype = operands.problem, DTYPES[operands.problem.dtype]
    routines: dict[str, Launch] = {}

    if problem.kind == "moe" or (problem.has_experts and problem.scales == "block"):
        return routines  # cuBLAS has no such call
    if problem.weight_format:
        widened = vendor_routines(cublas, WidenedOperands(operands, memory), stream, memory)
        return {f"{name}, on widened weights": launch for name, launch in widened.items()}
    if problem.kind == "trmm":
        return _triangular_routines(cublas, operands)
    # cuBLASLt reads a vector of f32 scales 16 bytes at a time, and an expert starts at any row.
    scales_by_expert = problem.scales not in (None, "tensor") and problem.has_experts
    if scales_by_expert and not _aligned(operands, 4, lambda p: (p.row, p.n)):
        return routines
    looped = ", looped" if problem.kind == "grouped" else ""
    routines["cublasLtMatmul" + looped] = _looped_matmul(cublas, operands)
    if problem.beta or problem.bias or problem.scales:  # the other calls take none of these
        return routines
    if problem.kind == "gemm":
        routines["cublasGemmEx"] = lambda iteration: cublas.gemm(
            problem, operands.products(iteration)[0]
        )
        return routines
    # cuBLAS cannot see the pointers in a device array; it takes them for aligned, and faults.
    aligned = _aligned(operands, dtype.size, lambda p: (p.a, p.b, p.d))
    if aligned and not (dtype.is_complex or dtype.is_integer):
        routines["cublasGemmGroupedBatchedEx"] = _grouped(cublas, operands, stream, memory)
    return routines


def _aligned(operands: Operands, size: int, offsets: Callable[[Placed], Iterable[int]]) -> bool:
    """Whether these offsets of every product, in elements of `size`, are multiples of 16 bytes."""
    placed = (product for routing in operands.placement.routings for product in routing)
    return not any(offset * size % 16 for product in placed for offset in offsets(product))


def _triangular_routines(cublas: Cublas, operands: Operands) -> dict[str, Launch]:
    problem, dense = operands.problem, partial(_with_dense_triangle, operands)
    routines: dict[str, Launch] = {}
    if letter := BLAS_LETTERS.get(DTYPES[problem.dtype].storage):
        name = f"cublas{letter}trmm"
        if problem.conj and needs_dense_triangle(problem):
            return {
                f"{name}, conjugated beforehand": lambda iteration: cublas.trmm(
                    problem, dense(iteration)
                )
            }
        routines[name] = lambda iteration: cublas.trmm(problem, operands.products(iteration)[0])
    if needs_dense_triangle(problem):
        routines["cublasGemmEx, masked"] = lambda iteration: cublas.gemm(problem, dense(iteration))
    return routines


def _with_dense_triangle(operands: Operands, iteration: int) -> Product:
    (product,), (whole,) = operands.products(iteration), operands.placement.wholes
    setattr(product, str(operands.triangle), operands.locate("dense", whole, iteration))
    return product


def _looped_matmul(cublas: Cublas, operands: Operands) -> Launch:
    plans: dict[tuple[int, ...], Matmul] = {}

    def launch(iteration: int) -> None:
        for placed in operands.placed(iteration):
            p, vectors = operands.product(placed, iteration), operands.vectors(placed, iteration)
            key = (p.m, p.n, p.k, p.a % 256, p.b % 256, p.d % 256)
            if key not in plans:
                plans[key] = cublas.matmuls(operands.problem, p, vectors)[0]
            plans[key](p, vectors)

    return launch


def _grouped(cublas: Cublas, operands: Operands, stream: Stream, memory: Memory) -> Launch:
    cycle = operands.placement.cycle
    products = cache(operands.products)
    iteration_bytes = 3 * 8 * (operands.problem.groups or 1)
    pointers = memory.allocate(cycle * iteration_bytes)
    tables = []
    for iteration in range(cycle):
        addresses = [getattr(p, name) for name in "abd" for p in products(iteration)]
        tables.append(struct.pack(f"{len(addresses)}Q", *addresses).ljust(iteration_bytes, b"\0"))
    stream.upload(pointers, b"".join(tables))
    return lambda iteration: cublas.grouped(
        operands.problem,
        products(iteration % cycle),
        pointers + iteration % cycle * iteration_bytes,
    )
