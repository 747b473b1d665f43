"""The projections of a model's attention: grouped-query or latent."""

from collections.abc import Iterator

from tiletune.errors import TiletuneError
from tiletune.inputs.entry import Skip
from tiletune.inputs.model import architectures
from tiletune.inputs.model.linear import Linear, Sharding
from tiletune.inputs.model.settings import Settings
from tiletune.inputs.model.stack import Stack

_MODULES = {"qkv": ("q_proj", "qkv_proj"), "kv_a": ("kv_a_proj_with_mqa",)}

Projection = tuple[str, int, int, bool]  # name, n, k, bias


def attention(settings: Settings, stack: Stack, sharding: Sharding) -> Iterator[Linear | Skip]:
    unknown = "their sizes are not derived; list them in a CSV"
    for kind, count in stack.others.items():
        yield Skip(f"{count} {kind} layers", unknown)
    if settings.get("index_n_heads"):
        yield Skip("the attention's indexers", unknown)
    if not stack.attention:
        return
    if settings.optional("kv_lora_rank"):
        projections = _latent(settings, sharding)
    elif settings.optional("q_lora_rank") or settings.optional("share_q_dim"):
        yield Skip("the low-rank attention layers", unknown)
        return
    else:
        projections = _grouped_query(settings, sharding)
    for name, n, k, bias in projections:
        modules = tuple(f"self_attn.{each}" for each in _MODULES.get(name, (f"{name}_proj",)))
        yield Linear(name, n, k, stack.attention, modules, bias)


def _grouped_query(settings: Settings, sharding: Sharding) -> Iterator[Projection]:
    kind = settings.model_type
    hidden, all_heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    width = settings.optional("head_dim") or architectures.HEAD_DIMS.get(kind)
    if width is None:
        if hidden % all_heads:
            raise TiletuneError(
                f"{all_heads} heads do not divide the hidden size {hidden}; add head_dim"
            )
        width = hidden // all_heads
    value_width = settings.optional("v_head_dim") or width
    single = settings.flag("multi_query") and not settings.flag("new_decoder_architecture")
    all_kv_heads = 1 if single else settings.optional("num_key_value_heads") or all_heads
    heads, kv_heads = sharding.part(all_heads, "attention heads"), sharding.kv_heads(all_kv_heads)
    gated = settings.flag("attn_output_gate", kind in architectures.OUTPUT_GATED)

    bias = settings.flag("attention_bias", settings.flag("use_bias", kind in architectures.BIASED))
    qkv_bias = settings.flag("qkv_bias", bias or kind in architectures.QKV_BIASED)
    o_bias = bias and kind not in architectures.O_UNBIASED | architectures.QKV_BIASED
    n = heads * width * (2 if gated else 1) + kv_heads * (width + value_width)
    yield "qkv", n, hidden, qkv_bias
    yield "o", hidden, heads * value_width, o_bias


def _latent(settings: Settings, sharding: Sharding) -> Iterator[Projection]:
    """Every rank has the whole of the two projections into the latent spaces."""
    hidden, kv_rank = settings.size("hidden_size"), settings.size("kv_lora_rank")
    heads = sharding.part(settings.size("num_attention_heads"), "attention heads")
    unrotated, rotated = settings.size("qk_nope_head_dim"), settings.optional("qk_rope_head_dim")
    value_width = settings.optional("v_head_dim") or hidden // settings.size("num_attention_heads")
    queries, bias = heads * (unrotated + (rotated or 0)), settings.flag("attention_bias")
    if q_rank := settings.optional("q_lora_rank"):
        yield "q_a", q_rank, hidden, bias
        yield "q_b", queries, q_rank, False
    else:
        yield "q", queries, hidden, False
    yield "kv_a", kv_rank + (rotated or 0), hidden, bias
    yield "kv_b", heads * (unrotated + value_width), kv_rank, False
    yield "o", hidden, heads * value_width, bias
