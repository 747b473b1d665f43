"""What differs between a study and the run that would resume it."""

from collections.abc import Mapping, Sequence

from tiletune.space.enumeration import Space

MOST_SHOWN = 6


def describe_spaces(spaces: Sequence[Space]) -> dict[str, str]:
    """The families, their axes and the user's rules. No order matters."""
    described = {"the family": ", ".join(sorted(space.family.name for space in spaces))}
    for space in spaces:
        family = space.family.name
        for axis, values in space.axes.items():
            ordered = sorted(values, key=lambda value: (len(str(value)), str(value)))
            described[f"{family}'s {axis}"] = str(ordered)
        described[f"the list of constraints on {family}"] = str(
            sorted(rule.name for rule in space.user_rules)
        )
    return described


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Each value that changed, in words; nothing if none did. What one side lacks follows."""
    changed = [key for key in new if old.get(key) != new[key]]
    if both := [key for key in changed if key in old]:
        changed = both
    if "device" in changed and "hardware" in changed:
        changed.remove("hardware")
    lines = [f"{key} was {old.get(key, 'unset')} and is {new[key]}" for key in changed]
    return "; ".join(lines[:MOST_SHOWN]) + "; and more" * (len(lines) > MOST_SHOWN)
