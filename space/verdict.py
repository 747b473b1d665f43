"""Decides whether a user's configuration is legal, and what to change if not."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tiletune.errors import TiletuneError
from tiletune.space.check.assertions import explain
from tiletune.space.check.fixes import nearest_legal
from tiletune.space.check.reading import KERNEL, Reading
from tiletune.space.config import Config, Value
from tiletune.space.families import named_family
from tiletune.space.keys import Record, spell_extents
from tiletune.space.rules import Reason, broken_rules

_FIELD_FORMS = ("{}", "{}_m", "{}_n", "{}_k", "written_{}")  # the fields that a key sets


@dataclass(frozen=True)
class Verdict:
    """The answer about one configuration.

    Attributes:
        fix: The keys to change, or None if it is legal or nothing near it is.
        note: Something to know about it if it is legal, or else about the fixed one.
        unread: Why parts of a pasted kernel were not understood. It is then never legal.
    """

    config: Config | None
    reasons: list[Reason]
    fix: dict[str, Value] | None = None
    note: str | None = None
    unread: list[str] = field(default_factory=list)

    @property
    def legal(self) -> bool:
        return not self.reasons and not self.unread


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


def check_reading(reading: Reading, overrides: Mapping[str, object]) -> Verdict:
    """Judge a pasted kernel. `overrides` replace its keys, and supply those that were not read."""
    keys = {**reading.keys, **overrides}
    unread = {key: why for key, why in reading.unread.items() if key not in overrides}
    if KERNEL in unread:
        return Verdict(None, [], unread=[*dict.fromkeys(unread.values())])
    try:
        if unread:
            reasons = reading.faults + _judge_without(keys, unread)
            return Verdict(None, reasons, unread=[*dict.fromkeys(unread.values())])
        verdict = check_keys(keys)
    except TiletuneError as error:  # such as a tile of 0 rows
        named_family(keys).checker.parse({"api": keys.get("api"), **overrides})
        return Verdict(None, [], unread=[str(error)])
    if [reason.rule for reason in verdict.reasons] == ["fits_shared_memory"] and "api" not in keys:
        tag = f"arch_tag={keys.get('arch_tag', keys['arch'])}"
        reading.notes.append(f"for a GPU with more memory than its tag, add {tag} and arch=GPU")
    return Verdict(None, reading.faults + verdict.reasons) if reading.faults else verdict


def weigh_error(verdicts: list[Verdict], error: str) -> list[Verdict]:
    """Account for a compiler's error inside CUTLASS, if no verdict explains it."""
    if all(verdict.legal for verdict in verdicts):
        doubt = f"no rule explains the compiler's {error}"
        return [replace(verdict, unread=[doubt]) for verdict in verdicts]
    if len(verdicts) == 1 and not verdicts[0].reasons and (reason := explain(error)):
        return [replace(verdicts[0], reasons=[reason])]
    return verdicts


def _judge_without(keys: Mapping[str, object], unread: Collection[str]) -> list[Reason]:
    """Return the broken rules among those that read none of the `unread` keys."""
    if "op_class" in unread:
        return []
    checker = named_family(keys).checker
    whole, target = checker.parse(keys)
    hidden = {form.format(key) for key in unread for form in _FIELD_FORMS}
    hidden |= {"math"} if "operator" in unread else set()
    if "arch" in unread:
        hidden, target = {*hidden, "arch_tag"}, object.__new__(type(target))
    config = object.__new__(type(whole))
    vars(config).update({k: v for k, v in whole.values().items() if k not in hidden})
    reasons = []
    for rule in checker.rules:
        with suppress(AttributeError):
            reasons += broken_rules([rule], config, target)
    return reasons


def _spell_changes(old: Config, new: Config, given: Mapping[str, object]) -> dict[str, Value]:
    """Return the fields that differ, as keys that override those which the user gave."""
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
            changes["arch" if key == "arch_tag" else key.removeprefix("written_")] = value
    return changes
