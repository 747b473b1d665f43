"""Turning stored JSON into checked records. Older formats are migrated here and nowhere else.

A field that a later format adds has a default in its record, which is what older data means.
Every function raises one of `MALFORMED` for data that tiletune cannot have written.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Annotated, Any

import msgspec

from tiletune.codegen.cache import content_hash
from tiletune.errors import TiletuneError
from tiletune.runner.result import Result
from tiletune.space.problem import Problem
from tiletune.studies.records import Final, GapTrial, History, TrialRecord

MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError),
    msgspec.ValidationError,
)

# A study's attributes in Optuna, and the attribute of each trial.
HEADER, FINALS, TARGET_HASHES, GAP_TRIAL = "tiletune", "finals", "target_hashes", "gap trial {}"
RECORD = "record"

_IDENTITY = re.compile(r"\[([0-9a-f]{12})\]( #\d+)?$")
_FORMAT_1_COLUMNS = {"groups", "sizes", "side", "fill", "diag", "scales", "expert_counts"}


@dataclass(frozen=True)
class Header:
    """What a study is of.

    Attributes:
        problem: Its row.
        space: What was searched, in words (`resume.describe_spaces`).
        default_space: A hash of what this tiletune would search if the user narrowed nothing.
        generation: 1 for a problem's first study; one more after each upgrade that outdates it.
    """

    format_version: int
    problem: dict[str, Any]
    environment: dict[str, str]
    roofline_us: Annotated[float, msgspec.Meta(ge=0)]
    space: dict[str, str] | None = None
    default_space: str | None = None
    generation: Annotated[int, msgspec.Meta(ge=1)] = 1


@dataclass(frozen=True)
class _Outcomes:
    finals: list[Final] = field(default_factory=list)
    target_hashes: dict[str, str] = field(default_factory=dict)
    gap_trials: list[GapTrial] = field(default_factory=list)


def study_name(problem: Problem, generation: int) -> str:
    """The study's name in Optuna."""
    name = f"{problem!s:.200} [{_identity(problem.to_row())}]"
    return name if generation == 1 else f"{name} #{generation}"


def decode_header(stored: object) -> Header:
    """The header of a study in a journal or a database."""
    return msgspec.convert(stored, Header)


def decode_trial(stored: object, number: int) -> TrialRecord:
    """The trial that must be the study's `number`th, counted from 0."""
    trial = msgspec.convert(stored, TrialRecord)
    if trial.number != number:
        raise ValueError("a trial is missing or doubled")
    _check_times(trial.result)
    kernel = trial.kernel
    config = json.loads(kernel.config)  # it omits an axis that is at its `absent` value
    if any(config.get(name, value) != value for name, value in kernel.axes.items()):
        raise ValueError("the axes are not the configuration's")
    if config["family"] != kernel.family or not kernel.kernel.startswith(kernel.family):
        raise ValueError("the kernel is not of the configuration's family")
    return trial


def decode_study(
    name: str, attributes: Mapping[str, Any], trials: Sequence[TrialRecord]
) -> History:
    """The history of a study in a journal or a database."""
    header = decode_header(attributes[HEADER])
    if (found := _IDENTITY.search(name)) and found[1] != _identity(header.problem):
        raise ValueError("the problem is not the one that the study is named for")
    gap_trials: list[object] = []
    while (key := GAP_TRIAL.format(len(gap_trials))) in attributes:
        gap_trials.append(attributes[key])
    return _history(header, trials, {**attributes, "gap_trials": gap_trials})


def decode_recorded(stored: Mapping[str, Any], format_version: int) -> History:
    """The history of a study in a recording."""
    trials = [decode_trial(trial, number) for number, trial in enumerate(stored["screened"])]
    history = _history(decode_header({**stored, "format_version": format_version}), trials, stored)
    history.earlier = [decode_recorded(each, format_version) for each in stored.get("earlier", ())]
    history.outdated = bool(stored.get("outdated"))
    return history


def _history(header: Header, trials: Sequence[TrialRecord], stored: Mapping[str, Any]) -> History:
    outcomes = msgspec.convert(stored, _Outcomes)
    if not header.environment.keys() >= {"arch", "device"}:
        raise ValueError("the environment names no target or no GPU")
    for final in outcomes.finals:
        _check_final(final, trials)
    for gap_trial in outcomes.gap_trials:
        _check_times(gap_trial.result)
    try:
        problem = Problem.from_row(header.problem)
    except TiletuneError as error:
        raise ValueError(str(error)) from None
    return History(problem, header.environment, header.roofline_us, list(trials), **vars(outcomes))


def _check_final(final: Final, trials: Sequence[TrialRecord]) -> None:
    comparison, numbers = final.comparison, final.numbers
    if not 0 < len(numbers) == len(set(numbers)) == len(comparison.finalists):
        raise ValueError("a final does not have one result for each finalist")
    if not all(0 <= n < final.after <= len(trials) and trials[n].result.ok for n in numbers):
        raise ValueError("a finalist is no working trial")
    for result in filter(None, (*comparison.finalists, comparison.baseline)):
        _check_times(result)


def _check_times(result: Result) -> None:
    times = (*result.samples_us, result.drift)
    if result.ok and not (result.samples_us and all(0 < each < inf for each in times)):
        raise ValueError("a time is impossible")


def _identity(row: Mapping[str, Any]) -> str:
    """A hash of the problem, which a column added after format 1 enters only if it is not null."""
    labels = {"name": None, "weight": None}
    kept = {
        column: labels.get(column, value)
        for column, value in row.items()
        if value is not None or column in _FORMAT_1_COLUMNS or column in labels
    }
    return content_hash(json.dumps(kept))[:12]
