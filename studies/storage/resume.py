"""What differs between a study and the run that would resume it."""

from collections.abc import Mapping, Sequence

from tiletune.runner.evaluator import Builds
from tiletune.space.enumeration import Space
from tiletune.space.families import config_from_key
from tiletune.studies.records import History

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


def changed_kernel(histories: Sequence[History], builder: Builds, capability: int) -> str:
    """Finds what no version number shows: an edited header, or a user's own template."""
    samples = {
        (history.problem.kind, history.problem.dtype, trial.kernel.family): trial.kernel
        for history in histories
        for trial in history.screened
    }
    for kernel in samples.values():
        if builder.kernel_hash(config_from_key(kernel.config), capability) != kernel.kernel_hash:
            return f"the template, headers or compiler of {kernel.family} changed"
    return ""


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Each value that changed, in words; nothing if none did.

    A key that is new is named only if nothing else changed, since it follows from what did.
    """
    changed = [key for key in new if old.get(key) != new[key]]
    if both := [key for key in changed if key in old]:
        changed = both
    if "device" in changed and "hardware" in changed:
        changed.remove("hardware")
    lines = [f"{key} was {old.get(key, 'unset')} and is {new[key]}" for key in changed]
    return "; ".join(lines[:MOST_SHOWN]) + "; and more" * (len(lines) > MOST_SHOWN)
