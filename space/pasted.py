"""Finds the kernels in pasted text: C++, a compiler's messages, and the profiler's kernel names."""

import re
from collections.abc import Iterator
from itertools import product

from tiletune.errors import TiletuneError
from tiletune.space.check.assertions import explain
from tiletune.space.check.cpp.diagnostics import split_log
from tiletune.space.check.cpp.instantiations import Instantiations, refuse_too_many
from tiletune.space.check.cpp.preprocessing import (
    conditions_with_else,
    expand_macros,
    select_branches,
    strip_markup,
)
from tiletune.space.check.cpp.terms import Instantiation
from tiletune.space.check.reading import KERNEL, Reading
from tiletune.space.families import FAMILIES

_INVISIBLE = re.compile(r"\x1b\[[\d;]*[mK]|[\u200b\ufeff]")  # colours, and marks from web pages
_FROM_THE_WEB = {"\xa0": " ", "\u2026": "...", "&lt;": "<", "&gt;": ">"}
_SENTENCE = re.compile(rb"(?m)^```|^(?!static|inline)[A-Za-z]+( [A-Za-z]+,?){2,}[.:]?$")
_MOST_CONDITIONS = 8
_AMBIGUOUS = "of several definitions, this has "
_INNER_NOTE = (
    "the error hides your arguments behind aliases, so this reads CUTLASS's inner GEMM, in which "
    "a column-major output exchanges A and B. Give the source too for an answer in your own terms"
)


def read_pasted(text: str) -> tuple[list[Reading], str | None]:
    """Return each distinct kernel of a text, and the most telling error that it has in CUTLASS.

    Raises:
        TiletuneError: The text has no kernel.
    """
    text = _INVISIBLE.sub("", text)
    for written, meant in _FROM_THE_WEB.items():
        text = text.replace(written, meant)
    log = split_log(text.encode(errors="replace"))
    templates = "|".join(filter(None, (family.checker.templates for family in FAMILIES.values())))
    source, is_report = strip_markup(log.source), _SENTENCE.search(log.source)
    distinct: dict[str, Reading] = {}
    for version in dict.fromkeys(select_branches(source, guess) for guess in (True, False)):
        found = Instantiations(expand_macros(version), templates, bool(is_report))
        for reading in (reading for each in found.in_source() for reading in _read(each)):
            distinct[_identity(reading)] = reading
    notes = [note for reading in distinct.values() for note in reading.notes]
    lines = {reading.line for reading in distinct.values()}
    if len(lines) < len(distinct) or any(note.startswith(_AMBIGUOUS) for note in notes):
        for reading in _across_conditions(source, templates, bool(is_report)):
            distinct.setdefault(_identity(reading), reading)
    in_source = sorted(distinct.values(), key=lambda reading: reading.line)
    mentioned = list(_read(found.in_messages(log.mentions(templates))))
    readings = in_source + _new_kernels(mentioned, in_source)
    if not in_source and all(reading.unread for reading in readings):
        readings += _read_names(text)
    if not readings:
        aliases = found.aliases()
        readings = [each for f in FAMILIES.values() for each in f.checker.read_aliases(aliases)]

    errors = log.library_errors()
    error = next(filter(explain, errors), next(iter(errors), None))
    if error and explain(error) and not readings:
        why = "the error does not show the kernel's arguments; paste its source too"
        readings = [Reading("error", errors[error], unread={KERNEL: why})]
    if not readings:
        raise TiletuneError(
            "the text has no device::Gemm<...>, other CUTLASS 2.x GEMM, CollectiveBuilder<...> or "
            "profiler's kernel name; paste one with its `using` lines, or give KEY=VALUE words"
        )
    return readings, error


def _identity(reading: Reading) -> str:
    return repr((reading.keys, reading.unread, reading.faults, reading.line))


def _across_conditions(source: bytes, templates: str, is_report: bool) -> Iterator[Reading]:
    """Read the kernels with each `#if` decided in turn, so that different ones are combined.

    Left undecided, they would only pair each first branch with the other first ones, and so on.
    """
    conditions = conditions_with_else(source)[:_MOST_CONDITIONS]
    for condition, holds in product(conditions if len(conditions) > 1 else (), (True, False)):
        version = expand_macros(select_branches(source, holds, condition))
        for each in Instantiations(version, templates, is_report).in_source():
            for reading in (reading for reading in _read(each) if not reading.unread):
                test = condition.decode(errors="replace")[:80]
                reading.notes.append(f"this is where `{test}` is {str(holds).lower()}")
                yield reading


def _read(found: list[Instantiation]) -> Iterator[Reading]:
    for each in found:
        if each.failure:
            yield Reading(each.term.name, each.line, unread={KERNEL: each.failure})
    for family in FAMILIES.values():
        for each, reading in family.checker.read_types([i for i in found if not i.failure]):
            reading.line = each.line
            if each.meanings:
                reading.notes.append(_AMBIGUOUS + "; ".join(each.meanings))
            yield reading


def _new_kernels(mentioned: list[Reading], written: list[Reading]) -> list[Reading]:
    """Reduce a compiler's mentions to one for each kernel that the source does not show.

    It repeats a kernel with the defaults filled in, transposed, and as the templates inside it.
    The user's own form comes last in a backtrace.
    """

    def identity(reading: Reading) -> str:
        sizes = [reading.keys.get(key) for key in ("arch", "tile", "warp", "instruction", "stages")]
        return repr((sizes, sorted(str(reading.keys.get(f"dtype_{x}")) for x in "ab")))

    whole = [reading for reading in mentioned if not reading.unread]
    known = {identity(reading) for reading in written if not reading.unread}
    outer = {identity(reading): reading for reading in whole if not reading.is_inner}
    if known or outer:
        return [reading for key, reading in outer.items() if key not in known]
    if whole:
        whole[0].notes.append(_INNER_NOTE)
        return whole[:1]
    best = sorted(mentioned, key=lambda reading: (-len(reading.keys), len(reading.unread)))
    return [] if written else best[:1]


def _read_names(text: str) -> list[Reading]:
    names: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        for name in re.findall(r"\bcutlass(?:3x)?_\w{10,300}", line):
            names.setdefault(name, number)
    readings = []
    for name, number in names.items():
        for reading in filter(None, (f.checker.read_name(name) for f in FAMILIES.values())):
            reading.line = number
            readings.append(reading)
        refuse_too_many(len(readings))
    return readings
