"""PyTorch in place of the GPU code of vLLM's 4-bit kernels. Import `cpu_platform` first.

Marlin's order of codes is the real one, from the reference in vLLM's own test helpers. Machete's
has its tiles of 128 outputs and 64 inputs, with a made-up order inside each.
"""

from functools import partial

import torch
from layer_samples import layer_in_f64
from packed_samples import values_of
from vllm import _custom_ops as ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.mixed_precision import machete
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.quantization import auto_awq
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.import_utils import has_triton_kernels

_IN_TILE = torch.randperm(128 * 64, generator=torch.Generator().manual_seed(0))


def unpacked(words):
    """Eight codes for each word, along the last axis."""
    return torch.stack([words >> shift & 15 for shift in range(0, 32, 4)], -1).flatten(-2)


def packed(codes):
    return sum(codes[..., place::8].int() << 4 * place for place in range(8))


class _Hopper:
    def is_cuda(self):
        return True

    is_cuda_alike = is_cuda

    def __getattr__(self, name):
        return getattr(current_platform, name)


def install(patch, possible=(kernels.MacheteLinearKernel, kernels.MarlinLinearKernel)):
    """Has vLLM choose between its 4-bit kernels as on sm90."""
    capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    patch.setattr(type(current_platform), "get_device_capability", capability)
    for module in (auto_awq, machete, kernels.mixed_precision.marlin):
        patch.setattr(module, "current_platform", _Hopper())
    patch.setitem(kernels._POSSIBLE_KERNELS, current_platform._enum, list(possible))
    patch.setattr(marlin_utils, "num_compute_units", lambda *_: 4)
    for name, function in _OPERATORS.items():
        patch.setattr(torch.ops._C, name, function, raising=False)
    patch.setattr(ops, "machete_mm", _machete_mm)
    patch.setattr(ops, "permute_cols", lambda x, perm: x[:, perm], raising=False)  # not in 0.36
    patch.setattr(MarlinExperts, "_supports_current_device", staticmethod(lambda: True))
    patch.setattr(MarlinExperts, "apply", _marlin_experts)


install_marlin = partial(install, possible=[kernels.MarlinLinearKernel])


