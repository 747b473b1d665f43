"""The number format of each of a model's weights, from its dtype and its `quantization_config`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.inputs.model.linear import Linear
from tiletune.inputs.model.module_patterns import ModulePatterns
from tiletune.inputs.model.settings import Settings
from tiletune.inputs.precision import Precision, of_operands, with_weight_format
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import label, plain, shown

# Where TensorRT Model Optimizer, AutoGPTQ and AutoAWQ keep it, and what each leaves unsaid.
_SIDE_FILES = {
    "hf_quant_config.json": {},
    "quantize_config.json": {"quant_method": "gptq"},
    "quant_config.json": {"quant_method": "awq"},
}
_EXEMPTIONS = (
    "ignore",
    "ignored_layers",
    "exclude",
    "exclude_modules",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
)
_TARGET_LISTS = ("modules_in_block_to_quantize", "modules_to_convert")
_SCHEMES_BY_MODULE = ("quantized_layers", "layer_quant_config", "extra_config", "dynamic")
_BLOCK = [128, 128]
# The keys that say how 4-bit weights are stored, and the values whose tensors `pack` reads.
_STORAGE = {
    **dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2", "gemm")),
    "pack_dtype": ("int32",),
}
_AWQ_STORAGE = {"version": ("gemm",)}
_TENSORS_STORAGE = {"format": ("pack-quantized", "mxfp4-pack-quantized", "mixed-precision")}


class Quantization:
    """Decides each weight's `Precision`: by the exemptions, then the targets, then the default."""

    def __init__(self, source: Source, settings: Settings) -> None:
        if (dtype := settings.get("dtype")) is None or plain(dtype) == "auto":
            source.note("the configuration names no dtype; bf16 is taken unless --dtype is given")
            dtype = "bf16"
        self._plain = of_operands(dtype, dtype)
        given = settings.get("quantization_config") or _side_file(source) or {}
        scheme = _section(given, "quantization_config")
        if "sparse-24" in str(scheme.get("sparsity_config")):
            source.note("2:4 sparsity is not served; the weights are listed as dense")
        targets = list(self._targets(scheme))
        exempt = (each for name in _EXEMPTIONS for each in scheme.listed(name) or ())
        self._exempt = ModulePatterns((each, self._plain) for each in exempt)
        self._targeted = ModulePatterns(targets)

        only_targets = any(map(scheme.get, ("config_groups", "quantized_layers", *_TARGET_LISTS)))
        default = self._plain if only_targets or not given else self._of_scheme(scheme)
        classes = {str(name): precision for name, precision in reversed(targets)}
        self._dense = classes.get("Linear", default)
        of_experts = (x for name, x in classes.items() if name.endswith(("Experts", "MoE")))
        self._experts = next(of_experts, self._dense)
        self._head = self._dense if scheme.get("lm_head") is True else self._plain
        if plain(scheme.get("quant_method")) == "mxfp4":  # gpt-oss's method, for experts alone
            self._dense = self._plain
        if "fp4" in (stored := plain(settings.get("expert_dtype") or scheme.get("store_dtype"))):
            self._experts = self._weight_only("mxfp4" if stored == "fp4" else stored)

    def of(self, linear: Linear) -> Precision:
        """The output head is quantized only where the checkpoint names it."""
        usual = self._experts if linear.experts else self._dense
        usual = self._head if linear.role == "lm_head" else usual
        found = self._exempt.find(linear) or self._targeted.find(linear) or usual
        return replace(found, out_dtype="f16") if self._plain.dtype == "f16" else found

    def _targets(self, scheme: Settings) -> Iterator[tuple[Any, Precision]]:
        of_all = _unread(scheme, _TENSORS_STORAGE)
        for group in _section(scheme.get("config_groups") or {}, "config_groups").given.values():
            if isinstance(group, list):
                raise TiletuneError("a config group names a preset; save the checkpoint again")
            group = _section(group, "a config group")
            precision = self._of_group(group, _unread(group, _TENSORS_STORAGE) or of_all)
            yield from ((name, precision) for name in group.listed("targets") or ["Linear"])
        for name in _TARGET_LISTS:
            for entry in scheme.listed(name) or ():
                for each in entry if isinstance(entry, list) else [entry]:
                    yield each, self._of_scheme(scheme)
        shared = {k: v for k, v in scheme.given.items() if not isinstance(v, dict)}
        for name in _SCHEMES_BY_MODULE:
            modules = scheme.get(name)
            for pattern, own in modules.items() if isinstance(modules, dict) else ():
                precision = self._of_scheme(Settings(shared | _section(own, name).given))
                if name == "dynamic":  # GPTQModel's expressions, where `-:` exempts
                    precision = self._plain if pattern.startswith("-:") else precision
                    pattern = "re:" + pattern.removeprefix("-:").removeprefix("+:")
                yield pattern, precision

    def _of_scheme(self, scheme: Settings) -> Precision:
        """A scheme that goes by the name of its method."""
        named = scheme.get("quant_algo") or scheme.get("qformat_weight")
        method = plain(named or scheme.get("quant_method") or "unnamed")
        if block := scheme.get("weight_block_size"):
            return _block_scaled(block if method == "fp8" else f"{block}, {method}")
        if method in ("fp8", "fp8_e4m3", "fbgemm_fp8", "fp8_per_channel_per_token"):
            activations = plain(scheme.get("activation_scheme") or scheme.get("qscheme_act"))
            static = activations in ("static", "tensor") or plain(named) == "fp8"
            dtype = scheme.get("fmt") or "e4m3"
            return of_operands(dtype, dtype, "tensor" if static else "row")
        if method == "mxfp4" and not named:  # a named algorithm quantizes the activations too
            return self._weight_only("mxfp4")
        if (bits := scheme.optional("bits")) and bits >= 16:
            return self._plain
        if bits and method in ("awq", "gptq", "auto-round"):
            return self._of_integers(scheme, method, bits)
        only_cache = method in ("unnamed", "modelopt") and scheme.get("kv_cache_quant_algo")
        if method in ("awq", "gptq", "auto-round"):
            return Precision(obstacle=f"the {method} configuration gives no bits")
        if method == "compressed-tensors" or only_cache:
            return self._plain
        return Precision(obstacle=f"{label(method)} quantization is unsupported")

    def _of_integers(self, scheme: Settings, method: str, bits: int) -> Precision:
        """A scheme of AWQ, GPTQ or AutoRound."""
        number = plain(scheme.get("data_type") or "int")
        if not number.startswith("int") or (scheme.optional("act_bits") or 16) < 16:
            written = f"{label(number)} weights and {scheme.optional('act_bits') or 16}-bit inputs"
            return Precision(obstacle=f"{method} quantization with {written} is unsupported")
        zeros = method == "awq" and _is_on(scheme, "zero_point")
        zeros |= not _is_on(scheme, "sym")
        obstacle = _unread(scheme, _STORAGE | (_AWQ_STORAGE if method == "awq" else {}))
        if scheme.flag("is_marlin_format"):
            obstacle = "weights whose format is marlin are not read"
        if scheme.flag("desc_act") and not scheme.flag("static_groups"):
            obstacle = "activation order (desc_act) is not served"
        return self._weight_only(_integers(bits, zeros, scheme.get("group_size")), obstacle)

    def _of_group(self, scheme: Settings, unread: str | None) -> Precision:
        """A scheme of compressed-tensors, which describes each operand."""
        weights, activations = scheme.get("weights"), scheme.get("input_activations")
        if weights is None and activations is None:
            return self._plain
        b = _section(weights, "weights")
        if activations is None:
            group = b.get("group_size")
            if _number(b) == "float4" and group == 32:
                return self._weight_only("mxfp4", unread)
            if _number(b).startswith("float"):
                return self._weight_only(_number(b))
            if (order := plain(b.get("actorder"))) in ("group", "dynamic", "true"):
                unread = f"activation order (actorder {order}) is not served"
            zeros = not _is_on(b, "symmetric")
            return self._weight_only(_integers(b.size("num_bits"), zeros, group), unread)
        a = _section(activations, "input_activations")
        if other := next((x for x in map(_number, (b, a)) if x != "float8"), None):
            return Precision(obstacle=f"{other} quantization is unsupported")
        strategies = [plain(operand.get("strategy") or "tensor") for operand in (a, b)]
        if set(strategies) <= {"tensor", "channel", "token"}:
            each = ("tensor" if strategy == "tensor" else "row" for strategy in strategies)
            return of_operands("e4m3", "e4m3", "_".join(dict.fromkeys(each)))
        return _block_scaled(b.get("block_structure") or f"groups of {b.get('group_size')}")

    def _weight_only(self, weight_format: str, obstacle: str | None = None) -> Precision:
        return with_weight_format(self._plain, weight_format, obstacle)


