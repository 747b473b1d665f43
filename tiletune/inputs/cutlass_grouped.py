"""CUTLASS's grouped-problem files: `MxNxK` for each group, after an optional index."""

import re
from collections.abc import Iterator

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.inputs.entry import Entry
from tiletune.inputs.records import parse_size
from tiletune.inputs.source import Source, located
from tiletune.inputs.values import plain, shown
from tiletune.space.problem import Problem

NAME = "a CUTLASS grouped-problem file"

_GROUP = re.compile(r"""(?:\d++[\s"',;:.)|]++)??((?:\d[\d,._]*+\s*+[x\u00d7]\s*+){2}\d[\d,._]*+)""")
_LIKE_A_GROUP = re.compile(r"[\d\s\W]++x[\s\W]*+\d")


def recognises(source: Source) -> bool:
    return any(_GROUP.fullmatch(_bare(line)) for line in source.head)


def read(source: Source) -> Iterator[Entry]:
    sizes = []
    for number, line in enumerate(source.lines, 1):
        text = _bare(line)
        with located(f"line {number}"):
            if found := _GROUP.fullmatch(text):
                sizes.append(parse_size(_without_index(text, found[1])))
                limits.require_within(len(sizes), limits.GROUPS, "groups")
            elif _LIKE_A_GROUP.match(text) or (sizes and text[:1].isdigit()):
                raise TiletuneError(f"{shown(line)} is not a group; write it as MxNxK")
            elif sizes and text:
                source.note(f"line {number} is not read, since it is not a group")
    source.note("the lines are the groups of one problem; under a heading `shape` each is a gemm")
    yield Entry("the groups", Problem.grouped(sizes))


def _bare(line: str) -> str:
    return plain(re.split("#|//", line, maxsplit=1)[0].strip(" \t,;|[]"))


def _without_index(text: str, size: str) -> str:
    """`0,768x64x64` begins with an index, and `1,768x64x64` may."""
    if text == size and (found := re.match(r"(\d+),(\d+)(?=\s*[x\u00d7])", text)):
        if len(found[2]) != 3 or found[1] == "0":
            return text.partition(",")[2]
        if not found[2].startswith("0"):
            raise TiletuneError(
                f"{found[0]} may be one number, or an index and m; remove the comma, or put a "
                f"space after the index"
            )
    return size
