"""The vendor's ways of computing a problem at its accuracy. The fastest is the baseline."""

import struct
from functools import cache

from tiletune.runner.cublas import Cublas, Matmul
from tiletune.runner.driver import Memory, Stream
from tiletune.runner.launch import Product
from tiletune.runner.operands import Operands
from tiletune.runner.placement import needs_dense_triangle
from tiletune.runner.verify import Launch


def vendor_routines(
    cublas: Cublas, operands: Operands, stream: Stream, memory: Memory
) -> dict[str, Launch]:
    """By name. For experts they are told each group's size, which our kernels must read."""
    problem = operands.problem
    routines: dict[str, Launch] = {}

    if problem.scales == "row" and problem.has_experts and not _scales_aligned(operands):
        return routines
    if problem.kind == "trmm":
        if problem.dtype in ("tf32", "f32", "f64"):
            name = "cublasDtrmm" if problem.dtype == "f64" else "cublasStrmm"
            routines[name] = lambda turn: cublas.trmm(problem, operands.products(turn)[0])
        if needs_dense_triangle(problem):
            routines["cublasGemmEx, masked"] = lambda turn: cublas.gemm(
                problem, _with_dense_triangle(operands, turn)
            )
        return routines

    looped = ", looped" if problem.kind == "grouped" else ""
    routines["cublasLtMatmul" + looped] = _looped_matmul(cublas, operands)
    if problem.beta or problem.bias or problem.scales:  # the other calls take none of these
        return routines
    if problem.kind == "gemm":
        routines["cublasGemmEx"] = lambda turn: cublas.gemm(problem, operands.products(turn)[0])
    elif _vector_aligned(operands):
        routines["cublasGemmGroupedBatchedEx"] = _grouped(cublas, operands, stream, memory)
    return routines


def _vector_aligned(operands: Operands) -> bool:
    """cuBLAS cannot see the pointers in a device array; it takes them for aligned, and faults."""
    placed = (product for routing in operands.placement.routings for product in routing)
    size = operands.buffers["a"].size
    return not any(offset * size % 16 for p in placed for offset in (p.a, p.b, p.d))


def _scales_aligned(operands: Operands) -> bool:
    """cuBLASLt reads a vector of scales 16 bytes at a time, and an expert starts at any row."""
    placed = (product for routing in operands.placement.routings for product in routing)
    return not any(p.row % 4 or p.n % 4 for p in placed)


def _with_dense_triangle(operands: Operands, turn: int) -> Product:
    (product,), (whole,) = operands.products(turn), operands.placement.wholes
    name = str(operands.triangle)
    setattr(product, name, operands.address("dense", turn, getattr(whole, name)))
    return product


def _looped_matmul(cublas: Cublas, operands: Operands) -> Launch:
    plans: dict[tuple[int, ...], Matmul] = {}

    def launch(turn: int) -> None:
        for placed in operands.placed(turn):
            p, vectors = operands.product(placed, turn), operands.vectors(placed, turn)
            key = (p.m, p.n, p.k, p.a % 256, p.b % 256, p.d % 256)
            if key not in plans:
                plans[key] = cublas.matmuls(operands.problem, p, vectors)[0]
            plans[key](p, vectors)

    return launch


def _grouped(cublas: Cublas, operands: Operands, stream: Stream, memory: Memory) -> Launch:
    cycle = operands.placement.cycle
    products = cache(operands.products)
    turn_bytes = 3 * 8 * (operands.problem.groups or 1)
    pointers = memory.allocate(cycle * turn_bytes)
    tables = []
    for turn in range(cycle):
        addresses = [getattr(p, name) for name in "abd" for p in products(turn)]
        tables.append(struct.pack(f"{len(addresses)}Q", *addresses).ljust(turn_bytes, b"\0"))
    stream.upload(pointers, b"".join(tables))
    return lambda turn: cublas.grouped(
        operands.problem, products(turn % cycle), pointers + turn % cycle * turn_bytes
    )