def _is_on(scheme: Settings, name: str) -> bool:
    """A flag that is true unless it is given."""
    return scheme.get(name) is None or scheme.flag(name)


def _unread(scheme: Settings, known: Mapping[str, tuple[str, ...]]) -> str | None:
    """Says so if the weights are stored in a way that `pack` does not read."""
    for name, values in known.items():
        if (value := scheme.get(name)) is not None and plain(value) not in values:
            return f"weights whose {name} is {label(value)} are not read"
    return None


def _block_scaled(block: object) -> Precision:
    if block in (_BLOCK, "128x128"):
        return of_operands("e4m3", "e4m3", "block")
    return Precision(obstacle=f"block scales ({label(block)}) are unsupported")


def _integers(bits: int, zeros: bool, group: object) -> str:
    """The name of a weight format, such as `int4g128`, or `uint4g128` with zero points."""
    name = f"{'u' * zeros}int{bits}"
    return f"{name}g{group}" if isinstance(group, int) and group > 0 else f"{name} without groups"


def _number(operand: Settings) -> str:
    return label(f"{plain(operand.get('type') or 'int')}{operand.size('num_bits')}")


def _side_file(source: Source) -> Any:
    for name, implied in _SIDE_FILES.items():
        if source.path.name == "config.json" and (path := source.path.with_name(name)).is_file():
            with located(name):
                whole_file = _section(Source(path).json, "the file")
                return whole_file.get("quantization_config") or implied | whole_file.given
    return None


def _section(value: Any, what: str) -> Settings:
    if not isinstance(value, dict):
        raise TiletuneError(f"{what} is {shown(value)}; it must be a JSON object")
    return Settings(value)
