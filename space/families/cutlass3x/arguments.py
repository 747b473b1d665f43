"""Reads the keys of a CUTLASS 3.x kernel from the arguments of its `CollectiveBuilder`s."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from tiletune.errors import TiletuneError
from tiletune.space.check.cpp.library import element_of
from tiletune.space.check.cpp.terms import OMITTED, Instantiation, Term, Value, as_term
from tiletune.space.check.reading import CHOICES, KERNEL, Reading
from tiletune.space.elements import ELEMENTS
from tiletune.space.families.cutlass3x.parsing import parse_keys
from tiletune.space.families.cutlass3x.schedules import EPILOGUE_NAMES, SCHEDULE_NAMES, SCHEDULERS
from tiletune.space.target import TARGETS

TEMPLATES = "CollectiveBuilder|GemmUniversal"

_MAINLOOP = "arch op_class dtype_a layout_a align_a dtype_b layout_b align_b dtype_acc tile cluster"
_EPILOGUE_KEYS = ("dtype_c", "layout_c", "align_c", "epilogue", "has_source", "has_bias")
_CHOICES = CHOICES | {
    "arch": {arch.capitalize(): arch for arch in TARGETS},
    "tile_scheduler": SCHEDULERS,
}
_FUSION = re.compile(r"ScaledAcc|(Scaled|PerRow|PerCol)?LinComb(Per(Row|Col)Bias)?(EltAct)?")
_VISITOR = re.compile(r"Sm90(EVT|TreeVisitor|Compute|AccFetch|SrcFetch|(Scalar|Row|Col)Broadcast)")


def read_types(found: list[Instantiation]) -> Iterator[tuple[Instantiation, Reading]]:
    """Read each `kernel::GemmUniversal`, and each builder that is not part of one."""
    used: set[object] = set()
    for each in found:
        term = each.term
        if term.name == "GemmUniversal" and 3 <= len(term.args) <= 5:
            shape, mainloop, epilogue = map(as_term, term.args[:3])
            if mainloop.name.startswith("Collective") or re.search("Shape|tuple", shape.name):
                parts = filter(None, (mainloop, epilogue, mainloop.owner, epilogue.owner))
                used |= {mark for part in parts for mark in (part, part.origin)}
                reading = _read_kernel(each, mainloop, epilogue)
                _read_problem(reading, shape)
                for scheduler in term.args[3:4]:
                    reading.take("tile_scheduler", scheduler, _CHOICES)
                if not reading.unread and isinstance(each.nearby("Choices::kExchange"), int):
                    _read_our_choices(reading.keys, each)
                yield each, reading

    # A main loop that no kernel uses goes with the nearest such epilogue, best one of its tile.
    lone = [each for each in found if not used & {each.term, each.term.origin}]
    epilogues = [each for each in lone if _builder(each.term, "epilogue")]
    mainloops = [each for each in lone if _builder(each.term, "gemm")]
    for each in mainloops:
        distances = {
            (e.term.args[2:3] != each.term.args[9:10], abs(e.line - each.line)): e.term
            for e in epilogues
        }
        yield each, _read_kernel(each, each.term, distances[min(distances)] if distances else None)
    for each in epilogues if not mainloops and not used else ():
        yield each, _read_kernel(each, None, each.term)


def _builder(term: Term | None, part: str) -> Term | None:
    """Return the `gemm` or `epilogue` builder that `term` is or comes from, or None."""
    term = term.owner if term and term.name == "CollectiveOp" else term
    if not term or term.name != "CollectiveBuilder" or not term.is_in(part, "collective"):
        return None
    has_tile_first = len(term.args) > 2 and as_term(term.args[2]).name in ("Shape", "tuple")
    if not (term.owner and term.owner.owner) and has_tile_first != (part == "epilogue"):
        return None
    return term


def _read_kernel(where: Instantiation, mainloop: Term | None, epilogue: Term | None) -> Reading:
    reading = Reading(where.term.name, keys={"api": "3x", "problem": "gemm"})
    loop, store = _builder(mainloop, "gemm"), _builder(epilogue, "epilogue")
    for builder, given, count in ((loop, mainloop, 13), (store, epilogue, 14)):
        if builder and (len(builder.args) < count or OMITTED in builder.args):
            reading.unread[KERNEL] = f"a builder lacks some of its {count} arguments; paste all"
            return reading
        if builder and builder is given and reading.name == "GemmUniversal":
            message = "the kernel is given a builder itself; add ::CollectiveOp to it"
            reading.fault("kernel_takes_collectives", message)
    if loop:
        _read_mainloop(reading, loop.args)
    elif mainloop and mainloop.name == "CollectiveMma" and len(mainloop.args) > 5:
        _read_built_mainloop(reading, mainloop.args)
    else:
        why = f"is {str(mainloop)[:80]!r}, and no CollectiveBuilder's" if mainloop else "is missing"
        keys = (*_MAINLOOP.split()[2:8], "stages", "schedule")
        reading.unread |= dict.fromkeys(keys, f"the main loop {why}; paste its builder too")
    if store:
        _read_epilogue(reading, store.args)
    elif epilogue:
        why = f"the epilogue is {str(epilogue)[:80]!r}, and no CollectiveBuilder's; paste that too"
        reading.unread |= dict.fromkeys(_EPILOGUE_KEYS, why)
        if epilogue.name == "DefaultEpilogue" and "schedule" in reading.keys:
            message = "this schedule cannot use a bare DefaultEpilogue; use the CollectiveBuilder"
            reading.fault("epilogue_suits_the_schedule", message)
    else:
        reading.notes.append("the text has no epilogue, so this assumes a usual one")
    if "arch" not in reading.keys:
        reading.unread.setdefault(KERNEL, next(iter(reading.unread.values())))
    return reading


def _read_problem(reading: Reading, shape: Term) -> None:
    """Hold the kernel's ProblemShape against its main loop."""
    is_plain = shape.name in ("Shape", "tuple")
    rule = "problem_shape_suits_the_kernel"
    if not is_plain and shape.name not in ("GroupProblemShape", "ArrayProblemShape"):
        reading.notes.append(f"its problem shape is {shape}, which is taken to suit the main loop")
    elif is_plain and len(shape.args) not in (3, 4):
        reading.fault(rule, "the problem shape must have 3 or 4 sizes")
    elif "schedule" in reading.keys and is_plain == (reading.keys["problem"] == "grouped"):
        reading.fault(rule, "Group- and ArrayProblemShape go with the PtrArray schedules alone")


