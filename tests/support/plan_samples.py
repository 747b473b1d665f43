"""Random arrays for a plan's problem, and what it must make of them."""

import torch
from layer_samples import Layer, output_of, product_call

from tiletune import Problem

_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32, "f64": torch.float64}
BLOCK = Problem.gemm(24, 320, 384, dtype="e4m3", scales="block")


class Exported:
    """An array of another library: it has nothing but DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def plan_call(problem, device):
    """The arrays of a call by name, an output, and the result in f64."""
    if problem.kind == "moe":
        layer = Layer(problem, device)
        x, ids, shares = layer.inputs(problem.m)
        names = "x", "w13", "w2", "topk_ids", "topk_weights"
        arrays = dict(zip(names, (x, *layer.weights, ids, shares), strict=True))
        arrays |= {name: each for name, each in layer.options.items() if name != "activation"}
        return arrays, torch.full_like(x, torch.nan), layer.expected(x, ids, shares)
    if problem.scales:
        given, _, expected = product_call(problem, device)
        names = "a", "b", "scale_a", "scale_b", "offsets" if problem.groups else "bias"
        arrays = {name: each for name, each in zip(names, given, strict=True) if each is not None}
        return arrays, torch.full_like(expected, torch.nan).to(output_of(problem)), expected

    def matrix(rows, columns, layout):
        """A block of a larger matrix, so that its leading dimension is not its width."""
        if layout == "c":
            return matrix(columns, rows, "r").mT
        batch = (problem.batch,) * (problem.batch > 1)
        whole = torch.randn(*batch, rows, columns + 16, device=device).to(_TYPES[problem.dtype])
        return whole[..., :columns]

    m, n, k = problem.m, problem.n, problem.k
    of_a, of_b, of_out = (problem.layout + "r")[:3]
    out = matrix(m, n, of_out).fill_(torch.nan)
    if problem.kind == "trmm":
        a, b = matrix(k, k, of_a), matrix(m, n, of_b)
        triangle = (a.tril() if problem.fill == "lower" else a.triu()).double()
        triangle = triangle.mT if problem.trans else triangle
        product = triangle @ b.double() if problem.side == "left" else b.double() @ triangle
        return {"a": a, "b": b}, out, problem.alpha * product
    arrays = {"a": matrix(m, k, of_a), "b": matrix(k, n, of_b)}
    expected = problem.alpha * arrays["a"].double() @ arrays["b"].double()
    if problem.bias:
        arrays["bias"] = torch.randn(n, device=device).to(out.dtype)
        expected += arrays["bias"]
    if problem.beta:
        arrays["c"] = matrix(m, n, of_out)
        expected += problem.beta * arrays["c"].double()
    return arrays, out, expected
