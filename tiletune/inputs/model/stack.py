"""Which of a model's layers have attention, a dense feed-forward block, or experts."""

import re
from collections import Counter
from dataclasses import dataclass

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs.model.settings import Settings
from tiletune.inputs.source import Source
from tiletune.inputs.values import is_number, label, plain, real, whole

_PATTERN_LETTERS = {"*": "attention", "-": "mlp", "e": "moe", "m": "mamba"}
_NOT_ATTENTION = re.compile("linear|mamba|conv|recurrent|ssm|mlp|moe")


@dataclass(frozen=True)
class Stack:
    """Numbers of layers. `others` counts the layers of each kind whose sizes are not known."""

    attention: tuple[int, ...]
    dense: tuple[int, ...]
    sparse: tuple[int, ...]
    others: Counter[str]


def find_stack(source: Source, settings: Settings) -> Stack:
    if settings.flag("is_encoder_decoder"):
        raise TiletuneError("an encoder-decoder model is not read; list its shapes in a CSV")
    settings.size("hidden_size")
    kinds = _mixers(source, settings)
    attention = tuple(at for at, kind in enumerate(kinds) if not _NOT_ATTENTION.search(kind))
    others = Counter(k for k in kinds if _NOT_ATTENTION.search(k) and k not in ("mlp", "moe"))
    if {"mlp", "moe"} & set(kinds):  # each layer is a single block
        dense, sparse = (
            tuple(at for at, kind in enumerate(kinds) if kind == each) for each in ("mlp", "moe")
        )
    else:
        sparse = _sparse(settings, len(kinds))
        dense = tuple(sorted(set(range(len(kinds))) - set(sparse)))
    return Stack(attention, dense, sparse, others)


def _mixers(source: Source, settings: Settings) -> list[str]:
    """The kind of each layer."""
    pattern = plain(settings.get("hybrid_override_pattern") or "")
    kinds = [_PATTERN_LETTERS.get(letter, "mamba") for letter in pattern]
    kinds = kinds or [label(kind).lower() for kind in settings.listed("layer_types") or ()]
    count = settings.optional("num_hidden_layers") or len(kinds)
    limits.require_within(max(count, len(kinds)), limits.LAYERS, "layers", "correct the file")
    if not count:
        source.note("num_hidden_layers is not given, so the weights are those of one layer")
    layers = range(count or 1)
    if kinds:
        return [kinds[at % len(kinds)] for at in layers]
    if step := settings.optional("full_attention_interval"):
        return ["linear_attention" if (at + 1) % step else "attention" for at in layers]
    if step := settings.optional("attn_layer_period"):
        offset = settings.optional("attn_layer_offset") or 0
        return ["attention" if at % step == offset else "mamba" for at in layers]
    return ["attention" for _ in layers]


def _sparse(settings: Settings, count: int) -> tuple[int, ...]:
    if (settings.optional("num_experts") or 1) == 1:
        if settings.get("num_experts") is None:
            _refuse_unknown_experts(settings)
        return ()
    if (numbers := _numbers(settings, "moe_layers")) is not None:
        return tuple(at for at in range(count) if at in numbers)
    for name in ("mlp_layer_types", "moe_layer_freq"):
        if isinstance(marks := settings.get(name), list):
            return tuple(at for at, x in enumerate(marks[:count]) if plain(x) not in ("dense", "0"))
    first = settings.optional("first_k_dense_replace") or 0
    step = settings.optional("decoder_sparse_step") or 1
    period = settings.optional("moe_layer_freq") or settings.optional("expert_layer_period") or 1
    offset = settings.optional("expert_layer_offset") or 0
    dense = _numbers(settings, "mlp_only_layers") or set()
    return tuple(
        at
        for at in range(first, count)
        if (at + 1) % step == 0 and at % period == offset and at not in dense
    )


def _numbers(settings: Settings, name: str) -> set[int] | None:
    listed = settings.listed(name)
    return None if listed is None else {whole(each, name, least=0) for each in listed}


def _refuse_unknown_experts(settings: Settings) -> None:
    """Read as a dense model, a mixture of experts would give the wrong shapes."""
    for name, value in settings.values.items():
        if "expert" in name and is_number(value) and real(value, name) > 1:
            raise TiletuneError(
                "the configuration speaks of experts but does not count them; add num_experts"
            )
