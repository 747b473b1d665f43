"""A run's folder: the studies of its problems, and the tables that follow from them."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Self

import msgspec
import optuna

from tiletune.errors import TiletuneError
from tiletune.formats.fleet import require_unmerged
from tiletune.formats.run_folder import JOURNAL_FILE, version_for
from tiletune.space.problem import Problem
from tiletune.studies.records import History, keeping_labels
from tiletune.studies.storage.backend import StoredStudy, StudyBackend, reconcile
from tiletune.studies.storage.checkpoints import Checkpoints
from tiletune.studies.storage.decoding import HEADER, Header, study_name
from tiletune.studies.storage.environments import other_gpu, other_software
from tiletune.studies.storage.folder import lock_folder, require_rebuildable_tables
from tiletune.studies.storage.journal import Journal
from tiletune.studies.storage.study import Study, Writer

if TYPE_CHECKING:
    from tiletune.studies.storage.postgres import Database

__all__ = [
    "Store",
    "Study",
    "lock_folder",
    "quiet_optuna",
    "read_histories",
    "read_problems",
    "read_studies",
]

Generations = dict[Problem, list[Study]]
"""Each problem's studies, the oldest first. An upgrade that outdates the last one adds another."""


class Store:
    """Holds the folder for one process at a time. Threads may each work on their own study.

    The tables are written now and then, and on closing, whatever ended the run.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._guard, self._closed = threading.RLock(), False
        self._unfinished_changes = 0
        self._checkpoints = Checkpoints(folder, self._snapshot)
        require_rebuildable_tables(folder)
        with ExitStack() as stack:
            stack.enter_context(lock_folder(folder))
            stack.enter_context(quiet_optuna())
            journal = Journal(folder / JOURNAL_FILE)
            stack.callback(journal.close)
            self._backends: list[StudyBackend] = [journal]
            self._stored = journal.read()
            self.generations = _generations(self._stored, self._writer)
            stack.callback(self._checkpoints.close)
            self._cleanup = stack.pop_all()

    @property
    def histories(self) -> list[History]:
        """The newest times of each problem that has any."""
        return _newest(self.generations)

    def mirror(self, database: "Database") -> None:
        """Keep the studies there too, and take over those that it has. Call it before `study`."""
        with self._writer() as (journal,):
            contents = {database: database.read(self._stored), journal: self._stored}
            self.generations = _generations(reconcile(contents), self._writer)
            self._backends.insert(0, database)

    def require_environment(self, environment: Mapping[str, str]) -> None:
        """Refuse a folder that holds the times of another target or GPU model."""
        for history in self.histories:
            if changes := other_gpu(history.environment, environment):
                raise self.refusal("the study", changes)

    def refusal(self, what: str, changes: str) -> TiletuneError:
        """The error for a run that asks for something else than the folder holds."""
        others = "--out and another --storage" if len(self._backends) > 1 else "--out"
        return TiletuneError(
            f"{what} in {self.folder} cannot be resumed here: {changes}. Run it as before, or use "
            f"another {others}; --warm-start {self.folder} lets a new search learn from this one"
        )

    def study(
        self,
        problem: Problem,
        environment: dict[str, str],
        roofline_us: float,
        space: Mapping[str, str] | None = None,
    ) -> Study:
        """The problem's study to go on with. It holds no time from other software than this."""
        with self._writer():  # even a run with nothing left to do writes its tables afresh
            last = next(reversed(self.generations.get(problem, [])), None)
            if (
                last is None
                or not last.history.screened
                or other_software(last.history.environment, environment)
            ):
                return self.new_study(problem, environment, roofline_us, space)
            last.update(keeping_labels(problem, last.history.problem))
            return last

    def new_study(
        self,
        problem: Problem,
        environment: dict[str, str],
        roofline_us: float,
        space: Mapping[str, str] | None = None,
    ) -> Study:
        """An empty study of the problem. Any trials so far become its `history.earlier`."""
        with self._writer() as backends:
            held = self.generations.get(problem, [])
            problem = keeping_labels(problem, held[-1].history.problem) if held else problem
            timed = [study for study in held if study.history.screened]
            generation = timed[-1].header.generation + 1 if timed else 1
            header = Header(
                format_version=version_for([problem], usual=min(generation, 2), newer=3),
                problem=problem.to_row(),
                environment=environment,
                roofline_us=roofline_us,
                space=None if space is None else dict(space),
                generation=generation,
            )
            name, stored = study_name(problem, generation), msgspec.to_builtins(header)
            for backend in backends:
                backend.set_attribute(name, HEADER, stored)
            study = Study(name, StoredStudy({HEADER: stored}), self._writer)
            study.history.earlier = _timed(timed)
            self.generations[problem] = [*timed, study]
        return study

    def close(self) -> None:
        """Write the tables. Another thread's next change raises `CancelledError`."""
        with self._guard:
            self._closed = True
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _writer(self) -> Iterator[Sequence[StudyBackend]]:
        with self._guard:
            if self._closed:
                raise CancelledError
            self._checkpoints.before_change()
            self._unfinished_changes += 1
            yield self._backends
            self._unfinished_changes -= 1  # skipped by Ctrl-C or an error

    def _snapshot(self) -> list[History]:
        with self._guard:
            if self._unfinished_changes:  # memory may be a step ahead of the journal, or behind
                return _newest(_read(self.folder))
            return [
                replace(each, finals=list(each.finals), screened=list(each.screened))
                for each in self.histories
            ]


