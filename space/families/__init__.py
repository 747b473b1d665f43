"""The families that tiletune knows, and the choice among them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tiletune.errors import TiletuneError, require_choice
from tiletune.space.config import Config
from tiletune.space.enumeration import Space, enumerate_space
from tiletune.space.families.cutlass2x import Cutlass2x
from tiletune.space.families.cutlass3x import Cutlass3x
from tiletune.space.families.mma import Mma
from tiletune.space.families.moe import Moe
from tiletune.space.families.wgmma import Wgmma
from tiletune.space.family import Axes, Family
from tiletune.space.keys import Keys
from tiletune.space.problem import Problem
from tiletune.space.target import Target
from tiletune.space.user.overrides import ForeignRule, UserSpace

PLAIN_WORD = re.compile(r"[A-Za-z0-9_.+-]{0,64}")

# In order of preference: a problem goes to the first family that has a legal kernel for it.
# One that `leads` on a target moves to the front there.
FAMILIES: dict[str, Family[Any]] = {
    family.name: family for family in (Wgmma(), Moe(), Cutlass3x(), Cutlass2x(), Mma())
}


def find_family(name: str) -> Family[Any]:
    require_choice("family", name, FAMILIES)
    return FAMILIES[name]


def config_from_key(key: str) -> Config:
    """Return the configuration with this canonical identity.

    Raises:
        TiletuneError: It is none. Keys come from files, and their values reach generated code.
    """
    try:
        values = json.loads(key)
        if (family := values.pop("family")) not in FAMILIES:
            raise TiletuneError(
                f"unknown family {family!r:.80}; if it is your own, do this from Python, after "
                f"tiletune.add_family"
            )
        config: Config = FAMILIES[family].config_type(**values)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise TiletuneError(
            f"{key!r:.200} is no configuration of this version of tiletune; tune the problem again"
        ) from None
    for name, value in values.items():
        word = isinstance(value, str) and PLAIN_WORD.fullmatch(value)
        if not (word or value is None or isinstance(value, int)):
            raise TiletuneError(
                f"a configuration has {value!r:.80} for {name}, and not a whole number or a plain "
                f"word; the file that holds it is damaged, so tune the problem again"
            )
    return config


def named_family(keys: Mapping[str, object]) -> Family[Any]:
    """Return the family that a user's keys ask for, by `family`, by `api` or by `problem`."""
    read = Keys(keys)
    default = "cutlass" + read.choice("api", ("2x", "3x"), "2x")
    if "api" not in keys and keys.get("problem") in Moe.kinds:
        default = Moe().name
    return find_family(read.text("family", default))


def parse_config(keys: Mapping[str, object]) -> tuple[Config, Target]:
    """Return the configuration that a user's keys describe, and its target."""
    return named_family(keys).parse(keys)


def legal_spaces(
    problem: Problem,
    target: Target,
    families: Sequence[str] = (),
    narrowed: Axes | None = None,
    user: UserSpace | None = None,
    *,
    leaders_first: bool = True,
) -> list[Space]:
    """Return the spaces to search: those of `families`, or else the first that is not empty.

    A later family that `competes` for the problem is searched beside that one, unless the user's
    rules may read axes that it lacks.

    Args:
        leaders_first: As for `in_preference`.

    Raises:
        TiletuneError: No kernel is legal. The message names the rules that removed them.
    """
    _refuse_missing_variant(families, narrowed or {})
    spaces: list[Space] = []
    foreign = []
    fitting = [] if families else in_preference(target, narrowed, user, leaders_first)
    of_its_kind = [name for name in fitting if problem.kind in FAMILIES[name].kinds]
    for name in families or of_its_kind or fitting:
        family = find_family(name)
        competes = family.competes(problem) and not (user and user.rules)
        if families or competes or not any(space.kernels for space in spaces):
            try:
                spaces.append(enumerate_space(family, problem, target, narrowed, user))
            except ForeignRule as error:  # passed over, as for a space file with another's names
                if families:
                    raise
                foreign.append(f"  {error}")
    if legal := [space for space in spaces if space.kernels]:
        return legal
    lines = [f"no legal kernel for {problem} on {target.arch}. These rules emptied the space:"]
    for space in spaces:
        # Rules on the problem come first: they removed the kernels that other problems can use.
        on_problem = {r.name for r in (*space.family.rules, *space.user_rules) if r.needs_problem}
        removed = space.pruning.counts.most_common()
        for rule, count in sorted(removed, key=lambda each: each[0] not in on_problem):
            example = space.pruning.examples[rule]
            lines.append(f"  {space.family.name} {rule} removed {count:,}: {example}")
    raise TiletuneError("\n".join(lines + foreign))


def _refuse_missing_variant(families: Sequence[str], narrowed: Axes) -> None:
    """Refuse a choice that only other families offer. All have the first, such as tensor cores."""
    for other in FAMILIES.values():
        for axis, values in (item for variant in other.variants[1:] for item in variant.items()):
            asked = values[0] in narrowed.get(axis, ())
            if asked and families and not any(_has_axis(name, axis) for name in families):
                raise TiletuneError(f"{families[0]} has no {axis} {values[0]}; use {other.name}")


def _has_axis(family: str, axis: str) -> bool:
    return axis in find_family(family).config_type.names("axis", "launch")


def in_preference(
    target: Target, narrowed: Axes | None, user: UserSpace | None, leaders_first: bool = True
) -> list[str]:
    """Return `families_for` in the order in which a problem is offered to them on a target.

    Args:
        leaders_first: Whether a family that `leads` there moves to the front. It never does for a
            user's space that may be meant for the family which it would displace.
    """

    def leads(name: str) -> bool:
        family = FAMILIES[name]
        return family.leads(target) and not (user and user.may_mean_another(family))

    names = families_for(narrowed, user)
    return sorted(names, key=leads, reverse=True) if leaders_first else names


def families_for(narrowed: Axes | None, user: UserSpace | None) -> list[str]:
    """Return the names of the families that have every axis which the user asked for."""
    misfits = {}
    for name, family in FAMILIES.items():
        if family.by_request:
            continue
        unknown = [axis for axis in narrowed or () if not _has_axis(name, axis)]
        misfits[name] = f"{name} has no {min(unknown)}" if unknown else user and user.misfit(family)
    if all(misfits.values()):
        raise TiletuneError("no family fits: " + "; ".join(map(str, misfits.values())))
    return [name for name, misfit in misfits.items() if not misfit]
