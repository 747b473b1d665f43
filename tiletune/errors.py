"""The errors that tiletune raises on purpose."""

from collections.abc import Collection


class TiletuneError(Exception):
    """Bad input, or something missing here. The message names the cause and the remedy."""


def require_choice(key: str, value: object, allowed: Collection[object]) -> None:
    """Refuse a value that is not among those allowed, naming all three."""
    if value not in allowed:
        raise TiletuneError(f"unknown {key} {value!r}; use one of {', '.join(map(str, allowed))}")