@contextmanager
def quiet_optuna() -> Iterator[None]:
    """Keep Optuna from logging each study that is created."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def read_histories(folder: Path) -> list[History]:
    """The newest times of each problem in a folder. It takes no lock and writes nothing."""
    require_unmerged(folder)
    if folder.is_dir() and (histories := _newest(_read(folder))):
        return histories
    raise TiletuneError(
        f"{folder} holds no {JOURNAL_FILE} with a trial; give the --out folder of a run on a GPU"
    )


def read_studies(folder: Path) -> dict[Problem, Study]:
    """Each problem's last study, which cannot be changed; none if the folder has no journal."""
    return {problem: studies[-1] for problem, studies in _read(folder).items()}


def read_problems(folder: Path) -> Iterator[tuple[History, dict[str, StoredStudy]]]:
    """Each problem's newest times, and all its studies by name, as the journal has them."""
    stored = Journal(folder / JOURNAL_FILE).read()
    for problem, studies in _generations(stored, _refuse_writes).items():
        for history in _newest({problem: studies}):
            yield history, {study.name: stored[study.name] for study in studies}


def _read(folder: Path) -> Generations:
    return _generations(Journal(folder / JOURNAL_FILE).read(), _refuse_writes)


def _refuse_writes() -> NoReturn:
    raise RuntimeError("this study was opened only to be read")


def _generations(stored: Mapping[str, StoredStudy], writer: Writer) -> Generations:
    found: Generations = {}
    for name, each in stored.items():
        study = Study(name, each, writer)
        found.setdefault(study.history.problem, []).append(study)
    for studies in found.values():
        studies.sort(key=lambda study: study.header.generation)
        studies[-1].history.earlier = _timed(studies[:-1])
    return found


def _timed(studies: Sequence[Study]) -> list[History]:
    return [replace(study.history, earlier=[]) for study in studies if study.history.screened]


def _newest(generations: Generations) -> list[History]:
    """A problem whose new study has no trial yet keeps its old times, marked as outdated."""
    found = []
    for *_, last in generations.values():
        history = last.history
        if history.screened:
            found.append(history)
        elif history.earlier:
            *earlier, old = history.earlier
            found.append(replace(old, problem=history.problem, earlier=earlier, outdated=True))
    return found
