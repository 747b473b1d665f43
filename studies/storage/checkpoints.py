"""Keeping a folder's tables close behind its journal, which is the record."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import LAG_FILE
from tiletune.studies.records import History
from tiletune.studies.storage import tables

FIRST_S, LATER_S = 1.0, 10.0
SHARE = 0.01  # of the time, at most, goes to writing tables that will be replaced


class Checkpoints:
    """Writes the tables now and then while they lag. `LAG_FILE` is there as long as they may."""

    def __init__(self, folder: Path, snapshot: Callable[[], Sequence[History]]) -> None:
        self._folder, self._snapshot = folder, snapshot
        self._changed, self._closing = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def before_change(self) -> None:
        """Mark the tables as lagging, so that a kill during the change is noticed."""
        if self._thread is None:
            (self._folder / LAG_FILE).touch()
            self._thread = threading.Thread(target=self._keep_up, daemon=True)
            self._thread.start()
        self._changed.set()

    def close(self) -> None:
        """Write them for the last time, if this run or a killed one has left them behind."""
        self._closing.set()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()
        if (marker := self._folder / LAG_FILE).exists():
            try:
                self._write()
            except OSError as error:
                raise TiletuneError(
                    f"cannot write the tables in {self._folder}: {error.strerror}. Finished "
                    f"trials are kept; put that right, and the same command resumes"
                ) from None
            marker.unlink()

    def _keep_up(self) -> None:
        pause_s = FIRST_S
        while not self._closing.wait(pause_s):
            if self._changed.is_set():
                self._changed.clear()
                started = time.monotonic()
                with suppress(OSError, TiletuneError):  # the last write reports it
                    if self._write():
                        pause_s = max(LATER_S, (time.monotonic() - started) / SHARE)

    def _write(self) -> bool:
        if histories := self._snapshot():
            tables.write_tables(histories, self._folder)
        return bool(histories)
