"""Random 4-bit weights, and their meaning in f64, worked out apart from `tiletune.widen`."""

import torch
from layer_samples import Layer, output_of

import tiletune
from tiletune.space.weight_formats import E2M1_BITS, RUN_ORDER, WEIGHT_FORMATS

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def plain_weights(shape, format, dtype=torch.bfloat16, device="cpu"):
    """The codes, scales and zero points of weights [..., n, k], whose outputs are near 1."""
    *rows, k = shape
    described, options = WEIGHT_FORMATS[format], {"dtype": torch.uint8, "device": device}
    groups = (*rows, k // described.group)
    scales = (0.5 + torch.rand(groups, device=device)) / (5 * k**0.5)
    scales = (scales.log2() + 128).to(torch.uint8) if format == "mxfp4" else scales.to(dtype)
    zeros = torch.randint(16, groups, **options) if described.has_zeros else None
    return torch.randint(16, shape, **options), scales, zeros


def values_of(codes, scales, zeros, format):
    def spread(each):
        return each.double().repeat_interleave(WEIGHT_FORMATS[format].group, -1)

    if format == "mxfp4":
        return torch.tensor(E2M1, device=codes.device)[codes.long()] * 2 ** (spread(scales) - 127)
    return (codes.double() - (8 if zeros is None else spread(zeros))) * spread(scales)


def codes_in(words, format="int4g128"):
    """Reads words as the layout's description says."""
    plain = [range(4 * nibble, 4 * nibble + 4) for nibble in range(4)]
    in_order = torch.stack(
        [
            sum((words >> half + place & 1) << bit for bit, place in enumerate(places))
            for half in (0, 16)
            for places in (E2M1_BITS if format == "mxfp4" else plain)
        ],
        -1,
    )
    runs = in_order.reshape(-1, len(RUN_ORDER))
    codes = torch.empty_like(runs)
    codes[:, list(RUN_ORDER)] = runs
    return codes.view(*words.shape[:-1], -1).to(torch.uint8)


def packed_weights(shape, format, dtype=torch.bfloat16, device="cpu"):
    """Packed weights, and their values."""
    plain = plain_weights(shape, format, dtype, device)
    return tiletune.pack(*plain, format=format), values_of(*plain, format)


def packed_call(problem, device):
    """The arguments of `linear` or `grouped_mm`, and their product."""
    dtype, stack = output_of(problem), (problem.groups,) if problem.groups else ()
    shape = (*stack, problem.n, problem.k)
    weights, values = packed_weights(shape, problem.weight_format, dtype, device)
    x = torch.randn(problem.m, problem.k, device=device).to(dtype)
    if not stack:
        bias = torch.randn(problem.n, device=device).to(dtype) if problem.bias else None
        return [x, weights, bias], x.double() @ values.mT + (bias if problem.bias else 0)
    ends = [*sorted(torch.randint(problem.m, (problem.groups - 1,)).tolist()), problem.m]
    parts = zip(x.double().tensor_split(ends[:-1]), values, strict=True)
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    return [x, weights, offsets], torch.cat([rows @ matrix.mT for rows, matrix in parts])


class PackedLayer(Layer):
    def __init__(self, problem, device):
        super().__init__(problem, device)
        format = problem.weight_format
        both = [packed_weights(each.shape, format, self.dtype, device) for each in self.values]
        self.weights, self.values = zip(*both, strict=True)
