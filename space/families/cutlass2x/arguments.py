"""Reads the keys of a CUTLASS 2.x kernel from its template arguments."""

import re
from collections.abc import Iterator, Mapping

from tiletune.space.check.cpp.library import element_of
from tiletune.space.check.cpp.terms import OMITTED, Instantiation, Term, Value, as_term
from tiletune.space.check.reading import CHOICES, KERNEL, Reading
from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass2x.parsing import OPERATORS
from tiletune.space.families.cutlass2x.tags import TAGS
from tiletune.space.families.cutlass2x.templates import COVERED, DEFAULT_SHAPES, KEYS, PARAMETERS

# Other kernels are found too, so that they are reported as not covered and not passed over.
TEMPLATES = (
    "|".join(PARAMETERS)
    + r"|(?:Default)?(?:Gemm\w{0,20}With\w+|\w{0,9}(?:Sparse|Ell|Dual|B2b)Gemm\w*|Symm|Rank2?K\w*)"
    + r"|Default(?:Gemm(?!Config|Type)|Trmm|Conv\dd|Deconv|Depthwise|B2b)\w+|GemmSparse\w+"
)
_CHOICES = CHOICES | {
    "arch": {arch.capitalize(): arch for arch in TAGS},
    "side": {"kLeft": "left", "kRight": "right"},
    "fill": {"kLower": "lower", "kUpper": "upper"},
    "diag": {"kNonUnit": "nonunit", "kUnit": "unit"},
    "operator": {name: name for name in OPERATORS if name.startswith("Op")},
}
_FUNCTOR = re.compile(
    r"LinearCombination(Clamp|Relu0?|LeakyRelu|GELU|Sigmoid|Silu|HardSwish|Generic)?"
    r"|FastLinearCombinationClamp"
)
_FUNCTOR_OPTION = re.compile(r"\d+|Default|Nothing|\w+Scaling|round_\w+|__error")


def read_types(found: list[Instantiation]) -> Iterator[tuple[Instantiation, Reading]]:
    """Read those instantiations that are 2.x kernels. `reference::device::Gemm` is none."""
    for each in found:
        term = each.term
        is_kernel = term.name.startswith("Default") or term.is_in("gemm", "device")
        is_long = len(term.args) >= 6 or OMITTED in term.args
        if term.members or not (is_kernel and is_long and re.fullmatch(TEMPLATES, term.name)):
            continue
        reading = Reading(term.name, is_inner=term.name in ("DefaultGemm", "DefaultGemmUniversal"))
        if term.name in PARAMETERS:
            _read_arguments(reading, term)
            _read_our_epilogues(reading, as_term(each.nearby("Kernel")))
        else:
            reading.is_other_kind = True
            reading.unread[KERNEL] = f"the rules cover {', '.join(PARAMETERS)}, and not this"
        yield each, reading


def read_aliases(aliases: Mapping[str, Instantiation]) -> list[Reading]:
    """Read shapes and types that no kernel uses, by their usual names. That can show faults."""
    found = {KEYS[name]: each for name, each in aliases.items() if name in KEYS}
    if not {"tile", "warp"} <= found.keys():
        return []
    reading = Reading("aliases", found["tile"].line)
    for key in (*PARAMETERS["GemmArray"].split(), "align_c"):
        if key in found and key not in ("epilogue", "swizzle"):
            name = found[key].term.name
            reading.take(key, int(name) if name.isdecimal() else found[key].term, _CHOICES)
        else:
            reading.unread[key] = "no kernel uses these aliases; paste its instantiation too"
    if "op_class" not in found and (instruction := str(reading.keys.get("instruction", ""))):
        del reading.unread["op_class"]
        wmma = "wmma" if instruction in ("16x16x16", "32x8x16", "8x32x16") else "tensorop"
        reading.keys["op_class"] = "simt" if instruction.startswith("1x1x") else wmma
    return [reading]


