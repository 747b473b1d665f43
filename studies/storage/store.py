"""A run's folder: a study for each problem, and the tables that follow from them."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import filelock
import optuna

from tiletune.codegen.cache import content_hash
from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import FORMAT_VERSION, JOURNAL_FILE
from tiletune.space.problem import Problem
from tiletune.studies.records import History
from tiletune.studies.storage.backend import HEADER, Log, SavedStudy, reconcile
from tiletune.studies.storage.checkpoints import Checkpoints
from tiletune.studies.storage.journal import Journal
from tiletune.studies.storage.resume import differences
from tiletune.studies.storage.study import Study
from tiletune.system.atomic_files import remove_drafts

__all__ = ["Store", "Study", "lock_folder", "read_histories"]


class Store:
    """Holds the folder for one process at a time. Threads may each work on their own study.

    The tables are written now and then, and on closing, whatever ended the run.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._guard, self._closed = threading.RLock(), False
        self._unfinished_changes = 0
        self._checkpoints = Checkpoints(folder, self._snapshot)
        self._studies: dict[Problem, Study] = {}
        with ExitStack() as stack:
            stack.callback(lock_folder(folder).release)
            remove_drafts(folder)
            stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
            optuna.logging.set_verbosity(optuna.logging.ERROR)
            journal = Journal(folder / JOURNAL_FILE)
            stack.callback(journal.close)
            self._logs: list[Log] = [journal]
            self._load(journal.read())
            stack.callback(self._checkpoints.close)
            self._cleanup = stack.pop_all()

    @property
    def histories(self) -> list[History]:
        return [study.history for study in self._studies.values()]

    def mirror(self, database: Log) -> None:
        """Keep the studies there too, and take over those that it has. Call it before `study`."""
        with self._writer() as (journal,):
            self._load(reconcile({database: database.read(), journal: self._saved}))
            self._logs.insert(0, database)

    def require_environment(self, environment: Mapping[str, str]) -> None:
        """Times from two environments must never be ranked together."""
        for history in self.histories:
            if history.screened and (changes := differences(history.environment, environment)):
                raise self.refusal("the study", changes)

    def require_space(self, problem: Problem, space: Mapping[str, str]) -> None:
        """Nor may a winner come from outside the space that is asked for."""
        study = self._studies.get(problem)
        old = study.header.get("space") if study and study.history.screened else None
        if old and (changes := differences(old, space)):
            raise self.refusal(f"the study of {problem}", changes)

    def refusal(self, what: str, changes: str) -> TiletuneError:
        others = "--out and another --storage" if len(self._logs) > 1 else "--out"
        return TiletuneError(
            f"{what} in {self.folder} cannot be resumed here: {changes}. "
            f"Old and new times are never mixed; use another {others}"
        )

    def study(
        self,
        problem: Problem,
        environment: dict[str, str],
        roofline_us: float,
        space: Mapping[str, str] | None = None,
    ) -> Study:
        """The problem's study, which is made anew if it has no trial."""
        header = {
            "format_version": FORMAT_VERSION,
            "problem": problem.to_row(),
            "environment": environment,
            "roofline_us": roofline_us,
            "space": space,
        }
        with self._writer():  # even a run with nothing left to do writes its tables afresh
            study = self._studies.get(problem)
            if study is None or (not study.history.screened and study.header != header):
                study = self._create(problem, header)
        study.relabel(problem)
        return study

    def close(self) -> None:
        """A thread that is still searching gets `CancelledError` at its next change."""
        with self._guard:
            self._closed = True
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _create(self, problem: Problem, header: dict[str, Any]) -> Study:
        identity = content_hash(json.dumps(problem.to_row() | {"name": None, "weight": None}))
        name = f"{problem!s:.200} [{identity[:12]}]"
        with self._writer() as logs:
            for log in logs:
                log.set_attribute(name, HEADER, header)
            self._studies[problem] = Study(name, SavedStudy({HEADER: header}), self._writer)
        return self._studies[problem]

    def _load(self, saved: dict[str, SavedStudy]) -> None:
        self._saved = saved
        for name, each in saved.items():
            study = Study(name, each, self._writer)
            self._studies[study.history.problem] = study

    @contextmanager
    def _writer(self) -> Iterator[Sequence[Log]]:
        with self._guard:
            if self._closed:
                raise CancelledError
            self._checkpoints.before_change()
            self._unfinished_changes += 1
            yield self._logs
            self._unfinished_changes -= 1  # skipped by Ctrl-C or an error

    def _snapshot(self) -> list[History]:
        """Studies without a trial are left out: they may be from another environment."""
        with self._guard:
            if self._unfinished_changes:  # memory may be a step ahead of the journal, or behind
                return _journalled(self.folder)
            return [
                replace(each, finals=list(each.finals), screened=list(each.screened))
                for each in self.histories
                if each.screened
            ]


def read_histories(folder: Path) -> list[History]:
    """The studies that have a trial, as they are now. It takes no lock and writes nothing."""
    if folder.is_dir() and (histories := _journalled(folder)):
        return histories
    raise TiletuneError(
        f"{folder} holds no {JOURNAL_FILE} with a trial; give the --out folder of a run on a GPU"
    )


def _journalled(folder: Path) -> list[History]:
    saved = Journal(folder / JOURNAL_FILE).read()
    return [study.history() for study in saved.values() if study.trials]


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
