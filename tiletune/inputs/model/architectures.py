"""The architectures that the built-in reader knows. A test holds each against Transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Architecture:
    """What a model's code fixes, and its configuration therefore does not say.

    Attributes:
        qkv_bias, o_bias, mlp_bias, head_bias: Whether there is a bias, or the key that says so.
        output_gate: Whether the query projection also yields a gate for the attention's output.
        expert_bias: Whether the routed experts have biases.
        expert_activation: Theirs, where `hidden_act` does not decide it.
        transposed: Which weights are stored as `[k,n]`: "experts", "layers" or none.
        modules: The name of the list of layers, and those of qkv, o, up and down within a layer.
            Three names in qkv or two in up are separate weights, and a `+` marks a fused gate.
        defaults: What Transformers takes for an absent key, where the reader would not.
    """

    qkv_bias: bool | str = "attention_bias"
    o_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    head_bias: bool = False
    output_gate: bool = False
    expert_bias: bool = False
    expert_activation: str | None = None
    transposed: str = ""
    modules: str = (
        "model.layers self_attn.q_proj,k_proj,v_proj self_attn.o_proj mlp.gate_proj,up_proj "
        "mlp.down_proj"
    )
    defaults: Mapping[str, int] = field(default_factory=dict)

    def given(self, **defaults: int) -> "Architecture":
        return replace(self, defaults={**self.defaults, **defaults})


def _classic(modules: str, bias: bool | str = True) -> Architecture:
    """A model of GPT-2's kind, whose feed-forward block has no gate."""
    return Architecture(bias, bias, bias, modules=modules)


# A model of any other type is read as this, if every key that could be a size is understood.
GENERIC = Architecture("qkv_bias", "attention_bias", "mlp_bias")

_USUAL, _UNBIASED, _QWEN2 = Architecture(), Architecture(False, False), Architecture(True, False)
_LLAMA = Architecture(mlp_bias="mlp_bias")
_7B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
_QKV = "model.layers self_attn.q_proj,k_proj,v_proj"
_FUSED_GATE = "{} self_attn.o_proj mlp.gate_up_proj+ mlp.down_proj"
_GPT2 = _classic("transformer.h attn.c_attn attn.c_proj mlp.c_fc mlp.c_proj").given(times_wider=4)
_MEGATRON = "{0} {1}.query_key_value {1}.dense mlp.dense_h_to_4h mlp.dense_4h_to_h"
_BLOOM = _MEGATRON.format("transformer.h", "self_attention")
_QWEN_MOE = {"num_experts": 60, "moe_intermediate_size": 1408, "num_key_value_heads": 16}
_QWEN3_5 = Architecture(output_gate=True).given(head_dim=256, full_attention_interval=4)
_QWEN3_5_MOE = _QWEN3_5.given(
    num_key_value_heads=2, moe_intermediate_size=512, shared_expert_intermediate_size=512
)

KNOWN = {
    "llama": _LLAMA.given(**_7B, intermediate_size=11008),
    "mistral": _UNBIASED.given(**_7B, intermediate_size=14336, num_key_value_heads=8),
    "mixtral": _UNBIASED.given(num_key_value_heads=8, num_experts=8),
    "granite": _LLAMA,
    "cohere": _USUAL,
    "olmo2": _USUAL,
    "olmoe": _USUAL.given(num_experts=64),
    "qwen2": _QWEN2.given(num_key_value_heads=32),
    "qwen2_vl": _QWEN2.given(num_key_value_heads=8),
    "qwen2_5_vl": _QWEN2.given(num_key_value_heads=8),
    "qwen2_moe": Architecture("qkv_bias", False).given(
        **_QWEN_MOE, qkv_bias=True, shared_expert_intermediate_size=5632
    ),
    "qwen3": _USUAL.given(num_key_value_heads=32, head_dim=128),
    "qwen3_moe": _USUAL.given(num_key_value_heads=4, num_experts=128, moe_intermediate_size=768),
    "qwen3_5": _QWEN3_5.given(num_key_value_heads=4),
    "qwen3_5_moe": _QWEN3_5_MOE.given(num_experts=256),
    "qwen3_next": _QWEN3_5_MOE.given(num_experts=512),
    "deepseek_v3": _USUAL.given(
        q_lora_rank=1536,
        kv_lora_rank=512,
        num_experts=256,
        moe_intermediate_size=2048,
        n_shared_experts=1,
        first_k_dense_replace=3,
    ),
    "seed_oss": Architecture(o_bias="attention_out_bias", mlp_bias="mlp_bias").given(
        head_dim=128, num_key_value_heads=8, attention_bias=True
    ),
    **dict.fromkeys(
        ("glm", "glm4"),
        Architecture(o_bias=False, modules=_FUSED_GATE.format(_QKV)).given(
            head_dim=128, num_key_value_heads=2, attention_bias=True
        ),
    ),
    "glm4_moe": Architecture(o_bias=False).given(
        num_key_value_heads=8,
        num_experts=128,
        moe_intermediate_size=1408,
        n_shared_experts=1,
        first_k_dense_replace=1,
    ),
    "gemma": _USUAL.given(head_dim=256, num_key_value_heads=16),
    "gemma2": _USUAL.given(head_dim=256, num_key_value_heads=4),
    "gemma3": _USUAL.given(
        head_dim=256, num_attention_heads=8, num_key_value_heads=4, vocab_size=262208
    ),
    "gpt_oss": Architecture(
        transposed="experts", expert_bias=True, expert_activation="swiglu_oai"
    ).given(head_dim=64, num_key_value_heads=8, num_experts=128, attention_bias=True),
    "llama4": Architecture(transposed="experts").given(
        head_dim=128,
        num_key_value_heads=8,
        num_experts=16,
        n_shared_experts=1,
        intermediate_size_mlp=16384,
    ),
    "phi3": replace(_UNBIASED, modules=_FUSED_GATE.format("model.layers self_attn.qkv_proj")),
    "phi": replace(_classic(f"{_QKV} self_attn.dense mlp.fc1 mlp.fc2"), head_bias=True),
    "starcoder2": _classic(f"{_QKV} self_attn.o_proj mlp.c_fc mlp.c_proj", "use_bias").given(
        use_bias=True, num_key_value_heads=2
    ),
    "gpt2": replace(_GPT2, transposed="layers"),
    "gpt_bigcode": _GPT2.given(multi_query=True),
    "gpt_neox": Architecture(
        mlp_bias=True, modules=_MEGATRON.format("gpt_neox.layers", "attention")
    ).given(attention_bias=True),
    "bloom": _classic(_BLOOM).given(times_wider=4),
    "falcon": _classic(_BLOOM, "use_bias").given(times_wider=4, multi_query=True),
}

# Types whose keys are all understood, but whose code holds other weights than `GENERIC` has.
MISLEADING = {"aria", "beam", "doge", "glm4v", "jetmoe", "minicpm5_moe", "molmo3", "muse_glimmer"}
MISLEADING |= {"qwen", "qwen2_5_omni", "voxtral_realtime"}
