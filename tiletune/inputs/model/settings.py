"""The language model's settings within a configuration, under whichever names it uses."""

import re
from collections.abc import Mapping
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.inputs.columns import find_columns, gives_sizes
from tiletune.inputs.values import flag, is_missing, key, plain, shown, whole

_OTHER_NAMES = {
    "hidden_size": "n_embd n_embed d_model dim",
    "num_hidden_layers": "n_layer n_layers num_layers",
    "num_attention_heads": "n_head n_heads num_heads",
    "num_key_value_heads": "num_kv_heads n_kv_heads n_head_kv multi_query_group_num",
    "head_dim": "attention_head_dim kv_channels",
    "intermediate_size": "ffn_hidden_size ffn_dim n_inner hidden_dim",
    "vocab_size": "padded_vocab_size",
    "num_experts": "num_local_experts n_routed_experts moe_num_experts num_routed_experts",
    "num_experts_per_tok": "experts_per_token num_experts_per_token moe_top_k moe_topk moe_k "
    "top_k_experts n_activated_experts",
    "moe_intermediate_size": "expert_intermediate_size expert_ffn_hidden_size expert_hidden_dim",
    "n_shared_experts": "num_shared_experts num_shared_expert moe_num_shared_experts",
    "shared_expert_intermediate_size": "shared_intermediate_size share_expert_dim",
    "first_k_dense_replace": "num_dense_layers moe_layer_start_index",
    "decoder_sparse_step": "interleave_moe_layer_step moe_layer_interval",
    "layer_types": "layers_block_type",
    "hidden_act": "hidden_activation activation_function mlp_hidden_act activation",
    "qkv_bias": "add_qkv_bias use_qkv_bias attention_bias",
    "use_bias": "bias",
    "dtype": "torch_dtype",
    "quantization_config": "compression_config quantization",
    "bits": "w_bit",
    "group_size": "q_group_size",
}
_LANGUAGE_PARTS = ("textconfig", "llmconfig", "languageconfig", "thinkerconfig", "model")
_OTHER_PARTS = re.compile("vision|visual|audio|speech|image|video|talker|encoder|projector")
_INHERITED = ("dtype", "quantization_config", "vocab_size", "model_type")


class NotUnderstood(TiletuneError):
    """The configuration may be sound, but the built-in reader cannot tell what the model holds."""


class Settings:
    """Typed access by the usual name of each setting. It remembers which keys were read."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.defaults: Mapping[str, int] = {}
        self.values = {key(name): value for name, value in given.items()}
        self.unread = dict(given)
        if isinstance(section := self.unread.get("moe"), dict):  # as in Mistral's params.json
            self.values |= {key(name): value for name, value in section.items()}
            self.unread |= {"moe": None, **section}
        self._spellings = {key(name): name for name in self.unread}

    @property
    def model_type(self) -> str:
        return plain(self.get("model_type") or "").removesuffix("_text")

    def get(self, name: str) -> Any:
        """The value, or None. A default stands in for an absent key, but not for a null."""
        names = (name, *_OTHER_NAMES.get(name, "").split())
        if not (present := [each for each in map(key, names) if each in self.values]):
            return self.defaults.get(name)
        value = next((self.values[x] for x in present if not is_missing(self.values[x])), None)
        for each in present:
            if self.values[each] == value:
                self.unread.pop(self._spellings.get(each, ""), None)
        return value

    def optional(self, name: str) -> int | None:
        """A size, or None if it is absent or 0."""
        value = self.get(name)
        if isinstance(value, list) and value:
            if any(each != value[0] for each in value):
                raise NotUnderstood(f"{name} differs by layer")
            value = value[0]
        return None if value is None else whole(value, name, least=0) or None

    def size(self, name: str) -> int:
        if (value := self.optional(name)) is None:
            raise NotUnderstood(f"the configuration gives no {name}")
        return value

    def flag(self, name: str) -> bool:
        return self.get(name) is not None and flag(self.get(name), name)

    def listed(self, name: str) -> list[Any] | None:
        value = self.get(name)
        if value is not None and not isinstance(value, list):
            raise TiletuneError(f"{name} is {shown(value)}; it must be a list")
        return value


def find_settings(document: Any) -> Settings | None:
    """The language model, at the top or nested beside a vision or audio tower."""
    if isinstance(document, list) and len(document) == 1:
        document = document[0]
    if not isinstance(document, dict):
        return None
    outer = Settings(document)
    complete = all(outer.get(name) for name in ("hidden_size", "num_attention_heads"))
    if not complete and gives_sizes(find_columns(document)):
        return None
    others = [] if complete else [name for name in outer.values if not _OTHER_PARTS.search(name)]
    for name in dict.fromkeys([*_LANGUAGE_PARTS, *others]):
        inner = find_settings(outer.values.get(name))
        if inner and (inner.get("hidden_size") or (name in _LANGUAGE_PARTS and not complete)):
            for each in _INHERITED:
                if inner.get(each) is None and outer.get(each) is not None:
                    inner.values[key(each)] = outer.get(each)
            return inner
    named = any(outer.get(name) for name in ("model_type", "architectures", "hidden_size"))
    return outer if named else None
