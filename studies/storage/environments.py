"""Comparing the environment that a study was timed in with the present one."""

from collections.abc import Mapping

MOST_SHOWN = 6
GPU_KEYS = ("arch", "device", "capability", "sms")

# Kernels' own hashes show a change of template exactly, and a GPU's measured rates vary a little.
_UNCOMPARED = ("templates", "hardware")


def other_gpu(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """In words, how the target or the GPU model differs. Such studies never share a folder."""
    both = {key: new[key] for key in GPU_KEYS if key in old and key in new}
    replays = [{"replayed": each.get("replayed", "unset")} for each in (old, new)]
    return differences(old, both) or differences(*replays)


def other_software(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """In words, how the driver, the compilers or the libraries differ."""
    return differences(old, {k: v for k, v in new.items() if k in old and k not in _UNCOMPARED})


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Each value that changed, in words; nothing if none did.

    A key that is new is named only if nothing else changed, since it follows from what did.
    """
    changed = [key for key in new if old.get(key) != new[key]]
    if both := [key for key in changed if key in old]:
        changed = both
    lines = [f"{key} was {old.get(key, 'unset')} and is {new[key]}" for key in changed]
    return "; ".join(lines[:MOST_SHOWN]) + "; and more" * (len(lines) > MOST_SHOWN)
