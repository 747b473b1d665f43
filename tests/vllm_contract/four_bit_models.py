"""Tiny checkpoints as GPTQ, AWQ and compressed-tensors store them, and their 16-bit equals."""

import torch
from cpu_four_bit import packed
from packed_samples import plain_weights, values_of
from safetensors.torch import save_file

from tiletune.space.weight_formats import WEIGHT_FORMATS


def write_checkpoint(folder, model, kind=None, format="int4g128", **settings):
    """Returns the model's configuration. Without a `kind`, the same weights are widened."""
    torch.manual_seed(0)
    dtype, hidden = getattr(torch, model["dtype"]), model["hidden_size"]
    tensors = {
        "model.embed_tokens.weight": torch.randn(model["vocab_size"], hidden),
        "model.norm.weight": torch.ones(hidden),
        "lm_head.weight": torch.randn(model["vocab_size"], hidden) / 16,
    }
    for layer in range(model["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        tensors |= {f"{prefix}.{name}": each for name, each in _unquantized(model).items()}
        for name, shape in _matrices(model).items():
            plain = plain_weights(shape, format, dtype)
            stored = _STORAGE[kind](*plain) if kind else {"weight": values_of(*plain, format)}
            if model.get("attention_bias") and "attn" in name:
                stored["bias"] = torch.randn(shape[0])
            tensors |= {f"{prefix}.{name}.{part}": each for part, each in stored.items()}
    tensors = {
        name: (each.to(dtype) if each.is_floating_point() else each).contiguous()
        for name, each in tensors.items()
    }
    (folder / "model").mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model/model.safetensors")
    if kind is None:
        return model
    return model | {"quantization_config": _settings(kind, WEIGHT_FORMATS[format]) | settings}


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
