"""Separates the messages of nvcc, GCC and Clang from the source that was pasted beside them."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tiletune.space.check.cpp.scopes import closing_bracket

MOST_MENTIONS = 50  # in one message, which repeats the same few

_MESSAGE = re.compile(
    rb"[\d)]: {1,3}(?:fatal |catastrophic )?(?:error|warning|note|remark|here|required)\b"
    rb"|errors? detected in the"
    rb"|detected during|instantiation of|required from|(?:argument types are|object type is): "
)
# A quotation that a terminal may have wrapped.
_QUOTED = re.compile(rb'(?:instantiation of|\): error: )[^";^`]{0,80}"[^";`]*"')
_EXCERPT = re.compile(rb"\s*(?:\d*\s\|(?:\s.*)?|[~ ]*\^[~\s]*)")
_PLACEHOLDER = re.compile(rb"<(error|expression|unnamed|anonymous)[\w-]*>|\(anonymous namespace\)")
_BINDING = re.compile(rb"(?:^|[,;] )(?:[\w:]{1,80} ){0,3}(\w{1,80}) ?= ?")
_IN_LIBRARY = rb"[/\\](?:cutlass|cute)[/\\][\w/\\]{0,200}\.(?:h|hpp|inl)\b"


class Log(NamedTuple):
    """A text, split in two.

    Attributes:
        source: The text with the messages blanked, and every line where it was.
        messages: Each distinct message, with its line.
    """

    source: bytes
    messages: dict[bytes, int]

    def library_errors(self) -> dict[str, int]:
        """Return the errors that the compiler found inside CUTLASS's headers, with their lines."""
        pattern = re.compile(_IN_LIBRARY + rb"[\d:()]{1,20} +(error.{0,300})")
        found = ((pattern.search(message), line) for message, line in self.messages.items())
        return {error[1].decode(errors="replace").strip(): line for error, line in found if error}

    def mentions(self, templates: str) -> Iterator[tuple[str, bytes, int]]:
        """Yield the name, the C++ and the line of each instantiation that the messages spell out.

        A compiler writes `Name<T> [with T=float]`. This gives `Name<float>`.
        """
        start = re.compile(
            rb"(?<![\w:])(?:\w{1,40}::){0,6}(%s)(\" based on template arguments)? ?<"
            % templates.encode()
        )
        for message, line in self.messages.items():
            if not start.search(message):
                continue
            message = _PLACEHOLDER.sub(lambda found: b"__" + (found[1] or b"unnamed"), message)
            head, _, tail = message.partition(b" [with ")
            pieces = _BINDING.split(tail.rpartition(b"]")[0])
            bound = dict(zip(pieces[1::2], pieces[2::2], strict=True))
            if tail and not bound:
                continue  # it was cut short
            for found in itertools.islice(start.finditer(head), MOST_MENTIONS):
                if not (end := closing_bracket(head, found.start())):
                    break
                text = head[found.start() : end].replace(found[2] or b'"', b"")
                parts = re.split(rb"(?<![\w:])(\w+)", text)
                yield found[1].decode(), b"".join(bound.get(p, p) for p in parts), line


def split_log(text: bytes) -> Log:
    def unwrap(quoted: re.Match[bytes]) -> bytes:
        return quoted[0].replace(b"\n", b"") + b"\n" * quoted[0].count(b"\n")

    lines = _QUOTED.sub(unwrap, text.replace(b"\r\n", b"\n")).split(b"\n")
    messages: dict[bytes, int] = {}
    last = -1
    for index, line in enumerate(lines):
        found = _MESSAGE.search(line, 0, 2000)
        if found and not re.search(rb"(^|\s)(//|/?\*)", line[: found.start()]):
            messages.setdefault(line, index + 1)
            # What a build prints between two messages is slow to parse, and is not C++.
            is_code = last < 0 or re.search(rb"[;{}#]", b"".join(lines[last:index]))
            first = index if is_code else last
            lines[first : index + 1] = [b""] * (index + 1 - first)
            last = index
        elif messages and len(line) < 2000 and _EXCERPT.fullmatch(line):
            lines[index] = b""
            if b"|" not in line:  # the line above a caret is quoted from a file
                lines[index - 1] = b""
    return Log(b"\n".join(lines), messages)
