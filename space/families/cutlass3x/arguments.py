"""Reads the keys of a CUTLASS 3.x kernel from the arguments of its `CollectiveBuilder`s."""

import re
from collections.abc import Iterator
from contextlib import suppress

from tiletune.errors import TiletuneError
from tiletune.space.check.cpp.library import element_of
from tiletune.space.check.cpp.terms import Instantiation, Term, as_term
from tiletune.space.check.reading import KERNEL, LAYOUTS, OP_CLASS_NAMES, Reading
from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass3x.parsing import parse_keys
from tiletune.space.families.cutlass3x.schedules import EPILOGUE_NAMES, SCHEDULE_NAMES, SCHEDULERS
from tiletune.space.rules import Reason
from tiletune.space.target import TARGETS

TEMPLATES = "CollectiveBuilder|GemmUniversal"

_MAINLOOP = "arch op_class dtype_a layout_a align_a dtype_b layout_b align_b dtype_acc tile cluster"
_EPILOGUE_KEYS = ("dtype_c", "layout_c", "align_c", "epilogue", "has_source", "has_bias")
_ARCHS = {arch.capitalize(): arch for arch in TARGETS}
_FUSION = re.compile(r"ScaledAcc|(Scaled|PerRow|PerCol)?LinComb(Per(Row|Col)Bias)?(EltAct)?")
_VISITOR = re.compile(r"Sm90(EVT|TreeVisitor|Compute|AccFetch|SrcFetch|(Scalar|Row|Col)Broadcast)")


def read_types(found: list[Instantiation]) -> Iterator[tuple[Instantiation, Reading]]:
    """Read each `kernel::GemmUniversal`, and each builder that is not part of one."""
    used: set[object] = set()
    for each in found:
        term = each.term
        if term.name == "GemmUniversal" and 3 <= len(term.args) <= 5:
            shape, mainloop, epilogue = map(as_term, term.args[:3])
            if mainloop.name == "CollectiveOp" or re.search("Shape|tuple", shape.name):
                builders = filter(None, (mainloop.owner, epilogue.owner))
                used |= {mark for builder in builders for mark in (builder, builder.origin)}
                yield each, _read_kernel(term.name, mainloop, epilogue, term.args[3:4], each)

    # A main loop and an epilogue that no kernel joins belong together if they have one tile.
    lone = [each for each in found if not used & {each.term, each.term.origin}]
    epilogues = [each for each in lone if _builder(each.term, "epilogue")]
    mainloops = [each for each in lone if _builder(each.term, "gemm")]
    for each in mainloops:
        partners = [other for other in epilogues if other.term.args[2] == each.term.args[9]]
        partner = min(partners, key=lambda other: abs(other.line - each.line), default=None)
        yield (
            each,
            _read_kernel(each.term.name, each.term, partner.term if partner else None, (), each),
        )
    for each in epilogues if not mainloops and not used else ():
        yield each, _read_kernel(each.term.name, None, each.term, (), each)


def _builder(term: Term, part: str) -> Term | None:
    """Return the `gemm` or `epilogue` builder that `term` is or comes from, or None."""
    term = term.owner if term.name == "CollectiveOp" and term.owner else term
    if term.name != "CollectiveBuilder" or not term.is_in(part, "collective"):
        return None
    has_tile_first = len(term.args) > 2 and as_term(term.args[2]).name in ("Shape", "tuple")
    if not (term.owner and term.owner.owner) and has_tile_first != (part == "epilogue"):
        return None
    return term if len(term.args) >= (14 if part == "epilogue" else 13) else None


