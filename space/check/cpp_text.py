"""Just enough C++ to read template arguments: comments, aliases and integer constants.

Names are known by their last part, so `cutlass::layout::RowMajor` is `RowMajor`.
"""

import re
from collections.abc import Mapping

from tiletune.errors import TiletuneError
from tiletune.space.elements import ELEMENTS
from tiletune.space.user.constraints import constant

LONGEST_LIST = 20_000  # characters of one argument list
MOST_STEPS = 500  # aliases followed for one instantiation
DEEPEST = 32

_ELEMENT_NAMES = {e.cpp.rpartition("::")[2]: e.name for e in ELEMENTS.values()} | {
    "half": "f16",
    "__half": "f16",
    "int": "s32",
    "signedchar": "s8",
}
_DEFINITION = re.compile(
    r"\b(?:using|int|int32_t|unsigned|size_t|auto|bool|SideMode|FillMode|DiagType)"
    r"(?:\s{1,80}const)?\s{1,80}(\w{1,200})\s{0,80}="
)
_BLANK = re.compile(r"\b(?:typename|const|class|struct)\b|\s+")


def without_comments(text: str) -> str:
    return re.sub(r"//[^\n]*|/\*.*?(?:\*/|\Z)", " ", text, flags=re.DOTALL)


def split_arguments(text: str, start: int) -> tuple[list[str], int]:
    """The arguments of the list whose `<` is at `start`, and the position after its `>`."""
    found, depth, begin = [], 0, start + 1
    for mark in re.compile(r"[<>(),]").finditer(text, start, start + LONGEST_LIST):
        depth += (mark[0] in "<(") - (mark[0] in ">)")
        if depth > DEEPEST:
            raise TiletuneError(f"templates are nested more than {DEEPEST} deep; use aliases")
        if depth == 0 or (depth == 1 and mark[0] == ","):
            found.append(text[begin : mark.start()].strip())
            begin = mark.end()
        if depth == 0:
            return found, mark.end()
    raise TiletuneError("a template's `<` is never closed; paste the whole instantiation")


def find_aliases(text: str) -> dict[str, str]:
    """What `using`, `typedef`, `#define` and constants define. The first definition counts."""
    aliases: dict[str, str] = {}
    for name, value in re.findall(r"^[ \t]{0,80}#define[ \t]+(\w+)[ \t]+(.*)", text, re.MULTILINE):
        aliases.setdefault(name, value)
    for statement in text.split(";")[:-1]:
        if heads := list(_DEFINITION.finditer(statement)):
            aliases.setdefault(heads[-1][1], statement[heads[-1].end() :])
        elif "typedef " in statement:
            *value, name = statement.rpartition("typedef ")[2].replace(">", "> ").split() or [""]
            aliases.setdefault(name, " ".join(value))
    return aliases


class Scope:
    """Reads arguments as types and numbers, through aliases."""

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self._aliases = aliases
        self._steps = 0

    def template(self, text: str) -> tuple[str, list[str]]:
        """The name that `text` stands for, and its own template arguments."""
        depth = 0
        while (plain := _BLANK.sub("", text[:LONGEST_LIST])) in self._aliases:
            self._step(plain, depth := depth + 1)
            text = self._aliases[plain]
        head, bracket, _ = plain.partition("<")
        arguments = split_arguments(plain, len(head))[0] if bracket else []
        return head.rpartition("::")[2], arguments

    def choice(self, text: str, what: str, meanings: Mapping[str, str]) -> str:
        name, arguments = self.template(text)
        if name == "complex" and arguments:
            name = f"complex<{self.template(arguments[0])[0]}>"
        if name not in meanings:
            usual = list(meanings)[: len(set(meanings.values()))]  # synonyms come last
            raise TiletuneError(
                f"{what} is {name[:80]!r}. If that is an alias, paste its `using` line too; "
                f"otherwise use one of {', '.join(usual)}"
            )
        return meanings[name]

    def element(self, text: str, what: str) -> str:
        return self.choice(text, what, _ELEMENT_NAMES)

    def shape(self, text: str, what: str) -> list[int]:
        name, arguments = self.template(text)
        if name != "GemmShape" or len(arguments) != 3:
            raise TiletuneError(
                f"{what} is {name[:80]!r}, and no GemmShape<M, N, K>; paste its `using` line too"
            )
        return [self.number(argument, what) for argument in arguments]

    def number(self, text: str, what: str, depth: int = 0) -> int:
        """The value of integers, constants, `sizeof_bits` and `Shape::kM` under + - * /."""

        def value(found: re.Match[str]) -> str:
            self._step(found[0], depth)
            if element := found["bits"] or found["bytes"]:
                size = ELEMENTS[self.element(element, what)].size
                return str(8 * size if found["bits"] else size)
            if found["shape"] and depth < DEEPEST:
                extent = self.template(found["shape"])[1]["MNK".index(found["side"]) :][:1]
                return str(self.number("".join(extent), what, depth + 1))
            if found[0] not in self._aliases:
                raise TiletuneError(f"{what} uses {found[0][:80]!r}; paste its definition too")
            return f"({self.number(self._aliases[found[0]], what, depth + 1)})"

        named = (
            r"(?:cutlass::)?sizeof_bits<(?P<bits>.+?)>::value|sizeof\((?P<bytes>[^()]+)\)"
            r"|(?P<shape>\w+)::k(?P<side>[MNK])\b|\b[A-Za-z_][\w:]*"
        )
        arithmetic = re.sub(named, value, _BLANK.sub("", text[:LONGEST_LIST])[:500])
        if (number := constant(arithmetic.replace("/", "//"))) is None:
            raise TiletuneError(f"{what} is {text.strip()[:80]!r}; write it as a whole number")
        return number

    def _step(self, name: str, depth: int = 0) -> None:
        self._steps += 1
        if self._steps > MOST_STEPS or depth > DEEPEST:
            raise TiletuneError(f"{name[:80]!r} is defined through itself; paste its real value")
