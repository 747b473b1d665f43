"""Deciding, for each study in a folder, whether a run can add to it."""

from collections.abc import Callable, Mapping, Sequence

from tiletune.codegen.cache import content_hash
from tiletune.errors import TiletuneError
from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.families import FAMILIES
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware
from tiletune.studies.records import History
from tiletune.studies.storage.environments import differences, other_software
from tiletune.studies.storage.store import Store, Study

__all__ = ["describe_spaces", "differences", "open_studies", "searched_families"]

_FAMILIES_KEY = "the family"


def open_studies(
    store: Store,
    spaces: Mapping[Problem, Sequence[Space]],
    environment: dict[str, str],
    hardware: Hardware,
    kernel_hash: Callable[[Config], str],
    note: Callable[[str], None],
) -> dict[Problem, Study]:
    """The study to search for each problem that is asked for.

    A study that an upgrade has outdated is followed by an empty one, whether it is asked for or
    not, so that the folder's tables come to hold one environment's times again.

    Raises:
        TiletuneError: The user asks for another space than before. Nothing was changed.
    """
    last = {p: s[-1] for p, s in store.generations.items() if s[-1].history.screened}
    hashes: dict[str, str] = {}
    outdated: dict[Problem, str] = {}
    for problem, study in last.items():
        changes = other_software(study.history.environment, environment)
        changes = changes or _changed_kernel(study.history, kernel_hash, hashes)
        if not changes and problem in spaces:
            changes = _changed_space(store, study, spaces[problem])
        if changes:
            outdated[problem] = changes

    for problem in outdated:
        old = last[problem]
        study = store.new_study(old.history.problem, environment, hardware.roofline_us(problem))
        study.update(
            old.history.problem, space=old.header.space, default_space=old.header.default_space
        )
    if outdated:
        note(
            f"The times of {len(outdated):,} of the {len(last):,} problems in {store.folder} are "
            f"out of date: {next(iter(outdated.values()))}. They are kept apart, and their fastest "
            f"kernels are verified and timed again."
        )
    studies = {}
    for problem, legal in spaces.items():
        described = describe_spaces(legal)
        study = store.study(problem, environment, hardware.roofline_us(problem), described)
        study.update(study.history.problem, space=described, default_space=_default_space(legal))
        studies[problem] = study
    return studies


def describe_spaces(spaces: Sequence[Space]) -> dict[str, str]:
    """The families, their axes and the user's rules, in words and in a fixed order."""
    described = {_FAMILIES_KEY: ", ".join(sorted(space.family.name for space in spaces))}
    for space in spaces:
        family = space.family.name
        for axis, values in space.axes.items():
            ordered = sorted(values, key=lambda value: (len(str(value)), str(value)))
            described[f"{family}'s {axis}"] = str(ordered)
        described[f"the list of constraints on {family}"] = str(
            sorted(rule.name for rule in space.user_rules)
        )
    return described


def searched_families(study: Study) -> set[str]:
    """The families that a study's search began with, and not one that it went on to."""
    if named := (study.header.space or {}).get(_FAMILIES_KEY):
        return set(named.split(", "))
    histories = (*study.history.earlier, study.history)  # a replayed study describes no space
    return {trial.kernel.family for each in histories for trial in each.screened[:1]}


def _changed_kernel(
    history: History, kernel_hash: Callable[[Config], str], hashes: dict[str, str]
) -> str:
    """Finds what no version number shows: an edited template or header, or another NVRTC.

    `hashes` gathers today's hash of each kernel by name, since problems share many kernels.
    """
    for kernel in [t.kernel for t in history.screened] + [t.kernel for t in history.gap_trials]:
        if kernel.family not in FAMILIES:  # a user's, which this program has not added
            continue
        if kernel.kernel not in hashes:
            if (config := kernel.known_config) is None:
                return f"the template or the axes of {kernel.family} changed"
            hashes[kernel.kernel] = kernel_hash(config)
        if hashes[kernel.kernel] != kernel.kernel_hash:
            return f"the template, headers or compiler of {kernel.family} changed"
    return ""


def _changed_space(store: Store, study: Study, spaces: Sequence[Space]) -> str:
    """How an upgrade changed the space. A change that can only be the user's is refused.

    An axis that is new changes nothing: the old trials are those at its `absent` value.
    """
    old, new = study.header.space or {}, describe_spaces(spaces)
    changes = differences(old, {key: value for key, value in new.items() if key in old})
    if changes and study.header.default_space == _default_space(spaces):
        raise store.refusal(f"the study of {study.history.problem}", changes)
    return changes


def _default_space(spaces: Sequence[Space]) -> str:
    """A hash of the built-in families' own axes for this problem, which only an upgrade moves."""
    problem, target, axes = spaces[0].problem, spaces[0].target, []
    for name, family in FAMILIES.items():
        if not family.by_request:
            try:
                axes.append((name, dict(family.axes(problem, target))))
            except (TiletuneError, LookupError):  # it has no kernel for such a problem
                axes.append((name, {}))
    return content_hash(repr(axes))[:12]
