"""The weights of a Llama-like model, worked out from its configuration without Transformers."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs.entry import Skip
from tiletune.inputs.model import size_keys
from tiletune.inputs.model.architectures import GENERIC, KNOWN, MISLEADING, Architecture
from tiletune.inputs.model.linear import SPLITS, Linear
from tiletune.inputs.model.settings import NotUnderstood, Settings
from tiletune.inputs.values import key, label, plain, whole

_ATTENTION = re.compile(r"(?:(?:full|sliding|chunked|global|local)_)?attention")
_MIXER_KEYS = re.compile(r"mamba|linear_|conv|ssm")
_ACTIVATIONS = {"gelu": "gelu", **dict.fromkeys(("silu", "swish", "swiglu"), "silu")}
_ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh")
_OAI_LIMIT = 7
_NEEDS_EXTRA = "only Transformers can tell the sizes"


def read_weights(settings: Settings) -> list[Linear | Skip]:
    """Every weight, and the layers whose weights are not known.

    Raises:
        NotUnderstood: The model may hold something that this reader would get wrong.
    """
    kind = settings.model_type
    arch = KNOWN.get(kind, GENERIC)
    settings.defaults = arch.defaults
    activation = plain(settings.get("hidden_act") or "silu")
    if settings.flag("is_encoder_decoder"):
        raise NotUnderstood("it is an encoder-decoder model, of which only a decoder can be read")
    if kind in MISLEADING:
        raise NotUnderstood(f"a {label(kind)} model has weights that its keys do not show")
    found = list(_weights(settings, arch))
    if kind in KNOWN:
        return [*found, *size_keys.foreign_sizes(settings.unread, kind)]
    if unknown := size_keys.possible_sizes(settings.unread):
        raise NotUnderstood(f"these keys may be sizes: {size_keys.name_keys(unknown)}")
    if activation not in ("silu", "swish", "swiglu"):
        raise NotUnderstood(f"with hidden_act {label(activation)}, there may be a gate or none")
    return found


def _weights(settings: Settings, arch: Architecture) -> Iterator[Linear | Skip]:
    hidden, mixers = settings.size("hidden_size"), _mixers(settings)
    attention = list(_attention(settings, arch, hidden))
    sparse = _sparse_layers(settings, len(mixers))
    experts = list(_experts(settings, arch, hidden)) if sparse else []
    width = settings.optional("intermediate_size")
    width = settings.optional("intermediate_size_mlp") or width
    if len(sparse) < len(mixers):
        wider = hidden * arch.defaults.get("times_wider", 0)
        dense = _block(settings, arch, width or wider or settings.size("intermediate_size"))
    for at, mixer in enumerate(mixers):
        layer = attention if _ATTENTION.fullmatch(mixer) else []
        for linear in layer + (experts if at in sparse else dense):
            path = f"{arch.modules.split()[0]}.{at}.{linear.path}"
            transposed = arch.transposed == ("experts" if linear.experts else "layers")
            yield replace(linear, path=path, transposed=transposed)
    for mixer, count in Counter(x for x in mixers if not _ATTENTION.fullmatch(x)).items():
        settings.unread = {k: v for k, v in settings.unread.items() if not _MIXER_KEYS.search(k)}
        yield Skip(f"{count} {mixer} layers", _NEEDS_EXTRA)
    if vocabulary := settings.optional("vocab_size"):
        yield _linear("lm_head", "lm_head", vocabulary, hidden, bias=arch.head_bias)
    else:
        yield Skip("lm_head", "the configuration has no vocab_size")
    if not (settings.optional("num_hidden_layers") or settings.get("layer_types")):
        yield Skip("all layers but one", "the configuration has no num_hidden_layers")


def _linear(path: str, role: str, n: int, k: int, **details: Any) -> Linear:
    return Linear(path, role, n, k, SPLITS[role], **details)


def _bias(settings: Settings, rule: bool | str) -> bool:
    return rule if isinstance(rule, bool) else settings.flag(rule)


def _siblings(names: str) -> list[str]:
    """`mlp.gate_proj,up_proj` as two paths."""
    parent, _, leaves = names.rstrip("+").rpartition(".")
    return [f"{parent}.{leaf}" for leaf in leaves.split(",")]


def _attention(settings: Settings, arch: Architecture, hidden: int) -> Iterator[Linear]:
    heads = settings.size("num_attention_heads")
    kv_heads = settings.optional("num_key_value_heads") or heads
    if settings.flag("multi_query") and not settings.flag("new_decoder_architecture"):
        kv_heads = 1
        settings.get("num_kv_heads")  # Falcon saves it even so
    width = settings.optional("head_dim") or hidden // heads
    bias, (_, qkv, o, _, _) = _bias(settings, arch.qkv_bias), arch.modules.split()
    if kv_rank := settings.optional("kv_lora_rank"):
        plain_width, rotary = settings.size("qk_nope_head_dim"), settings.size("qk_rope_head_dim")
        width, queries = settings.size("v_head_dim"), heads * (plain_width + rotary)
        if q_rank := settings.optional("q_lora_rank"):
            yield _linear("self_attn.q_a_proj", "q_a", q_rank, hidden, bias=bias)
            yield _linear("self_attn.q_b_proj", "q_b", queries, q_rank, heads=heads)
        else:
            yield _linear("self_attn.q_proj", "q", queries, hidden, heads=heads)
        yield _linear("self_attn.kv_a_proj_with_mqa", "kv_a", kv_rank + rotary, hidden, bias=bias)
        yield _linear("self_attn.kv_b_proj", "kv_b", heads * (plain_width + width), kv_rank)
    else:
        if not settings.optional("head_dim") and hidden % heads:
            raise NotUnderstood(f"{heads} heads do not divide {hidden}, and there is no head_dim")
        q, kv = heads * width * (2 if arch.output_gate else 1), kv_heads * width
        separate = [("q", q, 0), ("k", kv, kv), ("v", kv, kv)]
        parts = separate if "," in qkv else [("qkv", q + 2 * kv, 2 * kv)]
        for path, (role, n, kv_rows) in zip(_siblings(qkv), parts, strict=True):
            linear = _linear(path, role, n, hidden, bias=bias, heads=heads)
            yield replace(linear, kv_rows=kv_rows, kv_heads=kv_heads)
    yield _linear(o, "o", hidden, heads * width, bias=_bias(settings, arch.o_bias))


def _block(settings: Settings, arch: Architecture, width: int) -> list[Linear]:
    """A feed-forward block."""
    hidden, bias = settings.size("hidden_size"), _bias(settings, arch.mlp_bias)
    *_, up, down = arch.modules.split()
    roles = ["gate", "up"] if "," in up else ["gate_up" if "+" in up else "up"]
    n = 2 * width if "+" in up else width
    ups = [_linear(*each, n, hidden, bias=bias) for each in zip(_siblings(up), roles, strict=True)]
    return [*ups, _linear(down, "down", hidden, width, bias=bias)]


def _experts(settings: Settings, arch: Architecture, hidden: int) -> Iterator[Linear]:
    experts, top_k = settings.size("num_experts"), settings.size("num_experts_per_tok")
    if top_k > experts:
        raise TiletuneError(f"a token goes to {top_k} of {experts} experts; correct one of them")
    width = settings.optional("moe_intermediate_size") or settings.size("intermediate_size")
    routed = {"experts": experts, "top_k": top_k, "bias": arch.expert_bias}
    up = _linear("mlp.experts.gate_up_proj", "gate_up", 2 * width, hidden, **routed)
    yield replace(up, activation=_expert_activation(settings, arch))
    yield _linear("mlp.experts.down_proj", "down", hidden, width, **routed)
    copies = settings.optional("n_shared_experts") or 0
    if shared := settings.optional("shared_expert_intermediate_size") or copies * width:
        for linear in _block(settings, arch, shared):
            yield replace(linear, path=linear.path.replace("mlp.", "mlp.shared_experts."))


def _expert_activation(settings: Settings, arch: Architecture) -> str | None:
    """None if it is unknown, or has another clamp than the kernels'."""
    limit = settings.values.get(key("swiglu_limit"))
    if arch.expert_activation:
        return arch.expert_activation if limit in (None, _OAI_LIMIT) else None
    return None if limit else _ACTIVATIONS.get(plain(settings.get("hidden_act") or "silu"))


