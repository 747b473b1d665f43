"""Matching a weight against the module names, globs and `re:` patterns that a quantizer wrote."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Generic, TypeVar

from tiletune.errors import TiletuneError
from tiletune.inputs.model.linear import Linear
from tiletune.inputs.values import label

T = TypeVar("T")

_PREFIX = re.compile(r"(?:(?:model|language_model|thinker|llm)\.)*")
_PREFIXES = ("model.", "", "model.language_model.", "language_model.model.")
# A checkpoint may name a module otherwise than today's Transformers does.
_SYNONYMS = (
    ("mlp", "feed_forward", "block_sparse_moe"),
    ("shared_experts", "shared_expert"),
    ("experts.gate_up_proj", "experts.0.gate_proj", "experts.0.w1"),
    ("experts.up_proj", "experts.0.up_proj"),
    ("experts.down_proj", "experts.0.down_proj", "experts.0.w2"),
)
_FUSED = {"q": "qkv_proj", "k": "qkv_proj", "v": "qkv_proj"}
_FUSED |= {"gate": "gate_up_proj", "up": "gate_up_proj"}
_MATCH_SECONDS = 1.0


class ModulePatterns(Generic[T]):
    """Patterns with a value each. A name wins over a glob or a regular expression."""

    def __init__(self, patterns: Iterable[tuple[object, T]]) -> None:
        self._names: dict[str, T] = {}
        self._globs: list[tuple[str, re.Pattern[str], T]] = []
        self._expressions: list[tuple[str, T]] = []
        for written, value in patterns:
            text = str(written)[:1000]
            name = _without_prefix(text).removesuffix(".weight").strip(".")
            if text.startswith("re:"):
                self._expressions.append((text.removeprefix("re:"), value))
            elif "*" in name:
                start, glob = re.split(r"[*?\[]", name)[0], fnmatch.translate(f"*.{name}.*")
                self._globs.append((start, re.compile(glob), value))
            else:
                self._names.setdefault(name, value)

    def find(self, linear: Linear) -> T | None:
        """The value of the pattern that names the weight, or a module that holds it."""
        if not (self._names or self._globs or self._expressions):
            return None
        return next(self._matches(_spellings(linear.path, linear.role)), None)

    def _matches(self, paths: tuple[str, ...]) -> Iterator[T]:
        for path in paths:
            words = path.split(".")
            for length in range(len(words), 0, -1):
                runs = (".".join(words[at : at + length]) for at in range(len(words) - length + 1))
                yield from (self._names[run] for run in runs if run in self._names)
        together = " ".join(paths)
        for start, glob, value in self._globs:
            if start in together and any(glob.match(f".model.{path}.") for path in paths):
                yield value
        for expression, value in self._expressions:
            if _matches_any(expression, [each + path for each in _PREFIXES for path in paths]):
                yield value


def _without_prefix(path: str) -> str:
    """Checkpoints differ in what stands before `layers`."""
    return _PREFIX.sub("", path, count=1)


@lru_cache(maxsize=16)
def _spellings(path: str, role: str) -> tuple[str, ...]:
    paths = [_without_prefix(path)]
    if role in _FUSED:
        paths.append(f"{paths[0].rpartition('.')[0]}.{_FUSED[role]}")
    for names in _SYNONYMS:
        if used := next((name for name in names if f".{name}." in f"{paths[0]}."), None):
            paths = [
                f"{x}.".replace(f".{used}.", f".{name}.")[:-1] for name in names for x in paths
            ]
    return tuple(paths)


def _matches_any(expression: str, paths: list[str]) -> bool:
    """Unlike `re`, the `regex` package can give up on an expression that would never finish."""
    import regex  # type: ignore[import-untyped,unused-ignore]

    try:
        compiled = regex.compile(expression)
        return any(compiled.match(path, timeout=_MATCH_SECONDS) for path in paths)
    except (regex.error, TimeoutError, RecursionError) as error:
        raise TiletuneError(
            f"the pattern re:{label(expression)} cannot be matched ({label(error)}); correct it"
        ) from None
