"""How large an input may be. docs/inputs.md states these; each is far above real use."""

from tiletune.errors import TiletuneError

FILE_BYTES = 128 << 20
NESTING = 32
ROWS = 1_000_000
PROBLEMS = 10_000
GROUPS = 65_536
LAYERS = 2_048
TITLE_LINES = 1_000


def require_within(count: int, limit: int, what: str, remedy: str = "split the file") -> None:
    """Refuse a count above its limit, naming both the limit and the remedy."""
    if count > limit:
        raise TiletuneError(f"there are more than {limit:,} {what}, which is the limit; {remedy}")
