"""The folder in which an engine records its products: a JSON list of shapes for each process."""

import json
import secrets
from collections.abc import Iterable
from pathlib import Path

from tiletune.space.problem import Problem
from tiletune.system.atomic_files import replace_file

_PREFIX = "tiletune-seen-"


def new_recording(folder: Path) -> Path:
    """A path that no other process, on any host, has written or will write."""
    return folder / f"{_PREFIX}{secrets.token_hex(8)}.json"


def find_recordings(folder: Path) -> list[Path]:
    """The files of all the processes that recorded into a folder."""
    return sorted(folder.glob(f"{_PREFIX}*.json"))


def write_recording(path: Path, problems: Iterable[Problem]) -> None:
    """Replace a process's file. Each problem's weight is its number of calls."""
    rows = (
        {column: value for column, value in problem.to_row().items() if value is not None}
        for problem in problems
    )
    replace_file(path, ("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n").encode())
