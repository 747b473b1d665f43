"""A Hugging Face `config.json`: the products of one forward pass, on one GPU.

Two readers can list a model's weights. The built-in one is quick, and knows few architectures.
Transformers knows most, but is optional and takes seconds to import.
"""

import re
from collections.abc import Iterator

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs.entry import Entry, Skip
from tiletune.inputs.model import builtin, meta_device, modules, size_keys
from tiletune.inputs.model.architectures import KNOWN
from tiletune.inputs.model.linear import Linear, Sharding
from tiletune.inputs.model.products import list_products
from tiletune.inputs.model.quantization import Quantization
from tiletune.inputs.model.settings import NotUnderstood, Settings, find_settings
from tiletune.inputs.source import Source

NAME = "a model's configuration"
_CLASSIFIER = re.compile("For(SequenceClassification|TokenClassification|RewardModel)")
_BASE_MODEL = re.compile(r"\['(?!\w*(LM|Head))\w+Model'\]")  # as embedding models are saved


def recognises(source: Source) -> bool:
    return find_settings(source.json) is not None


def read(source: Source, sharding: Sharding) -> Iterator[Entry | Skip]:
    settings = find_settings(source.json)
    assert settings is not None
    quantization, found = Quantization(source, settings), _read_weights(source, settings)
    linears = [each for each in found if isinstance(each, Linear)]
    experts = max((linear.experts or 0 for linear in linears), default=0)
    limits.require_within(experts, limits.GROUPS, "experts", "correct the file")
    if sharding.ep > 1 and not experts:
        source.note("the model has no experts, so --ep changes nothing")
    if any(linear.role == "cross_k" for linear in linears):
        source.note("only the decoder is read, and its cross-attention is listed with m = tokens")
    source.has_unknown_weights = len(linears) < len(found)
    if reason := _why_headless(settings):
        source.note(f"{reason}, so no lm_head is listed")
        linears = [linear for linear in linears if linear.role != "lm_head"]
    yield from list_products(linears, quantization.of, sharding)
    yield from (each for each in found if isinstance(each, Skip))


def _why_headless(settings: Settings) -> str | None:
    classes = str(settings.get("architectures"))
    if _CLASSIFIER.search(classes):
        return "the model is a classifier"
    # With code of its own, such as ChatGLM's, a class of any name may have a head.
    if _BASE_MODEL.fullmatch(classes) and not settings.get("auto_map"):
        return "`architectures` names a base model"
    return None


def _read_weights(source: Source, settings: Settings) -> list[Linear | Skip]:
    """Ask Transformers, unless the built-in reader knows the architecture and reads it whole."""
    is_known, found, doubt = settings.model_type in KNOWN, None, ""
    try:
        found = builtin.read_weights(settings)
    except TiletuneError as error:
        if is_known and not isinstance(error, NotUnderstood):
            raise
        doubt = str(error)
    whole = found is not None and all(isinstance(each, Linear) for each in found)
    if found and whole and is_known:
        return found
    try:
        model = meta_device.build_model(source.json, settings)
    except NotUnderstood as remedy:
        if found is None:
            raise TiletuneError(f"{doubt}; {remedy}, or list the shapes in a CSV") from None
        if not is_known:
            source.note("the architecture is not a known one, and is read as Llama's by its keys")
        if not whole:
            source.note(f"to read more of it, {remedy}")
        return found
    ignored = meta_device.ignored_keys(model, settings)
    return [*modules.read_weights(model), *size_keys.foreign_sizes(ignored, settings.model_type)]
