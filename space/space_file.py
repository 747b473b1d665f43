"""Reading `--space FILE.toml`."""

import tomllib
from pathlib import Path
from typing import Any

from tiletune.errors import TiletuneError, require_choice
from tiletune.space.families import FAMILIES, find_family
from tiletune.space.family import Axes, Family
from tiletune.space.user.constraints import parse_constraint
from tiletune.space.user.overrides import UserSpace, readable_names

LARGEST_BYTES = 1 << 16
MOST_VALUES = 64  # of one axis
MOST_CONSTRAINTS = 64


def read_space(path: Path | str) -> UserSpace:
    """The space in a TOML file.

    Raises:
        TiletuneError: The file cannot be read, or fits no family.
    """
    try:
        with Path(path).open("rb") as file:
            data = file.read(LARGEST_BYTES + 1)
        if len(data) > LARGEST_BYTES:
            raise TiletuneError(f"it has over {LARGEST_BYTES:,} bytes; is it the right file?")
        return parse_space(data.decode("utf-8-sig"))
    except OSError as error:
        raise TiletuneError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise TiletuneError(f"{path} is not UTF-8 text; give a TOML file") from None
    except TiletuneError as error:
        raise TiletuneError(f"{path}: {error}") from None


def parse_space(text: str) -> UserSpace:
    """The space in the text of such a file."""
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise TiletuneError(f"the TOML is malformed: {error}") from None
    except RecursionError:
        raise TiletuneError("the TOML is nested too deeply; an axis is one flat list") from None
    for key in document:
        require_choice("key", key, ("family", "constraints", "axes", "extend"))
    name = str(document["family"]) if "family" in document else None
    families = list(FAMILIES.values()) if name is None else [find_family(name)]

    texts = document.get("constraints", [])
    if not isinstance(texts, list) or not all(isinstance(each, str) for each in texts):
        raise TiletuneError('constraints must be a list of strings, such as ["stages >= 3"]')
    if len(texts) > MOST_CONSTRAINTS:
        raise TiletuneError(f"there are {len(texts)} constraints; use {MOST_CONSTRAINTS} at most")
    kinds = {key: kind for family in families for key, kind in readable_names(family).items()}
    space = UserSpace(
        name,
        _axes(document, "axes", families),
        _axes(document, "extend", families),
        tuple(parse_constraint(each, kinds) for each in texts),
    )
    if "op_class" in space.extra or len(space.axes.get("op_class", ())) > 1:
        raise TiletuneError("op_class takes one value, under [axes]: each class has its own axes")
    misfits = [space.misfit(family) for family in families]
    if all(misfits):
        raise TiletuneError("\n".join(dict.fromkeys(map(str, misfits))))
    return space


def _axes(document: dict[str, Any], section: str, families: list[Family[Any]]) -> Axes:
    table = document.get(section, {})
    if not isinstance(table, dict):
        raise TiletuneError(f"{section} must be a table: [{section}], then tile_m = [64, 128]")
    known = {name: None for f in families for name in f.config_type.names("axis", "launch")}
    axes = {}
    for name, given in table.items():
        if name in ("constraints", "family"):
            raise TiletuneError(f"{name} is inside [{section}]; move it above the first table")
        require_choice("axis", name, known)
        values = given if isinstance(given, list) else [given]
        if not 1 <= len(values) <= MOST_VALUES:
            raise TiletuneError(f"{name} has {len(values)} values; give 1 to {MOST_VALUES}")
        if not all(isinstance(value, int | str) for value in values):
            raise TiletuneError(f"{name} must list whole numbers, quoted words, or true and false")
        axes[name] = tuple(values)
    return axes
