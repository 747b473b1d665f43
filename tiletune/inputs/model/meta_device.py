"""Having Transformers build a model on the meta device, where weights have shapes but no memory.

Only the classes of the installed Transformers are used: nothing is downloaded, and no code from the
model's folder runs.
"""

import dataclasses
import inspect
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs.model.settings import NotUnderstood, Settings
from tiletune.inputs.values import label

INSTALL = 'install Transformers with `pip install ".[transformers]"` in tiletune\'s checkout'

# Keys that would load code, kernels or a quantizer, or that change no shape and may be invalid.
_DROPPED = re.compile(r"auto_map|.*_implementation.*|(quantization|compression)_config|.*dtype")
# The first that works is taken. A tower may need a package that is absent, such as timm.
_WAYS_TO_BUILD = (
    ("MODEL_FOR_CAUSAL_LM_MAPPING", "whole"),
    ("MODEL_FOR_CAUSAL_LM_MAPPING", "text"),
    ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "whole"),
    ("MODEL_FOR_MULTIMODAL_LM_MAPPING", "whole"),
    ("MODEL_MAPPING", "text"),
)
_LAYER_COUNT = re.compile(r"(?:.*_)?(?:n_layer|layers)")


def build_model(document: Any, settings: Settings) -> Any:
    """The language model that a configuration describes; `settings` is its part of the document.

    Raises:
        NotUnderstood: Transformers is absent, does not know the model, or cannot build it.
    """
    os.environ["HF_HUB_OFFLINE"] = "1"
    with _quiet():
        try:
            import torch
            import transformers
        except ImportError:
            raise NotUnderstood(INSTALL) from None
        release = f"Transformers {transformers.__version__}"
        known = [
            each | {"model_type": model_type}
            for each in (document, settings.given)
            if isinstance(each, dict) and (model_type := _known_type(transformers, each))
        ]
        if not known:
            if not (name := label(settings.model_type)):
                raise NotUnderstood("give the config.json that has a model_type")
            raise NotUnderstood(f"{release} does not know {name}: install a release that does")
        failures = []
        for given in map(_cleaned, known):
            for mapping, part in _WAYS_TO_BUILD:
                try:
                    config = transformers.CONFIG_MAPPING[given["model_type"]].from_dict(
                        deepcopy(given)
                    )
                    _refuse_encoder_decoder(transformers, config)
                    config = config.get_text_config() if part == "text" else config
                    if type(config) in (classes := getattr(transformers, mapping)):
                        with torch.device("meta"):
                            return classes[type(config)]._from_config(config)
                except TiletuneError:
                    raise
                except Exception as error:  # a model's code may raise anything
                    failures.append(label(" ".join(str(error).split())) or type(error).__name__)
        cause = next(iter(failures), "it finds no language model")
        raise NotUnderstood(f"{release} cannot build it ({cause}): correct the file")


def ignored_keys(model: Any, settings: Settings) -> dict[str, Any]:
    """The keys that the model's code never names, and whose values no other key repeats."""
    classes = {type(each) for each in (model.config, *model.modules())}
    files = {inspect.getfile(each) for each in classes if ".models." in each.__module__}
    words = {word for file in files for word in re.findall(r"\w+", Path(file).read_text("utf-8"))}
    config = model.config.get_text_config()
    words |= {field.name for field in dataclasses.fields(config)}
    used = [value for name, value in vars(config).items() if name in words]
    return {name: x for name, x in settings.given.items() if name not in words and x not in used}


def _known_type(transformers: Any, given: dict[str, Any]) -> str | None:
    """The model's type, or else that of the class which it names, as engines choose by that."""
    if str(given.get("model_type")) in transformers.CONFIG_MAPPING:
        return str(given["model_type"])
    classes = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return next((name for name, x in classes.items() if given.get("architectures") == [x]), None)


def _refuse_encoder_decoder(transformers: Any, config: Any) -> None:
    """Unless the checkpoint is the decoder alone."""
    names = " ".join(map(str, config.architectures or ["ForCausalLM"]))
    is_decoder = "ForCausalLM" in names and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if getattr(config, "is_encoder_decoder", False) and not is_decoder:
        raise TiletuneError("an encoder-decoder model is not read; list its shapes in a CSV")


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, dict):
        return value
    if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):  # as Transformers saves them
        return float(value["__float__"])
    for name, inner in value.items():
        if _LAYER_COUNT.fullmatch(name) and isinstance(inner, int):
            limits.require_within(inner, limits.LAYERS, "layers", "correct the file")
    return {name: _cleaned(x) for name, x in value.items() if not _DROPPED.fullmatch(name)}


@contextmanager
def _quiet() -> Iterator[None]:
    """Advice on running a model is of no use to someone who only asks for its shapes."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(logging.NOTSET)