def _machete_prepack(words, *types):
    assert words.stride(0) == 1
    codes = unpacked(words.t())
    tiles = codes.view(-1, 128, codes.shape[1] // 64, 64).permute(2, 0, 1, 3).flatten(2)
    return packed(tiles[..., _IN_TILE]).view(words.shape)


@torch.library.custom_op("contract::machete", mutates_args=())
def _machete(
    a: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
) -> torch.Tensor:
    k, n = a.shape[1], words.shape[1]
    tiles = unpacked(words.view(k // 64, -1, 1024))[..., _IN_TILE.argsort()]
    codes = tiles.unflatten(2, (128, 64)).permute(0, 3, 1, 2).reshape(len(scales), -1, n)
    scales = scales.double()[:, None]
    weights = codes * scales + (-8 * scales if zeros is None else zeros[:, None])
    return (a.double() @ weights.reshape(k, n)).to(a.dtype)


_machete.register_fake(lambda a, words, *rest: a.new_empty(a.shape[0], words.shape[1]))


def _machete_mm(a, b_q, b_type, b_group_zeros, b_group_scales, b_group_size):
    return _machete(a, b_q, b_group_scales, b_group_zeros)


def _in_marlin_order(by_input):
    order = marlin_utils_test.get_weight_perm(4)
    return marlin_utils_test.marlin_permute_weights(by_input, *by_input.shape, order)


def _marlin_repack(words, *sizes):
    assert words.is_contiguous()
    return packed(_in_marlin_order(unpacked(words.t()).t().contiguous()))


def _undone(rearrange, moved, shape):
    places = rearrange(torch.arange(moved.numel()).view(shape)).flatten().argsort()
    return moved.flatten()[places].view(shape)


def marlin_values(words, scales, zeros):
    """The weights [n,k] of one matrix."""
    (groups, n), k = scales.shape, 16 * len(words)
    codes = _undone(_in_marlin_order, unpacked(words), (k, n))
    by_group = partial(
        marlin_utils.marlin_permute_scales, size_k=k, size_n=n, group_size=k // groups
    )
    format = f"int4g{k // groups}"
    if scales.dtype == torch.float8_e8m0fnu:
        format, scales = "mxfp4", scales.view(torch.uint8).view(-1, 2, 2).mT
    if zeros is not None and zeros.numel():
        zeros = _undone(by_group, unpacked(zeros).view(-1, 2, 4).mT, (groups, n)).t()
    else:
        zeros = None
    return values_of(codes.t(), _undone(by_group, scales, (groups, n)).t(), zeros, format)


def marlin_bias(bias):
    return None if bias is None else _undone(marlin_utils.marlin_permute_bias, bias, bias.shape)


@torch.library.custom_op("contract::marlin", mutates_args=())
def _marlin(
    a: torch.Tensor,
    words: torch.Tensor,
    bias: torch.Tensor | None,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
) -> torch.Tensor:
    product = a.double() @ marlin_values(words, scales, zeros).t()
    return (product if bias is None else product + marlin_bias(bias)).to(a.dtype)


_marlin.register_fake(lambda a, words, *rest: a.new_empty(a.shape[0], words.shape[1] // 2))


def _marlin_gemm(a, c, words, bias, scales, *rest):
    """Of the rest, the zero points are the first tensor."""
    return _marlin(a, words, bias, scales, next(each for each in rest if each is not None))


def _awq_repack(words, *sizes):
    by_input = unpacked(words).unflatten(1, (-1, 2, 4)).mT.flatten(1)
    return packed(_in_marlin_order(by_input))


def _marlin_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **call):
    def stack(words, scales, zeros):
        zeros = [None] * len(words) if zeros is None else zeros
        return torch.stack(list(map(marlin_values, words, scales, zeros)))

    ids = topk_ids if call["expert_map"] is None else call["expert_map"][topk_ids]
    weights = stack(w1, self.w1_scale, self.w1_zp), stack(w2, self.w2_scale, self.w2_zp)
    activation = call["activation"].value.replace("swigluoai", "swiglu_oai")
    rest = marlin_bias(self.w1_bias), marlin_bias(self.w2_bias), activation
    output.copy_(layer_in_f64(hidden_states, *weights, ids, topk_weights, *rest))


def install_triton(patch):
    """Also gpt-oss's default experts, whose weights Triton's real code lays out for sm90."""
    install(patch)
    assert has_triton_kernels()
    from triton_kernels.tensor_details import layout
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as experts
    from vllm.model_executor.layers.fused_moe.oracle import mxfp4

    swizzle, values = mxfp4._swizzle_mxfp4, {}

    def swizzle_and_keep(pairs, scales, *options):
        codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)
        swizzled = swizzle(pairs, scales, *options)
        values[id(swizzled[0])] = values_of(codes, scales, None, "mxfp4")
        return swizzled

    def forward(hidden_states, w1, w2, gating_output, topk, quant_config, expert_map, **_):
        assert w1.storage.data.numel() and w1.storage.layout.name == "HOPPER_VALUE"
        logits, ids = gating_output.float().softmax(1).topk(topk)
        ids = ids if expert_map is None else expert_map[ids]
        routing = ids, logits / logits.sum(1, keepdim=True)
        rest = quant_config.w1_bias, quant_config.w2_bias, "swiglu_oai"
        result = layer_in_f64(hidden_states, values[id(w1)], values[id(w2)], *routing, *rest)
        return result.to(hidden_states.dtype)

    patch.setattr(layout, "cuda_capability_geq", lambda major, minor=0: major <= 9)
    patch.setattr(layout, "is_hip_cdna4", lambda: False)
    patch.setattr(mxfp4, "_swizzle_mxfp4", swizzle_and_keep)
    patch.setattr(experts, "_triton_kernel_moe_supports_current_device", lambda: True)
    patch.setattr(experts, "triton_kernel_moe_forward", forward)


_OPERATORS = {
    "awq_marlin_repack": _awq_repack,
    "machete_prepack_B": _machete_prepack,
    "gptq_marlin_repack": _marlin_repack,
    "marlin_gemm": _marlin_gemm,
}