def _mixers(settings: Settings) -> list[str]:
    """What each layer has before its feed-forward block: attention, mamba and so on."""
    kinds = [label(kind).lower() for kind in settings.listed("layer_types") or ()]
    count = settings.optional("num_hidden_layers") or len(kinds) or 1
    limits.require_within(count, limits.LAYERS, "layers", "correct the file")
    if (step := settings.optional("full_attention_interval")) and not kinds:
        kinds = ["linear_attention" if (at + 1) % step else "attention" for at in range(count)]
    if (step := settings.optional("attn_layer_period")) and not kinds:
        offset = settings.optional("attn_layer_offset") or 0
        kinds = ["attention" if at % step == offset else "mamba" for at in range(count)]
    if {"mlp", "moe"} & set(kinds):
        raise NotUnderstood("each of the layers is a single block")
    return [kinds[at % len(kinds)] if kinds else "attention" for at in range(count)]


def _sparse_layers(settings: Settings, count: int) -> set[int]:
    """The layers that have experts."""
    first = settings.optional("first_k_dense_replace") or 0
    step = settings.optional("decoder_sparse_step") or 1
    if (settings.optional("num_experts") or 1) == 1:
        return set()
    if (numbers := settings.listed("moe_layers")) is not None:
        return {whole(each, "moe_layers", least=0) for each in numbers} & set(range(count))
    for name in ("mlp_layer_types", "moe_layer_freq"):
        if isinstance(marks := settings.get(name), list):
            return {at for at, x in enumerate(marks[:count]) if plain(x) not in ("dense", "0")}
    period = settings.optional("moe_layer_freq") or settings.optional("expert_layer_period") or 1
    offset = settings.optional("expert_layer_offset") or 0
    dense = {whole(x, "mlp_only_layers", least=0) for x in settings.listed("mlp_only_layers") or ()}
    return {
        at for at in range(first, count) if not (at + 1) % step and at % period == offset
    } - dense
