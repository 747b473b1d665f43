"""The type of each of a model's products, from its dtype and its `quantization_config`."""

import fnmatch
import re
from collections.abc import Iterator
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.inputs.model.linear import Linear
from tiletune.inputs.model.settings import Settings
from tiletune.inputs.precision import Precision, of_operands
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import label, plain, shown

_SIDE_FILE = "hf_quant_config.json"  # where TensorRT Model Optimizer keeps it
_EXCEPTIONS = (
    "ignore",
    "ignored_layers",
    "exclude",
    "exclude_modules",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
)
_OTHER_TOWERS = re.compile("vision|visual|audio|mtp")
_CHOICE = re.compile(r"\((?:\?:)?([^()]*)\)")
_MOST_CHOICES = 256


class Quantization:
    def __init__(self, source: Source, settings: Settings) -> None:
        if (dtype := settings.get("dtype")) is None or plain(dtype) == "auto":
            source.note("the configuration names no dtype; bf16 is taken unless --dtype is given")
            dtype = "bf16"
        self._plain = self._quantized = of_operands(dtype, dtype)
        self._exceptions: list[str] = []
        if not (given := settings.get("quantization_config") or _side_file(source)):
            return
        scheme = _section(given, "quantization_config")
        self._quantized = _precision(scheme) or self._plain
        for name in _EXCEPTIONS:
            for pattern in scheme.listed(name) or ():
                self._exceptions += _globs(source, str(pattern)[:500])

    def of(self, linear: Linear) -> Iterator[Precision]:
        """The precision in each of its layers. Quantizers leave the output head as it is."""
        if not linear.layers:
            yield self._plain
        for layer in linear.layers:
            paths = [f"model.layers.{layer}.{module}." for module in linear.modules]
            globs = (g for g in self._exceptions if _may_name_layer(g, layer))
            kept = any(fnmatch.filter(paths, glob) for glob in globs)
            yield self._plain if kept else self._quantized


def _side_file(source: Source) -> Any:
    path = source.path.with_name(_SIDE_FILE)
    if source.path.name != "config.json" or not path.is_file():
        return None
    with located(_SIDE_FILE):
        return _section(Source(path).json, "the file").get("quantization_config")


def _section(value: Any, what: str) -> Settings:
    if not isinstance(value, dict):
        raise TiletuneError(f"{what} is {shown(value)}; it must be a JSON object")
    return Settings(value)


def _precision(scheme: Settings) -> Precision | None:
    """None if nothing is quantized."""
    method = plain(scheme.get("quant_algo") or scheme.get("quant_method") or "unnamed")
    if scheme.get("weight_block_size"):
        return Precision(obstacle=f"block scales ({label(method)}) are unsupported")
    if method in ("fp8", "fbgemm_fp8", "fp8_per_channel_per_token"):
        static = plain(scheme.get("activation_scheme")) == "static"
        static |= method == "fp8" and scheme.get("quant_algo") is not None
        dtype = scheme.get("fmt") or "e4m3"
        return of_operands(dtype, dtype, "tensor" if static else "row")
    if isinstance(groups := scheme.get("config_groups"), dict) and groups:
        found = {_group_precision(_section(group, "a config group")) for group in groups.values()}
        mixed = Precision(obstacle="a mixture of quantization schemes is unsupported")
        return found.pop() if len(found) == 1 else mixed
    if method == "compressed-tensors" or (
        method == "unnamed" and scheme.get("kv_cache_quant_algo")
    ):
        return None
    return Precision(obstacle=f"{label(method)} quantization is unsupported")


def _group_precision(group: Settings) -> Precision:
    """One scheme of a compressed-tensors configuration."""
    if group.get("input_activations") is None:
        return Precision(obstacle="weight-only quantization is unsupported")
    strategies = set()
    for name in ("weights", "input_activations"):
        operand = _section(group.get(name), name)
        number = f"{plain(operand.get('type') or 'int')}{operand.size('num_bits')}"
        if number != "float8":
            return Precision(obstacle=f"{label(number)} quantization is unsupported")
        strategies.add(plain(operand.get("strategy") or "tensor"))
    if not strategies <= {"tensor", "channel", "token"}:
        return Precision(obstacle="block scales (fp8) are unsupported")
    return Precision("e4m3", "tensor" if strategies == {"tensor"} else "row")


def _globs(source: Source, pattern: str) -> list[str]:
    """A module's name, glob or `re:` pattern, as globs over `model.layers.N.<module>.`.

    A regular expression from a file is never run, since it can take any time.
    """
    if _OTHER_TOWERS.search(pattern):
        return []
    if not pattern.startswith("re:"):
        return [f"*{_from_layers(pattern)}.*"]
    pending, globs = [pattern.removeprefix("re:")], list[str]()
    while pending and len(pending) + len(globs) <= _MOST_CHOICES:
        text = pending.pop()
        if found := _CHOICE.search(text):
            pending += [
                text[: found.start()] + x + text[found.end() :] for x in found[1].split("|")
            ]
            continue
        for choice in text.split("|"):
            glob = re.sub(r"\.[*+]|\\d[*+]|\[0-9\][*+]", "*", choice.replace(r"\.", "[.]"))
            glob = glob.replace("[.]", ".").replace(r"\d", "[0-9]").lstrip("^")
            globs.append(f"*{_from_layers(glob)}*".replace("$*", "."))
    if pending or any(re.search(r"[\\(){}+?^$]", glob) for glob in globs):
        source.note(f"the exception {label(pattern)} is not understood, and is not applied")
        return []
    return globs


def _from_layers(pattern: str) -> str:
    """Checkpoints differ in what stands before `layers`."""
    _, found, rest = pattern.partition("layers.")
    return f".layers.{rest}" if found else pattern


def _may_name_layer(glob: str, layer: int) -> bool:
    """A quick test, since a configuration may list thousands of modules one by one."""
    number = glob.removeprefix("*.layers.").partition(".")[0]
    return not number.isdigit() or number == str(layer)