def _read_arguments(reading: Reading, term: Term) -> None:
    keys = reading.keys
    keys["problem"] = {"Trmm": "trmm", "DefaultGemmGrouped": "grouped"}.get(term.name, "gemm")
    parameters = PARAMETERS[term.name].split()
    if OMITTED in term.args:  # which hides the places of the later ones
        term = Term(term.name, term.args[: term.args.index(OMITTED)])
        hidden = [*parameters[len(term.args) :], "align_c"]
        reading.unread |= dict.fromkeys(hidden, "`...` stands for some arguments; paste them too")
    given = list(zip(parameters, map(_follow_member, term.args), strict=False))
    for key, value in given:
        if not _is_default(key, as_term(value), dict(given)):
            _read_argument(reading, key, value)
    required = parameters.index("stages" if "Default" in term.name else "layout_c")
    if len(term.args) <= required and "stages" not in reading.unread:
        reading.unread[KERNEL] = "it has too few arguments; paste the whole instantiation"
    if {"dtype_a", "dtype_c", "op_class", "arch"} & reading.unread.keys() or "dtype_a" not in keys:
        if len(term.args) <= parameters.index("operator"):
            reading.unread.setdefault(
                KERNEL, "so the defaults of its omitted arguments are unknown"
            )
        return
    for key, default in _defaults(keys, term.name).items():
        if key not in reading.unread:
            keys.setdefault(key, default)
    for key in sorted({"tile", "warp", "instruction"} - keys.keys()):
        reading.unread.setdefault(key, f"{key} is omitted, and wmma has no default for it")
    _check_template(reading, term.name)


def _follow_member(value: Value) -> Value:
    """Replace a member of another kernel, such as `Gemm::WarpShape`, by that kernel's argument."""
    member = as_term(value)
    kernel = member.owner if member.name in KEYS else None
    while kernel and kernel.name not in PARAMETERS:  # through GemmGrouped<Default...::GemmKernel>
        kernel = as_term(kernel.args[0]) if len(kernel.args) == 1 else kernel.owner
    named = zip(PARAMETERS[kernel.name].split(), kernel.args, strict=False) if kernel else ()
    found = [arg for key, arg in named if key == KEYS[member.name]]
    return _follow_member(found[-1 if member.name.endswith("B") else 0]) if found else value


def _is_default(key: str, value: Term, given: Mapping[str, Value]) -> bool:
    """Whether an argument is the one that omitting it would give, or a compiler's mark for that."""
    if not value.owner or value.owner.name != "DefaultGemmConfiguration":
        return value.name == "__error"
    chosen = [as_term(given.get(each, 0)).name for each in ("op_class", "arch", "dtype_a")]
    is_own = [as_term(each).name for each in value.owner.args[:3]] == chosen
    return is_own and KEYS.get(value.name, "").split("_")[0] == key.split("_")[0]


def _read_argument(reading: Reading, key: str, value: Value) -> None:
    name = as_term(value).name
    if key == "epilogue":
        _read_epilogue(reading, as_term(value))
    elif key not in COVERED:
        reading.take(key, value, _CHOICES)
    elif not re.fullmatch(COVERED[key], name):
        reading.refuse(f"the {key}", value, "CUTLASS's usual ones")
    elif name == "ThreadblockSwizzleStreamK":
        reading.keys["stream_k"] = True
    elif key == "swizzle" and "Grouped" not in reading.name:
        batched = reading.name in ("GemmBatched", "GemmArray")
        if name.startswith("GemmHorizontal") or (batched and "Batched" not in name):
            usual = f"Gemm{'Batched' * batched}IdentityThreadblockSwizzle"
            reading.fault("swizzle_suits_the_kernel", f"{reading.name} needs {usual}, not {name}")
    elif name == "kConjugate" or (key, name) == ("conj", "1"):
        is_free = key == "transform" and reading.keys.get("dtype_a") in ("cf32", "cf64")
        reading.keys |= {} if is_free else {"conj": True}


