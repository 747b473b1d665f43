"""Reads the KEY=VALUE descriptions of a configuration that users write."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

from tiletune.errors import TiletuneError, require_choice
from tiletune.space.problem import MAX_EXTENT, TRIANGLE_CHOICES
from tiletune.space.stray_keys import could_mean, usual_name
from tiletune.space.weight_formats import WEIGHT_FORMATS

_LARGEST = 1 << 16  # far beyond any tile, stage count or alignment
_SHAPE = re.compile(r"\d\s*[x,\u00d7]\s*\d")
# Values that suggest a key under whatever name they stand. A choice's own values do so too.
_TELLING_VALUES = {
    "stages": r"[2-9]|1[0-6]",
    "tile_m": r"32|64|128|192|256",
    "arch": r"sm_?\d+a?",
    "dtype": r"(b?f|fp|tf|b?float|s|int)(8|16|32|64)|half|float|double|e4m3|e5m2|cf32|cf64",
    "schedule": r"(\w+::)*kernel\w+|pingpong|cooperative|cpasync|[12]sm",
    "epilogue": r"(\w+::)*(ptrarray)?(tma|nosmem)(warp\w+)?",
    "tile_scheduler": r"(\w+::)*stream_?k\w*",
    "layout_a": r"(row|col|column).?(major)?|[tnrc]{2,3}",
}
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


class Record(dict[str, object]):
    """Keys from a line of a batch, which may also hold another program's columns."""


class Keys:
    """Typed access to a user's keys. It remembers which were read, to refuse the others."""

    def __init__(self, given: Mapping[str, object]) -> None:
        self._is_record = isinstance(given, Record)
        self._given = {key: value for key, value in given.items() if value is not None}
        for key in list(self._given) if self._is_record else ():
            if (ours := usual_name(key)) != key:
                value = self._given.pop(key)
                self._given |= {ours: value} if self._took_a_default(ours) else {}
        # Each key that was asked for, and a test of whether a value looks like one of its own.
        self._known: dict[str, Callable[[str], bool]] = {"family": lambda value: False}

    def __contains__(self, key: str) -> bool:
        return key in self._given

    def text(self, key: str, default: str) -> str:
        pattern = _TELLING_VALUES.get(key)
        self._known[key] = lambda value: bool(pattern and re.fullmatch(pattern, value))
        return str(self._given.get(key, default)).strip()

    def choice(self, key: str, allowed: Collection[str], default: str) -> str:
        value = self.text(key, default).lower()
        require_choice(key, value, allowed)
        if allowed is not _TRUTH and key not in _TELLING_VALUES:
            self._known[key] = lambda other: other in allowed and other not in ("auto", "default")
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
        """Read `tile=MxNxK`, or `tile_m`, `tile_n` and `tile_k`, as those three fields."""
        whole = parse_extents(self.text(key, spell_extents(default)), key, ["MxNxK"])
        names = [f"{key}_{letter}" for letter in "mnk"]
        sides = {name: self.number(name, size) for name, size in zip(names, whole, strict=True)}
        self._known[key] = lambda value: bool(_SHAPE.search(value))
        return sides

    def triangle(self, problem: str) -> dict[str, str | None]:
        """Read `side`, `fill` and `diag`, which only a TRMM has."""
        return {
            key: self.choice(key, allowed, allowed[0]) if problem == "trmm" else None
            for key, allowed in TRIANGLE_CHOICES.items()
        }

    def weight_format(self) -> str | None:
        """Read the format of 4-bit weights, if there is one."""
        name = self.choice("weight_format", ("none", *WEIGHT_FORMATS), "none")
        return None if name == "none" else name

    def sizes(self) -> dict[str, int]:
        """Read the problem's `m`, `n` and `k`, with 0 for each that is left out."""
        sizes = {key: self.number(key, 0, least=0, most=MAX_EXTENT) for key in "mnk"}
        self._known |= dict.fromkeys("mnk", lambda value: bool(_SHAPE.search(value)))
        return sizes

    def refuse_unread(self) -> None:
        """Refuse unknown keys. A `Record` may keep those that stand for no absent key."""
        for stray, value in self._given.items():
            if stray in self._known:
                continue
            if not self._is_record:
                require_choice("key", stray, sorted(self._known))
            absent = filter(self._took_a_default, self._known)
            if meant := [key for key in absent if could_mean(stray, value, key, self._known[key])]:
                raise TiletuneError(
                    f"the unknown key {stray[:80]!r} may stand for {' or '.join(meant[:4])}, which "
                    f"the line leaves to a default; rename it, or give that key too"
                )

    def _took_a_default(self, key: str) -> bool:
        """Whether neither the key is given, nor others that say the same."""
        stem, _, side = key.rpartition("_")
        same = {"dtype": "dtype_a", "arch": "arch_tag", "arch_tag": "arch", "family": "api"}
        whole = stem if side in ("m", "n", "k") else same.get(key, key)
        sides = all(f"{key}_{letter}" in self for letter in "mnk")
        return not (key in self or whole in self or sides)
