"""The keys of the instantiations in pasted C++, or in the compiler's complaint about it."""

import re
from collections.abc import Iterator

from tiletune.errors import TiletuneError
from tiletune.space.check.cpp_text import (
    Scope,
    find_aliases,
    split_arguments,
    without_comments,
)
from tiletune.space.elements import ELEMENTS, FP8
from tiletune.space.families.cutlass2x.parsing import OPERATORS
from tiletune.space.families.cutlass2x.tags import TAGS
from tiletune.space.keys import spell_extents

MOST_INSTANTIATIONS = 1000

_MIDDLE = "dtype_c layout_c dtype_acc op_class arch tile warp instruction epilogue swizzle stages"
_PLAIN = f"dtype_a layout_a dtype_b layout_b {_MIDDLE} align_a align_b"
_KERNEL = f"dtype_a layout_a - align_a dtype_b layout_b - align_b {_MIDDLE}"
# Each template's problem, and its parameters in order; `-` is one that no rule reads.
_TEMPLATES = {
    "Gemm": ("gemm", f"{_PLAIN} - operator"),
    "GemmUniversal": ("gemm", f"{_PLAIN} operator"),
    "DefaultGemmGrouped": ("grouped", f"{_KERNEL} - operator"),
    "Trmm": (
        "trmm",
        f"dtype_a layout_a side fill diag dtype_b layout_b {_MIDDLE} align_a align_b - operator",
    ),
    "DefaultGemmUniversal": ("gemm", f"{_KERNEL} operator"),
    "DefaultGemm": ("gemm", f"{_KERNEL.replace(' - ', ' ')} - operator"),
}
_LAYOUTS = {"RowMajor": "row", "ColumnMajor": "col"}
_MEANINGS = {
    **{f"layout_{letter}": _LAYOUTS for letter in "abc"},
    "op_class": {
        "OpClassTensorOp": "tensorop",
        "OpClassSimt": "simt",
        "OpClassWmmaTensorOp": "wmma",
    },
    "arch": {arch.capitalize(): arch for arch in TAGS},
    "side": {"kLeft": "left", "kRight": "right"},
    "fill": {"kLower": "lower", "kUpper": "upper"},
    "diag": {"kNonUnit": "nonunit", "kUnit": "unit"},
    "operator": {name: name for name in OPERATORS if name.startswith("Op")},
}
_START = re.compile(
    rf"(?<!\w)(\w{{1,40}}::)?({'|'.join(_TEMPLATES)})(?:\" based on template arguments)?\s{{0,80}}<"
)
_DIAGNOSTIC = re.compile(r"\(\d+\): error|: error:|detected during|instantiation of")


def read_pasted(text: str) -> tuple[list[dict[str, object]], bool]:
    """One set of keys for each distinct instantiation, and whether it is an inner kernel.

    The compiler keeps a user's aliases in what it prints. Where they hide an argument, the inner
    kernel that it spells out in full is read in its place.
    """
    complaint = bool(_DIAGNOSTIC.search(text))
    if complaint:  # the lines that it quotes from CUTLASS define nothing of the user's
        text = re.sub(r"^.*\n[ \t]*\^.*$", "", text, flags=re.MULTILINE)
    text = without_comments(re.sub(r"(?<=\w)//", "/", text) if complaint else text)
    aliases = find_aliases(text)
    failures = []
    for inner in (False, True):
        found: list[dict[str, object]] = []
        for name, arguments in dict.fromkeys(_instantiations(text, inner)):
            try:
                keys = _read(name, arguments, Scope(aliases))
            except TiletuneError as failure:
                if not complaint:
                    raise
                failures.append(failure)
            else:
                if not any(_repeats(keys, other, complaint) for other in found):
                    found.append(keys)
        if found:
            return (found[:1], True) if inner and complaint else (found, False)
    if failures:
        raise failures[0]
    raise TiletuneError(
        "the text has no device::Gemm<...>, GemmUniversal<...>, Trmm<...> or "
        "DefaultGemmGrouped<...>; paste one with its `using` lines, or give KEY=VALUE words"
    )


def _repeats(keys: dict[str, object], other: dict[str, object], complaint: bool) -> bool:
    """The compiler repeats an instantiation with its omitted arguments filled in."""
    if not complaint:
        return keys == other
    return all(keys[key] == other[key] for key in keys.keys() & other.keys() - {"operator"})