def _read_kernel(
    name: str,
    mainloop: Term | None,
    epilogue: Term | None,
    scheduler: tuple[Term | int, ...],
    where: Instantiation,
) -> Reading:
    reading = Reading(name, keys={"api": "3x", "problem": "gemm"})
    if builder := mainloop and _builder(mainloop, "gemm"):
        _read_mainloop(reading, builder.args)
    elif mainloop and mainloop.name == "CollectiveMma" and len(mainloop.args) > 5:
        _read_built_mainloop(reading, mainloop.args)
    else:
        why = f"is {str(mainloop)[:80]!r}, and no CollectiveBuilder's" if mainloop else "is missing"
        keys = (*_MAINLOOP.split()[2:8], "stages", "schedule")
        reading.unread |= dict.fromkeys(keys, f"the main loop {why}; paste its builder too")
    if builder := epilogue and _builder(epilogue, "epilogue"):
        _read_epilogue(reading, builder.args)
    elif epilogue:
        why = f"the epilogue is {str(epilogue)[:80]!r}, and no CollectiveBuilder's; paste that too"
        reading.unread |= dict.fromkeys(_EPILOGUE_KEYS, why)
    else:
        reading.notes.append("the text has no epilogue, so this assumes a usual one")
    if "arch" not in reading.keys:
        reading.unread.setdefault("arch", next(iter(reading.unread.values())))
    for value in scheduler:
        reading.choice("tile_scheduler", value, SCHEDULERS)
    if not reading.unread and isinstance(where.nearby("Choices::kExchange"), int):
        _read_our_choices(reading.keys, where)
    return reading


def _read_argument(reading: Reading, key: str, value: Term | int) -> None:
    term = as_term(value)
    if key.startswith("dtype"):
        reading.element(key, value)
    elif key.startswith("layout"):
        term = as_term(term.args[0]) if term.name == "*" else term
        if term.name in ("Stride", "tuple") and len(term.args) == 3 and 1 in term.args[:2]:
            # B's stride is written along n and then k, and the others' along m first.
            term = Term("RowMajor" if (term.args[1] == 1) != (key == "layout_b") else "ColumnMajor")
        reading.choice(key, term, LAYOUTS)
    elif key.startswith("align"):
        reading.number(key, value)
    elif key in ("tile", "cluster"):
        reading.shape(key, value, "Shape", "tuple")
    else:
        reading.choice(key, value, _ARCHS if key == "arch" else OP_CLASS_NAMES)


def _read_mainloop(reading: Reading, args: tuple[Term | int, ...]) -> None:
    keys = reading.keys
    for key, value in zip(_MAINLOOP.split(), args, strict=False):
        _read_argument(reading, key, value)
    match args[11]:
        case Term("StageCount", (int(stages),)) | int(stages) if stages:
            keys["stages"] = stages
        case Term("StageCountAuto"):
            keys |= {"stages": 0, "carveout": 0}
        case Term("StageCountAutoCarveout", (int(carveout),)):
            keys |= {"stages": 0, "carveout": carveout}
        case Term("StageCountAutoCarveout", (Term("sizeof"),)) | Term("StageCountAutoCarveoutEpi"):
            keys["stages"] = 0
        case other:
            reading.put("stages", None, other, "StageCount, StageCountAuto and its Carveout")
    name = as_term(args[12]).name
    known = name if name.lower() in SCHEDULE_NAMES else None
    reading.put("schedule", known, args[12], "the dense warp-specialised schedules")
    if as_term(args[3]).name == "*" or "PtrArray" in name:
        keys["problem"] = "grouped"
    sizes = {ELEMENTS[str(keys[key])].size for key in ("dtype_a", "dtype_b") if key in keys}
    if len(sizes) > 1 or keys.get("op_class") == "simt":
        reading.unread[KERNEL] = "SIMT builders, and operands of different widths, are not covered"


def _read_built_mainloop(reading: Reading, args: tuple[Term | int, ...]) -> None:
    """Read a builder's result, as a compiler prints it. That can show faults, and no more."""
    why = "the main loop is a CollectiveMma, and the rules need its builder; paste that too"
    reading.unread |= dict.fromkeys(("align_a", "align_b", "dtype_acc"), why)
    policy = as_term(args[0])
    if (
        not re.fullmatch(r"MainloopSm90(Array)?TmaGmmaWarpSpecialized(FP8)?", policy.name)
        or len(policy.args) != 3
    ):
        reading.unread[KERNEL] = why
        return
    stages, cluster, schedule = policy.args
    operands = args[2], args[3], 16, args[4], args[5], 16, Term("float")
    tags = Term("Sm90"), Term("OpClassTensorOp")
    _read_mainloop(reading, (*tags, *operands, args[1], cluster, stages, schedule))
    for key in ("dtype_acc", "align_a", "align_b"):
        del reading.keys[key]


