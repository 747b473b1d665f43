"""Telling the keys of a configuration that could change a weight's size from those that cannot."""

import re
from collections.abc import Mapping
from typing import Any

from tiletune.inputs.entry import Skip
from tiletune.inputs.values import label

_HARMLESS = re.compile(
    r"token_?(id|index)|_tokens$|^(max|min)_|position|(seq|sequence|context)_len|n_ctx|window|chunk"
    r"|(?<!qk_)rope|rotary|theta|drop|_eps|epsilon|init|_std|norm|scal(e|ing|ar)|softcap|clip|limit"
    r"|loss|aux_|router|routing|jitter|cache|version|pretraining|label|task_specific|summary_"
    r"|nextn|mtp|^(ep|tp)_size|^(n|num_expert)_groups?$|topk_(group|method)|^top_k$|beam"
    r"|vision|visual|audio|image|video|^mm_|quant|^_|auto_map|architectures|dtype|^tie_|sampl"
    r"|^qk_head_dim$|^(residual|attention|embedding)_multiplier$|score|scoring"
)
_STRUCTURAL = re.compile(
    r"expert|moe|lora|rank|intermediate|ffn|_ff_|mlp|head|hidden|latent|mamba|ssm|linear|block"
    r"|gat(e|ing)|glu|share|_eq_|expan|cross|bias|adapter|_proj|hybrid|mla|draft"
)
_GATE = re.compile(r"glu|gated?_(mlp|ffn)|(mlp|ffn)_(is_)?gated?$|^(use|is)_gated?$")
_FACTOR = re.compile(r"(width|dim|size|inner|ff|kv)_(mult|factor|ratio)")
_MOST_SHOWN = 8


def possible_sizes(unread: Mapping[str, Any]) -> list[str]:
    """The keys that hold a size or a factor of one, turn on a layer, or turn off a gate."""
    return [
        name
        for name, value in unread.items()
        if not _HARMLESS.search(name.lower())
        if _holds_a_size(value)
        or (value and _STRUCTURAL.search(name.lower()))
        or (value is False and _GATE.search(name.lower()))
        or (isinstance(value, float) and value not in (0, 1) and _FACTOR.search(name.lower()))
    ]


def foreign_sizes(unread: Mapping[str, Any], model_type: str) -> list[Skip]:
    """Report the sizes of layers that a known architecture does not have.

    A checkpoint that brings its own code may keep the type of the model that it was made from.
    """
    names = [name for name in possible_sizes(unread) if _STRUCTURAL.search(name.lower())]
    if not (names := [name for name in names if _holds_a_size(unread[name])]):
        return []
    reason = (
        f"a {label(model_type)} model has no such key; if it sizes a weight, list that in a CSV"
    )
    return [Skip(name_keys(names), reason)]


def name_keys(names: list[str]) -> str:
    return ", ".join(label(name)[:40] for name in names[:_MOST_SHOWN]) + (
        f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
    )


def _holds_a_size(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_a_size, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return value.isdigit() and len(value) > 1
    return isinstance(value, int) and value > 1
