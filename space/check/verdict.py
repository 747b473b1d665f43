"""Whether the configuration that a user's keys describe is legal, and what to change if not."""

from collections.abc import Mapping
from dataclasses import dataclass

from tiletune.space.check.fixes import nearest_legal
from tiletune.space.config import Config, Value
from tiletune.space.families import named_family
from tiletune.space.keys import Record, spell_extents
from tiletune.space.rules import Reason, broken_rules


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


def check_keys(keys: Mapping[str, object], ignore_unknown: bool = False) -> Verdict:
    """Hold a configuration against every rule of its family, which `family` or `api` names.

    Raises:
        TiletuneError: A key or a value cannot be read.
    """
    checker = named_family(keys).checker
    config, target = checker.parse(Record(keys) if ignore_unknown else keys)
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
        latest = checker.parse(Record({**keys, **fix}))[0]
    return Verdict(config, reasons, fix, checker.note(fixed, target))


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