def _instantiations(text: str, inner: bool) -> Iterator[tuple[str, tuple[str, ...]]]:
    for count, start in enumerate(_START.finditer(text)):
        if count == MOST_INSTANTIATIONS:
            raise TiletuneError(f"the text has over {count:,} instantiations; paste fewer")
        space, name = start.groups()
        if (name in ("DefaultGemm", "DefaultGemmUniversal")) != inner:
            continue
        if space not in (None, "device::") and not name.startswith("Default"):
            continue
        arguments, end = split_arguments(text, start.end() - 1)
        rest = text[end : end + 20_000].partition("\n")[0]
        if not inner and re.search(r"at line \d+ of \S*cutlass/gemm/\S*$", rest):
            continue  # CUTLASS's own instantiation of the transposed product
        if rest.startswith(" [with "):
            bindings = split_arguments(f"<{rest[7:].partition(']')[0]}>", 0)[0]
            bound = dict(binding.partition("=")[::2] for binding in bindings)
            arguments = [bound.get(argument, argument) for argument in arguments]
        if len(arguments) >= 6:
            yield name, tuple(arguments)


def _read(name: str, arguments: tuple[str, ...], scope: Scope) -> dict[str, object]:
    problem, parameters = _TEMPLATES[name]
    keys: dict[str, object] = {"problem": problem}
    for key, text in zip(parameters.split(), arguments, strict=False):
        if key == "-" or text.startswith("<error") or "DefaultGemmConfiguration<" in text:
            continue
        if key.startswith("dtype"):
            keys[key] = scope.element(text, key)
        elif key in _MEANINGS:
            keys[key] = scope.choice(text, key, _MEANINGS[key])
        elif key in ("tile", "warp", "instruction"):
            keys[key] = spell_extents(scope.shape(text, key))
        elif key == "swizzle":
            if scope.template(text)[0] == "ThreadblockSwizzleStreamK":
                keys["stream_k"] = True
        elif key == "epilogue":
            keys["align_c"] = _epilogue_width(text, scope)
        else:
            keys[key] = scope.number(text, key)
    if missing := {"dtype_a", "dtype_c", "layout_c"} - keys.keys():
        raise TiletuneError(f"{name}<...> has no {min(missing)}; paste the whole instantiation")
    return keys | {key: value for key, value in _defaults(keys).items() if key not in keys}


def _epilogue_width(text: str, scope: Scope) -> int:
    name, arguments = scope.template(text)
    position = 2 if name == "LinearCombinationGeneric" else 1
    if len(arguments) <= position:
        raise TiletuneError(
            f"the epilogue is {name[:80]!r}, and no LinearCombination<Type, Count, ...>; paste "
            f"its `using` line too"
        )
    return scope.number(arguments[position], "the epilogue's count")


def _defaults(keys: dict[str, object]) -> dict[str, object]:
    """What CUTLASS takes for omitted arguments (gemm/device/default_gemm_configuration.h)."""
    trmm, dtype = keys["problem"] == "trmm", str(keys["dtype_a"])
    op_class = keys.get("op_class", "tensorop" if trmm else "simt")
    arch = keys.get("arch", "sm80" if trmm else "sm70")
    found: dict[str, object] = {"op_class": op_class, "arch": arch, "operator": "default"}
    found["dtype_acc"] = keys["dtype_c"]
    if op_class == "simt":
        bytewise = dtype == "s8"
        shapes = "128x128x32 32x64x32 1x1x4" if bytewise else "128x128x8 32x64x8 1x1x1"
    elif op_class == "wmma":
        return found
    elif dtype == "cf64" or (dtype == "f64" and arch != "sm90"):
        shapes = "64x64x16 32x32x16" if dtype == "cf64" else "128x128x16 32x64x16"
        shapes += " 16x8x4" if arch == "sm90" else " 8x8x4"
    elif arch in ("sm70", "sm75") and dtype != "s8":
        shapes = "128x256x32 64x64x32 " + ("8x8x4" if arch == "sm70" else "16x8x8")
    else:
        deep = "8x8x16" if arch == "sm75" else "16x8x32"
        usual = "16x8x4" if dtype == "f64" else "16x8x16"
        shapes = "128x256x64 64x64x64 " + (deep if dtype in ("s8", *FP8) else usual)
    if trmm:
        found["align_a"] = ELEMENTS[dtype].vector
    return found | dict(zip(("tile", "warp", "instruction"), shapes.split(), strict=True))
