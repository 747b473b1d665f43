"""A user's file as bytes, as text and as JSON, however it was saved."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from tiletune import limits
from tiletune.errors import TiletuneError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_INVISIBLE = re.compile(r"[\0\ufeff\u200b\x1a]+|\x1b\[[0-9;]*m|\A```\w*|```\s*\Z")
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x19]")
_JSON_START = re.compile(r'(?:\s|//.*+|/\*(?s:.*?)\*/)*+(?:\{|\[\s*(?:[\[\]{"/]|[\d.]+\s*[,\]]))')
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//.*|/\*(?s:.*?)(?:\*/|\Z)")
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*+[\]}])")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class Source:
    """A file that is being read, and what the user should be told about that reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: dict[str, None] = {}
        self.skipped: list[tuple[str, str]] = []
        self.has_unknown_weights = False  # of a model
        try:
            with path.open("rb") as file:
                self.content = file.read(limits.FILE_BYTES + 1)
        except OSError as error:
            raise TiletuneError(f"{error.strerror}; give the path of a readable file") from None
        limits.require_within(len(self.content), limits.FILE_BYTES, "bytes")

    def note(self, text: str) -> None:
        """Say once that something was assumed or left out."""
        self.notes[text] = None

    def skip(self, place: str, reason: str) -> None:
        """Report a part of the file that may be a product, and is not tuned."""
        self.skipped.append((place, reason))

    @cached_property
    def text(self) -> str:
        """The content with `\\n` at the ends of lines, and no invisible marks or Markdown fence."""
        # The library scores a sample as prose, which tables and logs are not, so the sample is
        # tiny and any score passes.
        decoded = from_bytes(
            self.content, steps=1, chunk_size=1, threshold=10, cp_isolation=_ENCODINGS
        ).best()
        text = _INVISIBLE.sub("", re.sub(r"\r\r\n|\r\n?", "\n", str(decoded)))
        if decoded is None or len(_CONTROL.findall(text[:1024])) > len(text[:1024]) // 20:
            raise TiletuneError(
                "the file is not text; if it is a spreadsheet, an archive or a PyTorch file, save "
                "its content as CSV or JSON"
            )
        if not text.strip():
            raise TiletuneError("the file is empty; give one that lists shapes")
        return text

    @cached_property
    def lines(self) -> list[str]:
        limits.require_within(self.text.count("\n"), limits.ROWS, "lines")
        return self.text.split("\n")

    @property
    def head(self) -> list[str]:
        """The lines in which a format must show itself."""
        return self.lines[: limits.TITLE_LINES + 1]

    @cached_property
    def json(self) -> Any:
        """The JSON value, or a list of them for JSON Lines. None if the text is not JSON."""
        if not _JSON_START.match(self.text):
            return None
        text = self.text
        for extra in (_COMMENT, _LAST_COMMA):  # editors allow both; line numbers are kept
            text = extra.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
        try:
            values = list(_json_values(text.rstrip()))
        except RecursionError:
            raise _too_deep() from None
        except json.JSONDecodeError as error:
            raise TiletuneError(
                f"line {error.lineno}: the JSON is malformed ({error.msg}); mend it there"
            ) from None
        except ValueError:
            raise TiletuneError("a number has thousands of digits; correct it") from None
        level = values
        for _ in range(limits.NESTING + 1):
            level = [inner for value in level for inner in _children(value)]
        if level:
            raise _too_deep()
        return values[0] if len(values) == 1 else values


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a place, such as a file or a line, before the message of any error."""
    try:
        yield
    except TiletuneError as error:
        raise TiletuneError(f"{place}: {error}") from None


def _json_values(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(object_pairs_hook=_unambiguous, strict=False), 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        value, end = decoder.raw_decode(text, gap.end())
        yield value


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise TiletuneError(f"the key {key[:40]!r} has two values in one object; remove one")
        found[key] = value
    return found


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


def _too_deep() -> TiletuneError:
    return TiletuneError(
        f"the JSON is nested more than {limits.NESTING} deep, which is the limit; flatten it"
    )