def _read_epilogue(reading: Reading, functor: Term) -> None:
    """Read `LinearCombination<Output, Count, Accumulator = Output, Compute = Output>`."""
    args = functor.args[functor.name == "LinearCombinationGeneric" :]
    if not _FUNCTOR.fullmatch(functor.name) or len(args) < 2 or functor.members:
        reading.refuse("the epilogue", functor, "LinearCombination and its activations")
        reading.unread["align_c"] = reading.unread.pop("the epilogue")
        return
    reading.take("align_c", args[1], _CHOICES)
    accumulator = args[2] if len(args) > 2 and functor.name[0] == "L" else args[0]
    if functor.name == "FastLinearCombinationClamp":
        accumulator = Term("int")
    for key, value in (("c", args[0]), ("acc", accumulator)):
        if element_of(value) != reading.keys.get(f"dtype_{key}"):
            reading.take(f"epilogue_{key}", value, _CHOICES)
    if len(args) > 3 and functor.name[0] == "L" and not element_of(args[3]):
        reading.refuse("the epilogue's compute type", args[3], ", ".join(ELEMENTS))
    for option in args[4 if functor.name[0] == "L" else 3 :]:
        if not (element_of(option) or _FUNCTOR_OPTION.fullmatch(as_term(option).name)):
            reading.refuse("the epilogue's option", option, "ScaleType and FloatRoundStyle")


def _check_template(reading: Reading, name: str) -> None:
    """Account for the ways in which a template differs from `GemmUniversal`."""
    keys = reading.keys
    if keys.get("stream_k") and not re.search("Universal|Grouped|Trmm|^DefaultGemm$", name):
        reading.fault("schedule_applies", "only GemmUniversal has stream-K")
    halves = [key for key in reading.unread if key.endswith("'s name")]  # CUDA's `half`
    if keys["op_class"] == "tensorop" and "dtype_a's name" in halves:
        reading.fault("instruction_exists", "tensor cores take cutlass::half_t, not CUDA's types")
    for key in halves if (keys["op_class"], keys["dtype_a"]) == ("simt", "f16") else ():
        del reading.unread[key]
    if reading.is_inner and keys.get("layout_c") == "col":
        message = f"{name} has only row-major outputs; compute the transposed product"
        reading.fault("output_is_row_major", message)
    if keys["dtype_a"] != keys.get("dtype_b") and "operator" in reading.unread:
        reading.unread.setdefault("dtype_b", "operands of different types are not covered")
    if keys["dtype_a"] in ("cf32", "cf64") and not re.search("Univ|Grouped|Trmm|Complex", name):
        reading.unread[KERNEL] = f"complex types are covered in GemmUniversal, and not in {name}"
    if name == "GemmSplitKParallel" and "dtype_acc" in keys:
        sums = ELEMENTS[str(keys["dtype_acc"])]
        keys |= {"dtype_c": sums.name, "align_c": 1 if keys["op_class"] == "simt" else sums.vector}
        keys.pop("epilogue_acc", None)
        if keys.pop("epilogue_c", None):
            message = "the epilogue's output type must be the template's ElementC"
            reading.fault("epilogue_has_the_kernels_types", message)
        reading.notes.append("its GEMM stores partial sums, so dtype_c and align_c are theirs")


def _read_our_epilogues(reading: Reading, kernel: Term) -> None:
    """Recognise the stores that `tune emit` puts in place of CUTLASS's."""
    names = {part.name for part in kernel.parts()}
    if "TransposedTiles" in names:
        reading.keys |= {"layout_c": "row", "exchange": True}
    if "ScaledEpilogue" in names:
        reading.keys["has_scales"] = True


def _defaults(keys: dict[str, object], name: str) -> dict[str, object]:
    """Return CUTLASS's values for omitted arguments (device/default_gemm_configuration.h)."""
    trmm, dtype = name == "Trmm", str(keys["dtype_a"])
    op_class = keys.get("op_class", "tensorop" if trmm else "simt")
    arch = keys.get("arch", "sm80" if trmm else "sm70")
    operator = "OpMultiplyAddComplex" if name == "GemmComplex" else "default"
    found = {"op_class": op_class, "arch": arch, "operator": operator}
    found["dtype_acc"] = keys.get("dtype_c", dtype)
    found["stages"] = 3 if op_class == "tensorop" and arch not in ("sm70", "sm75") else 2
    if trmm:
        found["align_a"] = ELEMENTS[dtype].vector
    kind = f"{op_class} {arch} {dtype}"
    shapes = next(shapes for pattern, shapes in DEFAULT_SHAPES.items() if re.search(pattern, kind))
    return found | dict(zip(("tile", "warp", "instruction"), shapes.split(), strict=False))
