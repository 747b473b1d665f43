"""Extends `cpu_bundle` with scales, 4-bit weights and expert layers, from a launch's arguments."""

import ctypes
import itertools

import torch
from cpu_bundle import CpuLibrary, cpu_table
from layer_samples import E4M3, TYPES, layer_in_f64, output_of, scale_shape, sharing, spread
from packed_samples import codes_in, values_of

from tiletune.serving.library import MISALIGNED
from tiletune.space.weight_formats import WEIGHT_FORMATS


def layer_table(monkeypatch, problems=None):
    table = cpu_table(monkeypatch, problems)
    table._dispatcher.library = _Library(problems)
    return table


class _Library(CpuLibrary):
    def launch(self, plan, call, stream):
        problem, p = self.plans[plan], call.product
        if not (problem.scales or problem.top_k or problem.weight_format):
            return super().launch(plan, call, stream)
        if (p.a | p.d) % 16:
            return MISALIGNED
        assert (p.m, p.n, p.k, bool(call.bias)) == (problem.m, problem.n, problem.k, problem.bias)
        self.launched.append(problem)
        result = (_layer if problem.top_k else _product)(problem, call)
        _view(p.d, result.shape, (p.ldd, 1), output_of(problem)).copy_(result)
        return 0


def _product(problem, call):
    p, (of_a, of_b), output = call.product, sharing(problem.scales or "row"), output_of(problem)
    a = _view(p.a, (1, p.m, p.k), (0, p.lda, 1), E4M3 if call.scale_a else output)
    a = _scaled(a, call.scale_a, call.scale_a_strides, of_a)[0]
    b = p.b, (problem.groups or 1, p.n, p.k), (call.stride_b, p.ldb, 1)
    if problem.weight_format:
        b = _widened(problem, *b, call.group_scales_b, call.zeros_b)
    else:
        b = _scaled(_view(*b, E4M3), call.scale_b, call.scale_b_strides, of_b)
    ends = _view(call.offsets, (len(b),), (1,), torch.int32).tolist() if problem.groups else [p.m]
    spans = zip(itertools.pairwise([0, *ends]), b, strict=True)
    result = torch.cat([a[start:end] @ weights.mT for (start, end), weights in spans])
    return result + _view(call.bias, (p.n,), (1,), output) if call.bias else result


def _layer(problem, call):
    p, layer, experts, hidden = call.product, call.layer, problem.groups, output_of(problem)
    stored, kind = TYPES.get(problem.dtype, E4M3), sharing(problem.scales or "row")[1]
    w13 = p.b, (experts, 2 * p.n, p.k), (call.stride_b, p.ldb, 1)
    w2 = layer.down, (experts, p.k, p.n), (layer.stride_down, layer.ld_down, 1)
    if problem.weight_format:
        assert not (call.scale_b or layer.scale_down)
        w13 = _widened(problem, *w13, call.group_scales_b, call.zeros_b)
        w2 = _widened(problem, *w2, layer.group_scales_down, layer.zeros_down)
    else:
        w13 = _scaled(_view(*w13, stored), call.scale_b, call.scale_b_strides, kind)
        w2 = _scaled(_view(*w2, stored), layer.scale_down, layer.scale_down_strides, kind)
    slots = (p.m, problem.top_k), (problem.top_k, 1)
    return layer_in_f64(
        _view(p.a, (p.m, p.k), (p.lda, 1), hidden),
        w13,
        w2,
        _view(layer.expert_ids, *slots, {4: torch.int32, 8: torch.int64}[layer.id_bytes]),
        _view(layer.routing_weights, *slots, torch.float32),
        call.bias and _view(call.bias, (experts, 2 * p.n), (2 * p.n, 1), hidden),
        layer.bias_down and _view(layer.bias_down, (experts, p.k), (p.k, 1), hidden),
        problem.activation,
    )


def _scaled(codes, address, strides, kind):
    if not address:
        return codes.double()
    shape = scale_shape(codes.shape, kind)
    by_block = kind in ("vector", "block")
    steps = (strides.expert, strides.outer, strides.k) if by_block else (shape[1], 1, 1)
    return codes.double() * spread(_view(address, shape, steps, torch.float32), codes.shape, kind)


def _widened(problem, words, shape, strides, scales, zeros):
    (experts, n, k), format = shape, problem.weight_format
    groups = k // WEIGHT_FORMATS[format].group
    by_row = (experts, n, groups), (groups * n, 1, n)
    codes = codes_in(_view(words, (experts, n, k // 8), strides, torch.int32), format)
    scales = _view(scales, *by_row, torch.uint8 if format == "mxfp4" else output_of(problem))
    return values_of(codes, scales, zeros and _view(zeros, *by_row, torch.uint8), format)


def _view(address, shape, strides, dtype):
    count = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
