"""Studies in one of Optuna's storages, and keeping two storages alike."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from tiletune.errors import TiletuneError
from tiletune.studies.records import TrialRecord
from tiletune.studies.storage.decoding import FINALS, HEADER, RECORD


@dataclass
class StoredStudy:
    """A study as Optuna holds it, with the decoded record of each trial."""

    attributes: dict[str, Any] = field(default_factory=dict)
    trials: list[FrozenTrial] = field(default_factory=list)
    records: list[TrialRecord] = field(default_factory=list)


class StudyBackend(ABC):
    """A place that keeps studies by name. Each change is kept whole or not at all.

    Only finished trials are added, so a run that dies leaves none running.
    """

    _storage: BaseStorage
    _ids: dict[str, int]

    @abstractmethod
    def read(self) -> dict[str, StoredStudy]:
        """The studies that are there. It is called once, before any change."""

    @abstractmethod
    def close(self) -> None:
        """Finish all writes, and let go of the file or the connection."""

    def set_attribute(self, study: str, key: str, value: Any) -> None:
        """Set a JSON value. The first attribute creates the study."""
        with self._writing():
            if study not in self._ids:
                name = self._stored_name(study)
                self._ids[study] = self._storage.create_new_study([StudyDirection.MINIMIZE], name)
            self._storage.set_study_user_attr(self._ids[study], key, value)

    def add_trial(self, study: str, trial: FrozenTrial) -> int:
        """Add a finished trial, as `optuna.Study.add_trial` does, and return Optuna's id for it."""
        with self._writing():
            return self._storage.create_new_trial(self._ids[study], template_trial=trial)

    def _stored_name(self, study: str) -> str:
        return study

    @abstractmethod
    def _writing(self) -> AbstractContextManager[None]:
        """Turns a failed write into a `TiletuneError` that says what to do."""


def reconcile(contents: Mapping[StudyBackend, Mapping[str, StoredStudy]]) -> dict[str, StoredStudy]:
    """Bring each backend up to the one that is furthest on, study by study.

    Raises:
        TiletuneError: Two of them hold different trials under one name. Nothing was changed.
    """
    latest: dict[str, StoredStudy] = {}
    for studies in contents.values():
        for name, study in studies.items():
            other = latest.setdefault(name, study)
            pairs = zip(study.trials, other.trials, strict=False)
            if any(_text(a.user_attrs[RECORD]) != _text(b.user_attrs[RECORD]) for a, b in pairs):
                raise TiletuneError(
                    f"the folder and the database hold different trials of {name}; use an empty "
                    f"--out to go on from the database, or no --storage to go on from the folder"
                )
            latest[name] = max(other, study, key=_progress)
    for backend, studies in contents.items():
        for name, study in latest.items():
            copy_study(backend, name, study, studies.get(name, StoredStudy()))
    return latest


def copy_study(backend: StudyBackend, name: str, study: StoredStudy, held: StoredStudy) -> None:
    """Write a study to a backend, which has the part `held` of it already."""
    if held.attributes.get(HEADER) != study.attributes[HEADER]:
        backend.set_attribute(name, HEADER, study.attributes[HEADER])
    for trial in study.trials[len(held.trials) :]:
        backend.add_trial(name, trial)
    for key, value in study.attributes.items():  # last, since finals refer to trials
        if key != HEADER and _text(held.attributes.get(key)) != _text(value):
            backend.set_attribute(name, key, value)


def _text(value: object) -> str:
    """For comparisons in which a NaN equals itself."""
    return json.dumps(value, sort_keys=True)


def _progress(study: StoredStudy) -> tuple[int, int, int]:
    return len(study.trials), len(study.attributes.get(FINALS, ())), len(study.attributes)