def _read_arguments(reading: Reading, keys: str, args: tuple[Value, ...]) -> None:
    for key, value in zip(keys.split(), args, strict=False):
        term = as_term(value)
        if key.startswith("layout"):
            value = term = as_term(term.args[0]) if term.name == "*" else term
            if term.name in ("Stride", "tuple") and len(term.args) == 3 and 1 in term.args[:2]:
                # B's stride is written along n and then k, and the others' along m first.
                by_rows = (term.args[1] == 1) != (key == "layout_b")
                value = Term("RowMajor" if by_rows else "ColumnMajor")
        if key != "-":
            reading.take(key, value, _CHOICES)


def _read_schedule(reading: Reading, key: str, value: Value, names: Collection[str]) -> None:
    if as_term(value).name.lower() in names:
        reading.keys[key] = as_term(value).name
    else:
        reading.refuse(key, value, "the dense warp-specialised schedules")


def _read_mainloop(reading: Reading, args: tuple[Value, ...]) -> None:
    keys = reading.keys
    _read_arguments(reading, _MAINLOOP, args)
    match args[11]:
        case Term("StageCount", (int(stages),)) | int(stages) if stages:
            keys["stages"] = stages
        case Term("StageCountAuto"):
            keys |= {"stages": 0, "carveout": 0}
        case Term("StageCountAutoCarveout", (int(carveout),)):
            keys |= {"stages": 0, "carveout": carveout}
        case Term("StageCountAutoCarveout", (Term("sizeof", (Term(name),)),)) if "Storage" in name:
            keys["stages"] = 0
        case Term("StageCountAutoCarveoutEpi"):
            keys["stages"] = 0
        case other:
            reading.refuse("stages", other, "StageCount, StageCountAuto and its Carveout")
    _read_schedule(reading, "schedule", args[12], SCHEDULE_NAMES)
    if as_term(args[3]).name == "*" or "PtrArray" in as_term(args[12]).name:
        keys["problem"] = "grouped"
    sizes = {ELEMENTS[str(keys[key])].size for key in ("dtype_a", "dtype_b") if key in keys}
    if len(sizes) > 1 or keys.get("op_class") == "simt":
        reading.unread[KERNEL] = "SIMT builders, and operands of different widths, are not covered"


def _read_built_mainloop(reading: Reading, args: tuple[Value, ...]) -> None:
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


def _read_epilogue(reading: Reading, args: tuple[Value, ...]) -> None:
    keys, own = reading.keys, Reading("", keys={"api": "3x"})
    _read_arguments(
        own, "arch op_class tile cluster - dtype_acc - - - - dtype_c layout_c align_c", args
    )
    for key in ("arch", "tile", "dtype_acc"):
        if key in keys and own.keys.get(key, keys[key]) != keys[key]:
            reading.unread["epilogue"] = (
                f"the epilogue has {key} {own.keys[key]} and the main loop {keys[key]}; the rules "
                f"cover builders that agree"
            )
    reading.unread = own.unread | reading.unread
    keys |= {k: v for k, v in own.keys.items() if k not in keys and k not in reading.unread}
    _read_schedule(reading, "epilogue", args[13], EPILOGUE_NAMES)
    if as_term(args[4]).name != "EpilogueTileAuto":
        reading.refuse("the epilogue's tile", args[4], "EpilogueTileAuto")
    if not element_of(args[6]):
        reading.refuse("the epilogue's compute type", args[6], ", ".join(ELEMENTS))

    keys["has_source"] = as_term(args[7]).name != "void"
    if keys["has_source"]:
        of_source = Reading("")
        _read_arguments(of_source, "layout_c", args[8:])
        if of_source.unread and args[8] != args[11]:
            reading.refuse("C's layout", args[8], "RowMajor, ColumnMajor")
        apart = args[9] != args[12] or "schedule" not in keys  # or else a rule speaks of both
        source, output = element_of(args[7]), element_of(args[10])
        if not source or not isinstance(args[9], int):
            reading.refuse("C", args[9] if source else args[7], "the types that D may have")
        elif output and source != output and keys.get("stages"):
            reading.unread["stages"] = "shared memory is not modelled where C and D differ in type"
        elif args[9] * ELEMENTS[source].size % 16 and "Tma" in as_term(args[13]).name and apart:
            message = f"C is aligned to {args[9]} elements of {source}, and TMA needs 16 bytes"
            reading.fault("epilogue_can_store", message)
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
        reading.refuse("the fusion", unknown, "scales, biases and activations")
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
