"""A bench's buffers as PyTorch tensors, and PyTorch's own idea of the right answer."""

import types

import torch

from tiletune import Problem
from tiletune.runner.operands import Operands
from tiletune.space.dtypes import DTYPES

TORCH_TYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "f32": torch.float32,
    "f64": torch.float64,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s8": torch.int8,
    "s32": torch.int32,
    "cf32": torch.complex64,
    "cf64": torch.complex128,
}


def view(address: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Device memory that we own, without a copy."""
    interface = {
        "data": (address, False),
        "shape": (count * dtype.itemsize,),
        "typestr": "|u1",
        "version": 2,
    }
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface)).view(dtype)


def matrices(address: int, shape: tuple[int, int, int], layout: str, dtype: str) -> torch.Tensor:
    count, rows, columns = shape
    flat = view(address, count * rows * columns, TORCH_TYPES[dtype])
    return flat.view(shape) if layout == "r" else flat.view(count, columns, rows).mT


def outputs_and_expected(
    problem: Problem, operands: Operands, iteration: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs in memory, and a double-precision product of `problem` as its user stated it."""
    layout = problem.layout.ljust(3, "r")
    wide = torch.complex128 if DTYPES[problem.dtype].is_complex else torch.float64
    got, expected = [], []
    for whole in operands.placement.wholes:
        if not whole.m:
            continue
        p = operands.product(whole, iteration)
        m, n, left, right = (p.n, p.m, p.b, p.a) if layout[2] == "c" else (p.m, p.n, p.a, p.b)
        left_layout, right_layout = problem.factor_layouts
        weights = problem.groups if problem.has_experts else problem.batch
        a = matrices(left, (problem.batch, m, p.k), left_layout, problem.dtype).to(wide)
        b = matrices(right, (weights or 1, p.k, n), right_layout, problem.dtype).to(wide)
        if problem.side == "left":
            a = _triangle(a, problem)
        elif problem.side == "right":
            b = _triangle(b, problem)
        if problem.scales:
            a, b = _scaled(a, b, problem, operands, iteration)
        if problem.has_experts:
            ends = view(operands.arguments(iteration).offsets, len(b), torch.int32).tolist()
            parts = torch.tensor_split(a[0], ends[:-1])
            d = torch.cat([rows @ weight for rows, weight in zip(parts, b, strict=True)])[None]
        else:
            d = a @ b
        d, output = problem.alpha * d, DTYPES[problem.dtype].output
        if problem.beta:
            d += problem.beta * matrices(p.c, (len(d), m, n), layout[2], output).to(wide)
        if problem.bias:
            d += matrices(operands.locate("bias", whole, iteration) or 0, (1, 1, n), "r", output)
        got.append(matrices(p.d, (len(d), m, n), layout[2], output).to(wide).flatten())
        expected.append(d.flatten())
    return torch.cat(got), torch.cat(expected)


def _scaled(
    a: torch.Tensor, b: torch.Tensor, problem: Problem, operands: Operands, iteration: int
) -> tuple[torch.Tensor, torch.Tensor]:
    call = operands.arguments(iteration)
    m, n = (problem.m, problem.n) if problem.scales == "row" else (1, 1)
    scale_a = matrices(call.scale_a, (1, m, 1), "r", "f32")
    return a * scale_a, b * matrices(call.scale_b, (len(b), 1, n), "r", "f32")


def _triangle(stored: torch.Tensor, problem: Problem) -> torch.Tensor:
    kept = stored.tril() if problem.fill == "lower" else stored.triu()
    if problem.diag == "unit":
        kept.diagonal(dim1=1, dim2=2).fill_(1)
    kept = kept.conj() if problem.conj else kept
    return kept.mT if problem.trans else kept
