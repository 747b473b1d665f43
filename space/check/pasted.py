"""Finds the kernels in pasted text: C++, a compiler's messages, and the profiler's kernel names."""

import re
from collections.abc import Iterable, Iterator

from tiletune.errors import TiletuneError
from tiletune.space.check.cpp.diagnostics import split_log
from tiletune.space.check.cpp.instantiations import MOST_INSTANTIATIONS, Instantiations
from tiletune.space.check.cpp.terms import Instantiation
from tiletune.space.check.reading import KERNEL, Reading
from tiletune.space.families import FAMILIES

_INVISIBLE = re.compile(r"\x1b\[[\d;]*[mK]|[\u200b\ufeff]")  # colours, and marks from web pages
_INNER_NOTE = (
    "the error hides your arguments behind aliases, so this reads CUTLASS's inner GEMM, in which "
    "a column-major output exchanges A and B. Give the source too for an answer in your own terms"
)


def read_pasted(text: str) -> tuple[list[Reading], str | None]:
    """Return each distinct kernel of a text, and the first error that it reports in CUTLASS.

    Raises:
        TiletuneError: The text has no kernel.
    """
    text = _INVISIBLE.sub("", text).replace("\xa0", " ")
    log = split_log(text.encode(errors="replace"))
    patterns = [family.checker.templates for family in FAMILIES.values()]
    found = Instantiations(log, "|".join(filter(None, patterns)))
    written = [reading for each in found.in_source() for reading in _read(each)]
    distinct = {repr((r.keys, r.unread, r.faults, r.line)): r for r in written}
    written = sorted(distinct.values(), key=lambda reading: reading.line)
    readings = written + _new_kernels(list(_read(found.in_messages())), written)
    if not written and all(reading.unread for reading in readings):
        readings += _read_names(text)
    if not readings:
        raise TiletuneError(
            "the text has no device::Gemm<...>, other CUTLASS 2.x GEMM, CollectiveBuilder<...> or "
            "profiler's kernel name; paste one with its `using` lines, or give KEY=VALUE words"
        )
    return readings, log.library_error


def _read(found: list[Instantiation]) -> Iterator[Reading]:
    for each in found:
        if each.failure:
            yield Reading(each.term.name, each.line, unread={KERNEL: each.failure})
    for family in FAMILIES.values():
        for each, reading in family.checker.read_types([i for i in found if not i.failure]):
            reading.line = each.line
            if each.meanings:
                reading.notes.append(f"of several definitions, this has {'; '.join(each.meanings)}")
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


def _read_names(text: str) -> Iterable[Reading]:
    names: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        for name in re.findall(r"\bcutlass(?:3x)?_\w{10,300}", line):
            names.setdefault(name, number)
    readings = []
    for name, number in names.items():
        for reading in filter(None, (f.checker.read_name(name) for f in FAMILIES.values())):
            reading.line = number
            readings.append(reading)
        if len(readings) > MOST_INSTANTIATIONS:
            raise TiletuneError(f"the text names over {MOST_INSTANTIATIONS:,} kernels; paste fewer")
    return readings
