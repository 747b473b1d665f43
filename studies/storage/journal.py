"""The study's file: Optuna's journal format, with one writer and one line for each trial.

Optuna's own file backend takes a lock file and syncs for each parameter, and a killed process
leaves that lock and a running trial behind. The caller holds the folder's lock instead.
"""

import json
import os
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from optuna.study import StudyDirection

from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import require_known_format
from tiletune.studies.storage.backend import HEADER, MALFORMED, SavedStudy, SavedTrial

LONGEST_LINE_BYTES = 64 << 20

_CREATE_STUDY, _SET_STUDY_ATTRIBUTE, _CREATE_TRIAL = 0, 2, 4  # Optuna's operation codes


class Journal:
    """A line is in the file when a call returns, and on the disk one sync later.

    The sync runs beside the next trial: it can take longer than a trial does.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._ids: dict[str, int] = {}
        self._size = 0
        self._file: int | None = None
        self._unsynced, self._closing = threading.Event(), False
        self._syncer = threading.Thread(target=self._sync, daemon=True)
        self._failure: OSError | None = None

    def read(self) -> dict[str, SavedStudy]:
        if not self._path.exists():
            return {}
        studies: list[SavedStudy] = []
        with self._path.open("rb") as file:
            lines = iter(lambda: file.readline(LONGEST_LINE_BYTES), b"")
            for number, line in enumerate(lines, start=1):
                if not line.endswith(b"\n") and len(line) < LONGEST_LINE_BYTES:
                    break  # torn, so it was never finished
                try:
                    self._apply(json.loads(line), studies)
                except MALFORMED:
                    raise TiletuneError(
                        f"{self._path} is damaged at line {number}; restore it, cut it off before "
                        f"that line, or use another --out"
                    ) from None
                self._size += len(line)
        named = zip(self._ids, studies, strict=True)
        return {name: study for name, study in named if HEADER in study.attributes}

    def set_attribute(self, study: str, key: str, value: Any) -> None:
        if study not in self._ids:
            self._write(_CREATE_STUDY, study_name=study, directions=[StudyDirection.MINIMIZE])
            self._ids[study] = len(self._ids)
        self._write(_SET_STUDY_ATTRIBUTE, study_id=self._ids[study], user_attr={key: value})

    def add_trial(self, study: str, trial: SavedTrial) -> None:
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        self._write(
            _CREATE_TRIAL,
            study_id=self._ids[study],
            datetime_start=now,
            datetime_complete=now,
            state=trial.state,
            value=trial.value,
            params=trial.params,
            distributions=trial.distributions,
            user_attrs={"record": trial.record},
        )

    def close(self) -> None:
        if self._file is not None:
            self._closing = True
            self._unsynced.set()
            if self._syncer.is_alive():  # Ctrl-C can come before it starts
                self._syncer.join()
            os.close(self._file)
            self._file = None
            if self._failure:
                raise self._unwritable(self._failure)

    def _apply(self, entry: dict[str, Any], studies: list[SavedStudy]) -> None:
        """Other operations are the notes that Optuna's tools add."""
        operation = entry["op_code"]
        if operation == _CREATE_STUDY and entry["study_name"] not in self._ids:
            self._ids[entry["study_name"]] = len(studies)
            studies.append(SavedStudy())
        elif operation == _SET_STUDY_ATTRIBUTE:
            if HEADER in (given := entry["user_attr"]):
                require_known_format(given[HEADER]["format_version"], self._path)
            studies[entry["study_id"]].attributes.update(given)
        elif operation == _CREATE_TRIAL:
            record = entry["user_attrs"]["record"]
            studies[entry["study_id"]].add(record, entry["params"], entry["distributions"])

    def _write(self, operation: int, **fields: Any) -> None:
        entry = {"op_code": operation, "worker_id": "tiletune", **fields}
        data = left = json.dumps(entry, separators=(",", ":"), default=vars).encode() + b"\n"
        try:
            if self._failure:
                raise self._failure
            if self._file is None:
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
                self._syncer.start()
            if os.fstat(self._file).st_size != self._size:  # a torn line
                os.ftruncate(self._file, self._size)
            while left:
                left = left[os.pwrite(self._file, left, self._size + len(data) - len(left)) :]
        except OSError as error:
            raise self._unwritable(error) from None
        self._size += len(data)
        self._unsynced.set()

    def _sync(self) -> None:
        assert self._file is not None
        with suppress(OSError):  # not every file system syncs folders
            folder = os.open(self._path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        last = False
        while not last and self._unsynced.wait():
            self._unsynced.clear()
            last = self._closing
            try:
                os.fsync(self._file)
            except OSError as error:
                self._failure = error

    def _unwritable(self, error: OSError) -> TiletuneError:
        return TiletuneError(
            f"cannot write to {self._path}: {error.strerror}. Earlier trials are kept; put that "
            f"right, and the same command resumes"
        )