def _read_epilogue(reading: Reading, args: tuple[Term | int, ...]) -> None:
    keys, own = reading.keys, Reading("")
    names = "arch op_class tile cluster - dtype_acc - - - - dtype_c layout_c align_c"
    for key, value in zip(names.split(), args, strict=False):
        if key != "-":
            _read_argument(own, key, value)
    for key in ("tile", "dtype_acc"):
        if key in keys and own.keys.get(key, keys[key]) != keys[key]:
            reading.unread["epilogue"] = (
                f"the epilogue has {key} {own.keys[key]} and the main loop {keys[key]}; the rules "
                f"cover builders that agree"
            )
    reading.unread = own.unread | reading.unread
    keys |= {k: v for k, v in own.keys.items() if k not in keys and k not in reading.unread}
    name = as_term(args[13]).name
    known = name if name.lower() in EPILOGUE_NAMES else None
    reading.put("epilogue", known, args[13], "the TMA and NoSmem schedules")
    if as_term(args[4]).name != "EpilogueTileAuto":
        reading.put("the epilogue's tile", None, args[4], "EpilogueTileAuto")

    keys["has_source"] = as_term(args[7]).name != "void"
    if keys["has_source"]:
        apart = args[9] != args[12] or "schedule" not in keys  # or else a rule speaks of both
        source, output = element_of(args[7]), element_of(args[10])
        if not source or not isinstance(args[9], int):
            reading.put("C", None, args[9] if source else args[7], "the types that D may have")
        elif output and source != output and keys.get("stages"):
            reading.unread["stages"] = "shared memory is not modelled where C and D differ in type"
        elif args[9] * ELEMENTS[source].size % 16 and "Tma" in name and apart:
            message = f"C is aligned to {args[9]} elements of {source}, and TMA needs 16 bytes"
            reading.faults.append(Reason("epilogue_can_store", message))
    if len(args) > 14:
        _read_fusion(reading, as_term(args[14]))


def _read_fusion(reading: Reading, fusion: Term) -> None:
    """Find the vectors that a named operation or a visitor tree loads, which take shared memory."""
    if fusion.name == "LinearCombination":
        return
    nodes = list(_visitors(fusion))
    if _FUSION.fullmatch(fusion.name):
        bias, scales = "Bias" in fusion.name, fusion.name.startswith("Per")
    elif all(_VISITOR.fullmatch(node.name) for node in nodes):
        vectors = [node for node in nodes if re.search("Row|Col", node.name)]
        steps = [any(part.name == "bool" for part in node.parts()) for node in vectors]
        scales = any(steps) or len(vectors) > 1
        bias = len(vectors) != 2 * scales
    else:
        unknown = next(node for node in nodes if not _VISITOR.fullmatch(node.name))
        reading.put("the fusion", None, unknown, "scales, biases and activations")
        return
    bias = bias and reading.keys["problem"] == "gemm"  # only our own grouped launcher lacks one
    found = {"has_bias": bias, "has_scales": scales, "has_fusion": not (bias or scales)}
    reading.keys |= {key: True for key, present in found.items() if present}


def _visitors(tree: Term) -> Iterator[Term]:
    yield tree
    for child in tree.args if tree.name in ("Sm90EVT", "Sm90TreeVisitor") else ():
        yield from _visitors(as_term(child))


def _read_our_choices(keys: dict[str, object], where: Instantiation) -> None:
    """Read what `tune emit` writes beside the builders."""
    if where.nearby("Choices::kExchange"):  # they were given the transposed product
        for stem in ("dtype", "layout", "align"):
            keys[f"{stem}_a"], keys[f"{stem}_b"] = keys[f"{stem}_b"], keys[f"{stem}_a"]
        for key in keys.keys() & {"layout_a", "layout_b", "layout_c"}:
            keys[key] = "row" if keys[key] == "col" else "col"
        keys["exchange"] = True
    # Where no FP8FastAccum schedule applies, `fast_accum` shows only in the kernel's name.
    with suppress(TiletuneError):
        name = parse_keys(keys | {"fast_accum": True})[0].kernel_name
        if as_term(where.nearby(f"{name}_types")).members:
            keys["fast_accum"] = True
