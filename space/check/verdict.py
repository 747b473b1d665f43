"""Whether the configuration that a user's keys describe is legal, and what to change if not."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tiletune.space.check.fixes import POWERS, Move, choices, nearest_legal, numbers
from tiletune.space.config import Config, Value
from tiletune.space.families import named_family
from tiletune.space.families.cutlass2x import moves as moves_2x
from tiletune.space.families.cutlass2x.parsing import parse_written
from tiletune.space.families.cutlass2x.rules import WRITTEN_RULES
from tiletune.space.families.cutlass3x import moves as moves_3x
from tiletune.space.families.cutlass3x import parsing as parsing_3x
from tiletune.space.families.cutlass3x import rules as rules_3x
from tiletune.space.keys import Keys, spell_extents
from tiletune.space.rules import Reason, Rule, broken_rules
from tiletune.space.target import Target


@dataclass(frozen=True)
class Verdict:
    """The answer about one configuration.

    Attributes:
        fix: The keys to change, or None if it is legal or nothing near it is.
        note: Something to know about it if it is legal, or else about the fixed one.
    """

    config: Config
    reasons: list[Reason]
    fix: dict[str, Value] | None = None
    note: str | None = None

    @property
    def legal(self) -> bool:
        return not self.reasons


@dataclass(frozen=True)
class _Checker:
    parse: Callable[[Mapping[str, object], bool], tuple[Any, Target]]
    rules: Sequence[Rule]
    moves: Callable[[Any, Target], Iterator[Move]]
    note: Callable[[Any, Target], str | None] = lambda config, target: None


_CUTLASS = {
    "cutlass2x": _Checker(
        lambda keys, lenient: parse_written(Keys(keys, lenient)),
        WRITTEN_RULES,
        moves_2x.moves,
        moves_2x.gpu_note,
    ),
    "cutlass3x": _Checker(
        lambda keys, lenient: parsing_3x.parse_written(Keys(keys, lenient)),
        rules_3x.WRITTEN_RULES,
        moves_3x.moves,
    ),
}


def check_keys(keys: Mapping[str, object], ignore_unknown: bool = False) -> Verdict:
    """Hold a configuration against every rule of its family, which `family` or `api` names.

    Raises:
        TiletuneError: A key or a value cannot be read.
    """
    checker = _find_checker(keys)
    config, target = checker.parse(keys, ignore_unknown)
    reasons = broken_rules(checker.rules, config, target)
    if not reasons:
        return Verdict(config, reasons, note=checker.note(config, target))
    fixed = nearest_legal(config, target, checker.rules, checker.moves(config, target))
    if fixed is None:
        return Verdict(config, reasons)

    # A key that was left out may default to something else once another has changed.
    fix: dict[str, Value] = {}
    latest = config
    while (wider := fix | _spell_changes(latest, fixed, keys)) != fix:
        fix = wider
        latest = checker.parse({**keys, **fix}, True)[0]
    return Verdict(config, reasons, fix, checker.note(fixed, target))


def _find_checker(keys: Mapping[str, object]) -> _Checker:
    family = named_family(keys)
    if family.name in _CUTLASS:
        return _CUTLASS[family.name]
    known = {"arch", "tile", *family.config_type.names("given", "axis", "launch")}

    def parse(given: Mapping[str, object], lenient: bool) -> tuple[Config, Target]:
        return family.parse({k: v for k, v in given.items() if k in known or not lenient})

    return _Checker(parse, [rule for rule in family.rules if not rule.needs_problem], _axis_moves)


def _axis_moves(config: Config, target: Target) -> Iterator[Move]:
    """For a family that says nothing of its moves: any axis, to any usual value."""
    for key, value in config.values("axis").items():
        if isinstance(value, bool):
            yield from choices(config, key, [not value], 1.2)
        elif isinstance(value, int):
            yield from numbers(config, key, POWERS)


def _spell_changes(old: Config, new: Config, given: Mapping[str, object]) -> dict[str, Value]:
    """The fields that differ, as keys that override those which the user gave."""
    before, after = old.values(), new.values()
    changes: dict[str, Value] = {}
    for key, value in after.items():
        if value == before[key]:
            continue
        stem = key[:-2]
        if given.get(key) is not None:
            changes[key] = value
        elif all(f"{stem}_{side}" in after for side in "mnk"):
            changes[stem] = spell_extents(getattr(new, f"{stem}_{side}") for side in "mnk")
        else:
            changes[{"arch_tag": "arch", "written_operator": "operator"}.get(key, key)] = value
    return changes
