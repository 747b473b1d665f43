"""Studies as they are kept, in a file or in a database."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Protocol

from optuna.trial import TrialState

from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import JOURNAL_FILE
from tiletune.runner.result import Result
from tiletune.space.problem import Problem
from tiletune.studies.records import Final, History, TrialRecord
from tiletune.studies.storage.conformity import conforms

HEADER = "tiletune"  # the attribute that marks a study as ours
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


@dataclass(frozen=True)
class SavedTrial:
    """A finished trial. Its parameters and their distributions are in Optuna's stored forms."""

    record: TrialRecord
    params: Mapping[str, float]
    distributions: Mapping[str, str]

    @property
    def state(self) -> TrialState:
        return TrialState.COMPLETE if self.record.result.ok else TrialState.FAIL

    @property
    def value(self) -> float | None:
        return self.record.result.score_us if self.record.result.ok else None


@dataclass
class SavedStudy:
    attributes: dict[str, Any] = field(default_factory=dict)
    trials: list[SavedTrial] = field(default_factory=list)

    def history(self) -> History:
        header = self.attributes[HEADER]
        try:
            history = History(
                Problem.from_row(header["problem"]),
                {"arch": header["environment"]["arch"], **header["environment"]},
                float(header["roofline_us"]),
                [trial.record for trial in self.trials],
                [Final.from_json(final) for final in self.attributes.get("finals", [])],
                dict(self.attributes.get("target_hashes", {})),
            )
            _vet(history)
        except (*MALFORMED, TiletuneError) as error:
            raise TiletuneError(
                f"a study is damaged ({error!r:.200}); restore {JOURNAL_FILE}, or use another --out"
            ) from None
        return history

    def add(self, record: Any, params: Mapping[str, float], ranges: Mapping[str, str]) -> None:
        """A trial as it was read. Raises one of `MALFORMED` if it is."""
        trial = TrialRecord.from_json(record)
        if trial.number != len(self.trials):
            raise ValueError("a trial is missing or doubled")
        if not (conforms(trial) and _is_timed(trial.result)):
            raise ValueError("a value is impossible")
        config = json.loads(trial.kernel.config)
        if any(config.get(name, value) != value for name, value in trial.kernel.axes.items()):
            raise ValueError("the axes are not the configuration's")
        self.append(SavedTrial(trial, dict(params), dict(ranges)))

    def append(self, trial: SavedTrial) -> None:
        if self.trials and (shared := self.trials[-1].distributions) == trial.distributions:
            trial = SavedTrial(trial.record, trial.params, shared)  # most of a trial's memory
        self.trials.append(trial)


class Log(Protocol):
    """A place that keeps studies by name. A change is kept whole or not at all."""

    def read(self) -> dict[str, SavedStudy]:
        """Called once, before any change."""

    def set_attribute(self, study: str, key: str, value: Any) -> None:
        """The first attribute creates the study."""

    def add_trial(self, study: str, trial: SavedTrial) -> None: ...

    def close(self) -> None: ...


def reconcile(contents: Mapping[Log, Mapping[str, SavedStudy]]) -> dict[str, SavedStudy]:
    """Bring each log up to the one that is furthest on, study by study.

    Raises:
        TiletuneError: Two of them hold different trials under one name. Nothing was changed.
    """
    latest: dict[str, SavedStudy] = {}
    for studies in contents.values():
        for name, study in studies.items():
            other = latest.setdefault(name, study)
            if any(a.record != b.record for a, b in zip(study.trials, other.trials, strict=False)):
                raise TiletuneError(
                    f"the folder and the database hold different trials of {name}; use an empty "
                    f"--out to go on from the database, or no --storage to go on from the folder"
                )
            latest[name] = max(other, study, key=_advance)
    for log, studies in contents.items():
        for name, study in latest.items():
            behind = studies.get(name, SavedStudy())
            if not behind.attributes:
                log.set_attribute(name, HEADER, study.attributes[HEADER])
            for trial in study.trials[len(behind.trials) :]:
                log.add_trial(name, trial)
            for key, value in study.attributes.items():  # last, since finals refer to trials
                if behind.attributes.get(key) != value:
                    log.set_attribute(name, key, value)
    return latest


def _vet(history: History) -> None:
    """The trials were vetted as they were read."""
    if not conforms(replace(history, screened=[])) or "device" not in history.environment:
        raise ValueError("a value is impossible")
    for final in history.finals:
        results = final.comparison.finalists
        for number, _ in zip(final.numbers, results, strict=True):
            if not 0 <= number < len(history.screened):
                raise ValueError("a finalist is no trial")
        baseline = final.comparison.baseline
        if not all(map(_is_timed, results)) or (baseline and not _is_timed(baseline)):
            raise ValueError("a time is impossible")


def _is_timed(result: Result) -> bool:
    """Or else it failed."""
    samples = result.samples_us
    return not result.ok or (bool(samples) and all(0 < x < inf for x in (*samples, result.drift)))


def _advance(study: SavedStudy) -> tuple[int, int]:
    return len(study.trials), len(study.attributes.get("finals", ()))
