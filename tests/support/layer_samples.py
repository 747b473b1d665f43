"""Random tensors for scaled products and expert layers, and their results in f64."""

import torch

E4M3 = torch.float8_e4m3fn
TYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
# The rows and the columns of an [outer, k] operand that share a scale; 0 stands for all.
_SHARED = {"tensor": (0, 0), "row": (1, 0), "vector": (1, 128), "block": (128, 128)}


def sharing(scales):
    """The keys of `_SHARED` for A and for B."""
    return ("vector", "block") if scales == "block" else (scales.split("_") * 2)[:2]


def spread(scale, shape, kind):
    """Gives each element of an operand [..., outer, k] its scale."""
    sides = zip(shape[-2:], _SHARED[kind], strict=True)
    rows, columns = (torch.arange(size, device=scale.device) // (by or size) for size, by in sides)
    return scale[..., rows, :][..., columns].double()


def scale_shape(shape, kind):
    sides = zip(shape[-2:], _SHARED[kind], strict=True)
    return (*shape[:-2], *(-(-size // (by or size)) for size, by in sides))


def quantized(shape, kind, device, gain=1.0):
    """An e4m3 operand [..., outer, k], its scales as a matrix, and its values."""
    codes = torch.randn(shape, device=device).to(E4M3)
    scale = (0.25 + 1.5 * torch.rand(scale_shape(shape, kind), device=device)) * gain
    return codes, scale, codes.double() * spread(scale, shape, kind)


def other_order(scale):
    return scale.mT.contiguous().mT


def product_call(problem, device):
    """The arguments of `scaled_mm` or `scaled_grouped_mm`, the activations, and their product."""
    of_a, of_b = sharing(problem.scales)
    groups = (problem.groups,) if problem.groups else ()
    a, scale_a, wide_a = quantized((problem.m, problem.k), of_a, device)
    b, scale_b, wide_b = quantized((*groups, problem.n, problem.k), of_b, device, 0.1)
    if not groups:
        bias = (
            torch.randn(problem.n, device=device).to(output_of(problem)) if problem.bias else None
        )
        extra = 0 if bias is None else bias
        return [a, b.mT, scale_a, scale_b.mT, bias], wide_a, wide_a @ wide_b.mT + extra
    ends = [*sorted(torch.randint(problem.m, (problem.groups - 1,)).tolist()), problem.m]
    parts = zip(wide_a.tensor_split(ends[:-1]), wide_b, strict=True)
    if problem.scales == "block":
        scale_b = scale_b.mT
    else:
        scale_a, scale_b = scale_a.flatten(), scale_b.flatten(int(of_b == "row"))
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    return [a, b.mT, scale_a, scale_b, offsets], wide_a, torch.cat([x @ w.mT for x, w in parts])


def output_of(problem):
    return TYPES[problem.numerics.output.name]


def multiply(table, problem, arguments):
    operator = table.scaled_grouped_mm if problem.groups else table.scaled_mm
    return operator(*arguments, out_dtype=output_of(problem))


class Layer:
    """The weights of a `moe` problem as an engine holds them."""

    def __init__(self, problem, device):
        self.problem, self.device, self.dtype = problem, device, output_of(problem)
        self.weights, self.values, self.options = [], [], {"activation": problem.activation}
        for name, n, k in (("w13", 2 * problem.n, problem.k), ("w2", problem.k, problem.n)):
            shape = problem.groups, n, k
            if problem.scales:
                kind = sharing(problem.scales)[1]
                weights, scale, values = quantized(shape, kind, device, k**-0.5)
                self.options[f"{name}_scale"] = scale.flatten() if kind == "tensor" else scale
            else:
                weights = (torch.randn(shape, device=device) * k**-0.5).to(self.dtype)
                values = weights.double()
            if problem.bias:
                self.options[f"{name}_bias"] = torch.randn(shape[:2], device=device).to(self.dtype)
            self.weights.append(weights)
            self.values.append(values)

    def inputs(self, tokens):
        """Hidden states, ids of which some are foreign, and routing weights."""
        slots = tokens, self.problem.top_k
        x = torch.randn(tokens, self.problem.k, device=self.device).to(self.dtype)
        ids = torch.randint(-1, self.problem.groups + 1, slots, device=self.device)
        ids[:1, 0] = 0
        return x, ids, torch.rand(slots, device=self.device)

    def __call__(self, table, x, ids, shares, **options):
        return table.moe(x, *self.weights, ids, shares, **self.options | options)

    def expected(self, x, ids, shares):
        biases = [self.options.get(name) for name in ("w13_bias", "w2_bias")]
        return layer_in_f64(x, *self.values, ids, shares, *biases, self.problem.activation)


def layer_in_f64(x, w13, w2, ids, shares, w13_bias, w2_bias, activation):
    output = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(len(w2)):
        both = x.double() @ w13[expert].mT + (0 if w13_bias is None else w13_bias[expert])
        gate, up = both.chunk(2, 1)
        if activation == "swiglu_oai":
            gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7) + 1
        open_share = {
            "silu": gate.sigmoid(),
            "gelu": (1 + (gate / 2**0.5).erf()) / 2,
            "gelu_tanh": (1 + ((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) / 2,
            "swiglu_oai": (1.702 * gate).sigmoid(),
        }[activation]
        rows = gate * open_share * up @ w2[expert].mT + (0 if w2_bias is None else w2_bias[expert])
        output += rows * (shares.double() * (ids == expert)).sum(1, keepdim=True)
    return output


def assert_near(found, expected, limit):
    assert found.shape == expected.shape
    error, size = (found.double() - expected).norm().item(), expected.double().norm().item()
    assert error <= limit * size, f"the error is {error:.3g} of {size:.3g}"
