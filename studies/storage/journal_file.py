"""The file behind Optuna's `JournalStorage`, for one writer that may be killed at any moment.

Optuna's own file backend takes a lock file, which a killed process leaves behind, waits for a
sync on every write, and appends after a torn line. Here the caller holds the folder's lock.
"""

import json
import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from tiletune.formats.run_folder import STUDY_FORMAT, require_known_format
from tiletune.studies.storage.decoding import HEADER, RECORD

LONGEST_LINE_BYTES = 64 << 20

_LINE_START = b'{"op_code":'
_CHECKSUM = "crc32"  # of a line that holds times. Release 0.1 wrote none, and Optuna ignores it


class JournalFile(BaseJournalBackend):
    """A line is in the file when `append_logs` returns, and on the disk one sync later.

    The sync runs beside the next trial, since it can take longer than a trial does.

    Attributes:
        line: The number of the last line that was read.
        trial_lines: The number of each trial's line, by Optuna's id of the trial.
    """

    def __init__(self, path: Path) -> None:
        self.line = 0
        self.trial_lines: list[int] = []
        self._path = path
        self._unread: Iterator[dict[str, Any]] = self._read_file()
        self._size = 0
        self._file: int | None = None
        self._unsynced, self._closing = threading.Event(), False
        self._syncer = threading.Thread(target=self._sync, daemon=True)
        self._failure: OSError | None = None

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        """The file's entries at first, and later those just appended: nobody else writes."""
        return self._unread

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        """Write the entries, over a torn line if the file ends in one."""
        data = left = b"".join(map(_encode, logs))
        if self._failure:
            raise self._failure
        if self._file is None:
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            self._syncer.start()
        if os.fstat(self._file).st_size != self._size:
            os.ftruncate(self._file, self._size)
        while left:
            left = left[os.pwrite(self._file, left, self._size + len(data) - len(left)) :]
        self._size += len(data)
        self._unsynced.set()
        self._unread = iter(logs)

    def close(self) -> None:
        """Wait for the last sync. Raises `OSError` if any failed."""
        if self._file is not None:
            self._closing = True
            self._unsynced.set()
            if self._syncer.is_alive():  # Ctrl-C can come before it starts
                self._syncer.join()
            os.close(self._file)
            self._file = None
            if self._failure:
                raise self._failure

    def _read_file(self) -> Iterator[dict[str, Any]]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            while line := file.readline(LONGEST_LINE_BYTES):
                self.line += 1
                if self._is_torn(line):
                    return
                entry = self._decode(line)
                if RECORD in entry.get("user_attrs", ()):
                    self.trial_lines.append(self.line)
                self._size += len(line)
                yield entry

    def _is_torn(self, line: bytes) -> bool:
        """Whether a write of ours was cut short here. A user's one-line file is not that."""
        if line.endswith(b"\n") or len(line) == LONGEST_LINE_BYTES:
            return False
        return self.line > 1 or _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)])

    def _decode(self, line: bytes) -> dict[str, Any]:
        entry: dict[str, Any] = json.loads(line)
        if HEADER in (attribute := entry.get("user_attr", ())):
            require_known_format(attribute[HEADER]["format_version"], self._path, STUDY_FORMAT)
        if _CHECKSUM in entry and entry.pop(_CHECKSUM) != zlib.crc32(_compact(entry)):
            raise ValueError("the line does not have its checksum")
        return entry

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


def _encode(entry: dict[str, Any]) -> bytes:
    text = _compact(entry)
    if "study_id" in entry and HEADER not in entry.get("user_attr", ()):
        text = text[:-1] + f',"{_CHECKSUM}":{zlib.crc32(text)}}}'.encode()
    return text + b"\n"


def _compact(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode()
