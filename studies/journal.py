"""The study's file: Optuna's journal format, with one writer."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from tiletune.errors import TiletuneError


class Journal(BaseJournalBackend):
    """Keeps entries in memory until `commit`, so that a trial costs one write and one fsync.

    Optuna's own file backend takes a lock file and syncs for each parameter, and a killed
    process leaves that lock behind. The caller holds the folder's lock instead.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        data = path.read_bytes() if path.exists() else b""
        self._size = data.rfind(b"\n") + 1  # a torn last line was never committed
        self._entries: list[dict[str, Any]] = []
        for number, line in enumerate(data[: self._size].splitlines(), start=1):
            try:
                self._entries.append(json.loads(line))
                self._entries[-1]["op_code"]
            except (ValueError, TypeError, KeyError):
                raise TiletuneError(
                    f"{path} is damaged at line {number}; restore it, or use another --out"
                ) from None
        self._committed = len(self._entries)

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        return iter(self._entries[log_number_from:])

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self._entries += json.loads(json.dumps(logs))  # as a later reader will see them

    def commit(self) -> None:
        entries = self._entries[self._committed :]
        if not entries:
            return
        data = "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries)
        with self._path.open("ab") as file:
            file.truncate(self._size)
            file.write(data.encode())
            file.flush()
            os.fsync(file.fileno())
        self._size, self._committed = self._size + len(data), self._committed + len(entries)
