"""The studies of a run's folder, in Optuna's `JournalStorage`: one line for each trial."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optuna.distributions import BaseDistribution
from optuna.storages import JournalStorage
from optuna.trial import FrozenTrial

from tiletune.errors import TiletuneError
from tiletune.studies.storage.backend import StoredStudy, StudyBackend
from tiletune.studies.storage.decoding import HEADER, MALFORMED, RECORD, decode_trial
from tiletune.studies.storage.journal_file import JournalFile


class Journal(StudyBackend):
    """A journal file. Reading it takes no lock and changes nothing."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, JournalFile(path)
        self._ids = {}
        self._distributions: dict[BaseDistribution, BaseDistribution] = {}

    def read(self) -> dict[str, StoredStudy]:
        try:
            self._storage = JournalStorage(self._file)
        except (*MALFORMED, AssertionError):  # Optuna asserts that it knows the operation
            raise self._damaged(self._file.line) from None
        studies = {}
        for study in self._storage.get_all_studies():
            try:
                identity = self._ids[study.study_name] = study._study_id
            except TypeError:
                raise self._damaged(None) from None
            stored = StoredStudy(dict(study.user_attrs))
            stored.trials = self._storage.get_all_trials(identity, deepcopy=False)
            for trial in stored.trials:
                self._share_distributions(trial)
                try:
                    stored.records.append(decode_trial(trial.user_attrs[RECORD], trial.number))
                    _check_score(trial, stored)
                except MALFORMED:
                    raise self._damaged(self._line_of(identity, trial)) from None
            if HEADER in stored.attributes:
                studies[study.study_name] = stored
            elif stored.trials:
                raise self._damaged(self._line_of(identity, stored.trials[0]))
        if sum(len(study.trials) for study in studies.values()) != len(self._file.trial_lines):
            raise self._damaged(None)  # Optuna passes over a trial whose study it does not have
        return studies

    def add_trial(self, study: str, trial: FrozenTrial) -> int:
        identity = super().add_trial(study, trial)
        self._share_distributions(self._storage.get_trial(identity))
        return identity

    def close(self) -> None:
        with self._writing():
            self._file.close()

    def _share_distributions(self, trial: FrozenTrial) -> None:
        """Optuna parses them anew for each trial, and they would be most of a study's memory."""
        known = self._distributions
        trial.distributions = {n: known.setdefault(d, d) for n, d in trial.distributions.items()}

    def _line_of(self, study: int, trial: FrozenTrial) -> int | None:
        if not isinstance(trial.user_attrs, dict) or RECORD not in trial.user_attrs:
            return None
        index = self._storage.get_trial_id_from_study_id_trial_number(study, trial.number)
        return next(iter(self._file.trial_lines[index:]), None)

    def _damaged(self, line: int | None) -> TiletuneError:
        if line is None:
            return TiletuneError(
                f"{self._path} is damaged, or is not tiletune's; restore it, or use another --out"
            )
        return TiletuneError(
            f"{self._path} is damaged at line {line}; restore it, cut it off before that line, "
            f"or use another --out"
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TiletuneError(
                f"cannot write to {self._path}: {error.strerror}. Earlier trials are kept; put "
                f"that right, and the same command resumes"
            ) from None


def _check_score(trial: FrozenTrial, study: StoredStudy) -> None:
    """A line holds its score twice, which shows damage in a journal that has no checksums."""
    result = study.records[-1].result
    if trial.value != (result.score_us if result.ok else None):
        raise ValueError("the score is not that of the samples")
