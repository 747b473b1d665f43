"""Builds any causal language model of Transformers with tiny sizes and random weights."""

import copy
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other

CAUSAL_MODELS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 136
MOST_PARAMETERS = 20_000_000

# The first pattern that matches the whole of a key gives the most that its value may be.
_SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"(pad|bos|eos|sep|decoder_start|mask|unk)_(token_id|index)": 1,
    r".*group_vocab": VOCABULARY,
    r"num_kv_shared_layers": 0,
    r"rotary_dim": 8,
    r"qk_head_dim": 32,
    r"attention_head_dim": 32,
    r"attention_hidden_size": 128,
    r".*head_dim|d_head|dim_head|d_kv|kv_channels|attention_head_size|mamba_(d_head|headdim)": 16,
    r"mamba_(n|num)_heads": 8,
    r".*(key_value|kv|key)_heads|num_query_groups": 4,
    r".*heads|n_head": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_top_k|moe_k|top_k_experts|n_group|o_groups": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|n_groups|mamba_n_groups|depth": 1,
    r".*num_experts|n_routed_experts|num_local_experts|zero_expert_num": 4,
    r"hidden_size(_global)?|d_model|n_embd": 64,
    r"emb_dim|embedding_(dim|size)|word_embed_proj_dim|lru_width": 64,
    r".*(moe|expert).*(intermediate|hidden)_size": 40,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|dim_ff|d_inner|mlp_dim": 96,
    r"q_lora_rank": 48,
    r".*(_rank|lowrank|state_size|d_state|per_layer_input)": 24,
    r"(mamba_)?chunk_size": 8,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
}
_LAYER_COUNTS = r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers"

# What the rules above get wrong for a model.
_SIZED_HEADS = {"head_dim": 16}
_LATENT_HEADS = {"head_dim": 32, "per_layer_config": {}}
_TWO_EXPERTS = {"num_experts_per_tok": 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_ROTATION = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_SPECIAL = {
    "bailing_hybrid": {"num_experts": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROTATION}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _TWO_EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1}
    | {"num_hidden_layers": 3, "layer_types": None},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, **_TWO_EXPERTS},
    "dots3_note": _LATENT_HEADS,
    "dots3_note_text": _LATENT_HEADS,
    "falcon_h1": {"mamba_d_ssm": 64},
    "hunyuan_v1_dense": _SIZED_HEADS,
    "hunyuan_v1_moe": _SIZED_HEADS,
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "ministral": _SIZED_HEADS,
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": _INDEXER,
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [16, 48], "hash_seed": 0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
    | {"hybrid_layer_ids": [1, 2], "mamba_headdim": 32},
}


def tiny_config(kind, **changes):
    cls = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]).config_class
    special = copy.deepcopy(_SPECIAL.get(kind, {}))
    return cls(**_merged(_shrunk(cls().to_dict()), special | changes))


def tiny_model(kind, dtype=torch.float32, **changes):
    """Its biases and norms are random too, so that leaving one out shows."""
    cls = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    config = tiny_config(kind, **changes)
    torch.manual_seed(0)
    with _size_limit():
        model = cls._from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


def _size_limit():
    def check(module, name, parameter):
        if parameter.numel() > MOST_PARAMETERS:
            raise MemoryError(f"{type(module).__name__}.{name} is {tuple(parameter.shape)}")

    return torch.nn.modules.module.register_module_parameter_registration_hook(check)


def _merged(settings, changes):
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(settings.get(key), dict) and value
        settings[key] = _merged(settings[key], value) if nested else value
    return settings


def _shrunk(settings):
    """Shrinks the sizes, and keeps one layer of each kind, and at least two."""
    counts = [key for key in settings if re.fullmatch(_LAYER_COUNTS, key) and settings[key]]
    layers = settings[counts[0]] if counts else 0
    lists = [key for key, v in settings.items() if isinstance(v, list) and len(v) == layers > 2]
    kinds = [repr([settings[key][layer] for key in lists]) for layer in range(layers)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:4]
    kept = kept if len(kept) > 1 else [0, 1]
    small = {}
    for key, value in settings.items():
        if key in lists:
            value = [value[layer] for layer in kept]
        if key in counts:
            value = len(kept)
        elif key == "per_layer_config" and value:
            given = {int(layer): _shrunk(each) for layer, each in value.items()}
            value = {new: given[old] for new, old in enumerate(kept) if old in given}
        elif isinstance(value, dict) and key.endswith("config"):
            value = _shrunk(value)
        elif isinstance(value, list):
            value = [_capped(key, each) for each in value]
        small[key] = _capped(key, value)
    return small


def _capped(key, value):
    if type(value) is not int or not isinstance(key, str):
        return value
    return min(value, next((v for k, v in _SIZES.items() if re.fullmatch(k, key)), value))
