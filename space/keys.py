"""Reading the KEY=VALUE descriptions of a configuration that users write."""

import re
from collections.abc import Collection, Iterable, Mapping

from tiletune.errors import TiletuneError, require_choice
from tiletune.space.problem import MAX_EXTENT, TRIANGLE_CHOICES

_LARGEST = 1 << 16  # far beyond any tile, stage count or alignment
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def parse_extents(text: str, what: str, forms: Collection[str]) -> tuple[int, ...]:
    """The numbers of a shape such as `128x128x32`, which must have one of the `forms`."""
    parts = re.split(r"\s*[xX\u00d7]\s*", text.strip())
    lengths = {form.count("x") + 1 for form in forms}
    if len(parts) not in lengths or not all(re.fullmatch(r"[0-9]{1,18}", p) for p in parts):
        raise TiletuneError(f"{what} {text!r} is malformed; write it as {' or '.join(forms)}")
    return tuple(map(int, parts))


def spell_extents(extents: Iterable[int]) -> str:
    """A shape as users write it."""
    return "x".join(map(str, extents))


class Keys:
    """Typed access to a user's keys. It remembers which were read, to refuse the others."""

    def __init__(self, given: Mapping[str, object], ignore_unknown: bool = False) -> None:
        self._ignore_unknown = ignore_unknown
        self._given = {key: value for key, value in given.items() if value is not None}
        self._known = {"family"}

    def __contains__(self, key: str) -> bool:
        return key in self._given

    def text(self, key: str, default: str) -> str:
        self._known.add(key)
        return str(self._given.get(key, default)).strip()

    def choice(self, key: str, allowed: Collection[str], default: str) -> str:
        value = self.text(key, default).lower()
        require_choice(key, value, allowed)
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return _TRUTH[self.choice(key, _TRUTH, str(default))]

    def number(self, key: str, default: int, least: int = 1, most: int = _LARGEST) -> int:
        value = self.text(key, str(default))
        if not re.fullmatch(r"[0-9]{1,10}", value) or not least <= int(value) <= most:
            raise TiletuneError(
                f"{key} is {value!r}; it must be a whole number from {least} to {most:,}"
            )
        return int(value)

    def shape(self, key: str, default: tuple[int, ...]) -> dict[str, int]:
        """`tile=MxNxK`, or `tile_m`, `tile_n` and `tile_k`, as those three fields."""
        whole = parse_extents(self.text(key, spell_extents(default)), key, ["MxNxK"])
        names = [f"{key}_{letter}" for letter in "mnk"]
        return {name: self.number(name, size) for name, size in zip(names, whole, strict=True)}

    def triangle(self, problem: str) -> dict[str, str | None]:
        """`side`, `fill` and `diag`, which only a TRMM has."""
        return {
            key: self.choice(key, allowed, allowed[0]) if problem == "trmm" else None
            for key, allowed in TRIANGLE_CHOICES.items()
        }

    def sizes(self) -> dict[str, int]:
        """The problem's `m`, `n` and `k`, with 0 for each that is left out."""
        return {key: self.number(key, 0, least=0, most=MAX_EXTENT) for key in "mnk"}

    def refuse_unread(self) -> None:
        if self._ignore_unknown:
            return
        for key in self._given:
            require_choice("key", key, sorted(self._known))
