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
    "u32": torch.int32,
    "u8": torch.uint8,
    "e8m0": torch.uint8,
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


def tensor_of(operands: Operands, name: str, iteration: int = 0) -> torch.Tensor:
    """One of a problem's tensors, as [copies, rows, columns]."""
    tensor, whole = operands.tensors[name], operands.placement.wholes[0]
    shape = tensor.copies, tensor.rows.of(whole.size), tensor.columns.of(whole.size)
    address = operands.locate(name, whole, iteration) or 0
    return matrices(address, shape, tensor.layout, tensor.element.name)


def dequantized(operands: Operands, name: str, iteration: int = 0) -> torch.Tensor:
    """An operand in f64, times its scales if it has any."""
    values = tensor_of(operands, name, iteration).double()
    if (scales := operands.tensors.get(f"scale_{name}")) is None:
        return values
    factors = tensor_of(operands, f"scale_{name}", iteration).double()
    for axis, extent in ((1, scales.rows), (2, scales.columns)):
        factors = factors.repeat_interleave(extent.block, axis)
    factors = factors if name == "a" else factors.mT
    return values * factors[:, : values.shape[1], : values.shape[2]]


def expected_layer(operands: Operands, ids: torch.Tensor, iteration: int = 0) -> torch.Tensor:
    """A whole expert layer's output in f64, for any expert ids."""
    problem, functional = operands.problem, torch.nn.functional
    x, first, second, weights = (
        dequantized(operands, name, iteration) for name in ("a", "b", "down", "routing_weights")
    )
    biases = [
        dequantized(operands, name, iteration) if problem.bias else [0] * problem.groups
        for name in ("bias", "bias_down")
    ]
    output = torch.zeros_like(x[0])
    for expert in range(problem.groups):
        tokens, slots = torch.where(ids == expert)
        both = x[0, tokens] @ first[expert] + biases[0][expert]
        if problem.activation == "swiglu_oai":
            gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7) + 1
            gate = gate * torch.sigmoid(1.702 * gate)
        else:
            gate, up = both.chunk(2, 1)
            kind = "tanh" if problem.activation == "gelu_tanh" else "none"
            silu = problem.activation == "silu"
            gate = functional.silu(gate) if silu else functional.gelu(gate, approximate=kind)
        rows = gate * up @ second[expert] + biases[1][expert]
        output.index_add_(0, tokens, rows * weights[0, tokens, slots, None])
    return output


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
            a, b = (dequantized(operands, name, iteration) for name in "ab")
        if problem.has_experts:
            ends = view(operands.arguments(iteration).offsets, len(b), torch.int32).tolist()
            parts = torch.tensor_split(a[0], ends[:-1])
            d = torch.cat([rows @ weight for rows, weight in zip(parts, b, strict=True)])[None]
        else:
            d = a @ b
        d, output = problem.alpha * d, problem.numerics.output.name
        if problem.beta:
            d += problem.beta * matrices(p.c, (len(d), m, n), layout[2], output).to(wide)
        if problem.bias:
            d += matrices(operands.locate("bias", whole, iteration) or 0, (1, 1, n), "r", output)
        got.append(matrices(p.d, (len(d), m, n), layout[2], output).to(wide).flatten())
        expected.append(d.flatten())
    return torch.cat(got), torch.cat(expected)


def _triangle(stored: torch.Tensor, problem: Problem) -> torch.Tensor:
    kept = stored.tril() if problem.fill == "lower" else stored.triu()
    if problem.diag == "unit":
        kept.diagonal(dim1=1, dim2=2).fill_(1)
    kept = kept.conj() if problem.conj else kept
    return kept.mT if problem.trans else kept
