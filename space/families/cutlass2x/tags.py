"""CUTLASS's ArchTags, which choose a specialisation and need not name the GPU."""

from dataclasses import dataclass, replace

from tiletune.space.target import TARGETS, Target, find_target

# SIMT kernels are often written with a tag older than any target. They get the oldest's limits.
TAGS = {arch: replace(TARGETS["sm70"], arch=arch) for arch in ("sm50", "sm60", "sm61")} | TARGETS


@dataclass(frozen=True)
class TagOnly(Target):
    """An architecture that is named only as an ArchTag. It limits memory, not instructions."""


def find_tag(name: str) -> Target:
    return TAGS.get(name.lower().replace("_", "")) or find_target(name)
