"""A run's folder: one Optuna study for each problem, in one journal."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import filelock
import optuna
from optuna.samplers import BaseSampler
from optuna.trial import TrialState

from tiletune.codegen.cache import content_hash
from tiletune.errors import TiletuneError
from tiletune.runner.result import Result
from tiletune.serving.format import FORMAT_VERSION, JOURNAL_FILE, require_known_format
from tiletune.space.problem import Problem
from tiletune.studies.journal import Journal
from tiletune.studies.records import Final, History, KernelRecord, TrialRecord


class Study:
    """A problem's Optuna study, with its history. Each change is on disk when it returns."""

    def __init__(self, study: optuna.Study, journal: Journal) -> None:
        self._study, self._journal = study, journal
        attributes = study.user_attrs
        header = attributes["tiletune"]
        self.history = History(
            Problem.from_row(header["problem"]),
            header["environment"],
            header["roofline_us"],
            finals=[Final.from_json(final) for final in attributes.get("finals", [])],
            target_hashes=attributes.get("target_hashes", {}),
        )
        for trial in study.get_trials(deepcopy=False):
            record = trial.user_attrs.get("record")
            if record is not None:
                self.history.screened.append(TrialRecord.from_json(record))
            if trial.state is TrialState.RUNNING:  # its write was torn
                self._finish(trial.number, record and self.history.screened[-1].result)

    def ask(self, sampler: BaseSampler) -> optuna.Trial:
        self._study.sampler = sampler
        return self._study.ask()

    def tell(self, trial: optuna.Trial, kernel: KernelRecord, result: Result) -> None:
        record = TrialRecord(trial.number, kernel, result)
        trial.set_user_attr("record", asdict(record))
        self._finish(trial.number, result)
        self._journal.commit()
        self.history.screened.append(record)

    def relabel(self, problem: Problem) -> None:
        """Take the name and the weight that the same problem now has."""
        if problem.to_row() != self.history.problem.to_row():
            self.history.problem = problem
            self._set(
                "tiletune", self._study.user_attrs["tiletune"] | {"problem": problem.to_row()}
            )

    def add_final(self, final: Final) -> None:
        self.history.finals.append(final)
        self._set("finals", [asdict(each) for each in self.history.finals])

    def add_target_hash(self, kernel: str, kernel_hash: str) -> None:
        if self.history.target_hashes.get(kernel) != kernel_hash:
            self.history.target_hashes[kernel] = kernel_hash
            self._set("target_hashes", self.history.target_hashes)

    def _finish(self, number: int, result: Result | None) -> None:
        if result is not None and result.ok:
            self._study.tell(number, result.score_us)
        else:
            self._study.tell(number, state=TrialState.FAIL)

    def _set(self, key: str, value: Any) -> None:
        self._study.set_user_attr(key, value)
        self._journal.commit()


class Store:
    """Holds the folder for one process at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = lock_folder(folder)
        self._verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            self._journal = Journal(folder / JOURNAL_FILE)
            self._storage = optuna.storages.JournalStorage(self._journal)
            self._studies: dict[Problem, Study] = {}
            for stored in self._storage.get_all_studies():
                if "tiletune" in stored.user_attrs:
                    version = stored.user_attrs["tiletune"]["format_version"]
                    require_known_format(version, folder / JOURNAL_FILE)
                    self._add(
                        optuna.load_study(study_name=stored.study_name, storage=self._storage)
                    )
        except BaseException:
            self.close()
            raise

    @property
    def histories(self) -> list[History]:
        return [study.history for study in self._studies.values()]

    def require_environment(self, environment: dict[str, str]) -> None:
        """Times from two environments must never be ranked together."""
        for history in self.histories:
            changes = [
                f"{key} was {history.environment.get(key)} and is {value}"
                for key, value in environment.items()
                if history.environment.get(key) != value
            ]
            if changes:
                raise TiletuneError(
                    f"the study in {self.folder} cannot be resumed here: {'; '.join(changes)}. "
                    f"Its times would not compare with new ones; use another --out"
                )

    def study(self, problem: Problem, environment: dict[str, str], roofline_us: float) -> Study:
        """The problem's study, which is created if it is new."""
        if problem not in self._studies:
            unlabelled = problem.to_row() | {"name": None, "weight": None}
            identity = content_hash(json.dumps(unlabelled))[:8]
            study = optuna.create_study(
                storage=self._storage, study_name=f"{problem} [{identity}]", load_if_exists=True
            )
            header = {
                "format_version": FORMAT_VERSION,
                "problem": problem.to_row(),
                "environment": environment,
                "roofline_us": roofline_us,
            }
            study.set_user_attr("tiletune", header)
            self._add(study)
        self._studies[problem].relabel(problem)
        return self._studies[problem]

    def close(self) -> None:
        optuna.logging.set_verbosity(self._verbosity)
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _add(self, stored: optuna.Study) -> None:
        study = Study(stored, self._journal)
        self._studies[study.history.problem] = study


def lock_folder(folder: Path) -> filelock.BaseFileLock:
    """Create a run's folder and lock it. The kernel frees the lock when its holder dies."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise TiletuneError(
            f"another run is using {folder}; wait for it, or use another --out"
        ) from None
    except OSError as error:
        raise TiletuneError(
            f"cannot write to {folder}: {error.strerror}; use another --out"
        ) from None
    return lock
