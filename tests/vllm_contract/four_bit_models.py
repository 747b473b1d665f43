"""Tiny checkpoints as GPTQ, AWQ and compressed-tensors store them, and their 16-bit equals."""

import torch
from cpu_four_bit import packed
from packed_samples import plain_weights, values_of
from safetensors.torch import save_file

from tiletune.space.weight_formats import WEIGHT_FORMATS


def write_checkpoint(folder, model, kind=None, format="int4g128", **settings):
    """Returns the model's configuration. Without a `kind`, the same weights are widened."""
    torch.manual_seed(0)
    dtype, tensors = getattr(torch, model["dtype"]), _outside_layers(model)
    for layer in range(model["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        tensors |= {f"{prefix}.{name}": each for name, each in _unquantized(model).items()}
        for name, shape in _matrices(model).items():
            plain = plain_weights(shape, format, dtype)
            stored = _STORAGE[kind](*plain) if kind else {"weight": values_of(*plain, format)}
            if model.get("attention_bias") and "attn" in name:
                stored["bias"] = torch.randn(shape[0])
            tensors |= {f"{prefix}.{name}.{part}": each for part, each in stored.items()}
    _save(folder, tensors, dtype)
    if kind is None:
        return model
    return model | {"quantization_config": _settings(kind, WEIGHT_FORMATS[format]) | settings}


def write_gpt_oss(folder, model):
    """Returns the model's configuration. Only its experts are in MXFP4."""
    torch.manual_seed(0)
    hidden, width, experts = (
        model[key] for key in ("hidden_size", "intermediate_size", "num_local_experts")
    )
    tensors = _outside_layers(model)
    for layer in range(model["num_hidden_layers"]):
        inside = _unquantized(model) | {
            "self_attn.sinks": torch.zeros(model["num_attention_heads"])
        }
        shapes = {name: shape for name, shape in _matrices(model).items() if "attn" in name}
        for name, (n, k) in (shapes | {"mlp.router": (experts, hidden)}).items():
            inside |= {f"{name}.weight": torch.randn(n, k) / 16, f"{name}.bias": torch.randn(n) / 4}
        for name, shape in {"gate_up": (2 * width, hidden), "down": (hidden, width)}.items():
            codes, scales, _ = plain_weights((experts, *shape), "mxfp4")
            pairs = (codes[..., ::2] | codes[..., 1::2] << 4).unflatten(-1, (-1, 16))
            parts = {"blocks": pairs, "scales": scales, "bias": torch.randn(experts, shape[0]) / 4}
            inside |= {f"mlp.experts.{name}_proj_{part}": each for part, each in parts.items()}
        tensors |= {f"model.layers.{layer}.{name}": each for name, each in inside.items()}
    _save(folder, tensors, torch.bfloat16)
    return model | {"quantization_config": {"quant_method": "mxfp4"}}


def _save(folder, tensors, dtype):
    tensors = {
        name: (each.to(dtype) if each.is_floating_point() else each).contiguous()
        for name, each in tensors.items()
    }
    (folder / "model").mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model/model.safetensors")


def _outside_layers(model):
    shape = model["vocab_size"], model["hidden_size"]
    return {
        "model.embed_tokens.weight": torch.randn(shape),
        "model.norm.weight": torch.ones(shape[1]),
        "lm_head.weight": torch.randn(shape) / 16,
    }


def _unquantized(model):
    norms = ("input_layernorm", "post_attention_layernorm")
    tensors = {f"{name}.weight": torch.ones(model["hidden_size"]) for name in norms}
    if "num_experts" in model:
        tensors |= {f"self_attn.{name}_norm.weight": torch.ones(model["head_dim"]) for name in "qk"}
        tensors["mlp.gate.weight"] = torch.randn(model["num_experts"], model["hidden_size"]) / 16
    return tensors


def _matrices(model):
    hidden, width = (
        model["hidden_size"],
        model.get("moe_intermediate_size", model["intermediate_size"]),
    )
    queries, keys = (
        model[f"num_{name}_heads"] * model["head_dim"] for name in ("attention", "key_value")
    )
    shapes = {f"self_attn.{name}_proj": (keys, hidden) for name in "kv"}
    shapes |= {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    for mlp in [f"mlp.experts.{each}" for each in range(model.get("num_experts", 0))] or ["mlp"]:
        shapes |= {f"{mlp}.{name}_proj": (width, hidden) for name in ("gate", "up")}
        shapes[f"{mlp}.down_proj"] = hidden, width
    return shapes


def _gptq(codes, scales, zeros):
    k = codes.shape[1]
    return {
        **{"qweight": packed(codes).t(), "qzeros": packed(torch.full(scales.t().shape, 7))},
        **{"scales": scales.t(), "g_idx": (torch.arange(k) // (k // scales.shape[1])).int()},
    }


def _awq(codes, scales, zeros):
    def evens_first(each):
        return packed(each.t().unflatten(1, (-1, 4, 2)).mT.flatten(1))

    return {"qweight": evens_first(codes), "qzeros": evens_first(zeros), "scales": scales.t()}


def _compressed(codes, scales, zeros):
    stored = {"weight_packed": packed(codes), "weight_scale": scales}
    stored["weight_shape"] = torch.tensor(codes.shape)
    return stored if zeros is None else stored | {"weight_zero_point": packed(zeros.t()).t()}


_STORAGE = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed}


def _settings(kind, format):
    common = {"quant_method": kind, "bits": 4, "group_size": format.group}
    if kind == "gptq":
        return common | {"sym": True, "desc_act": False}
    if kind == "awq":
        return common | {"zero_point": True, "version": "gemm"}
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": format.group}
    group = {"targets": ["Linear"], "weights": weights | {"symmetric": not format.has_zeros}}
    return {
        **{"quant_method": kind, "format": "pack-quantized", "config_groups": {"all": group}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }
