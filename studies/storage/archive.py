"""Recordings: whole studies as one small file, for sharing and for replays."""

import json
import lzma
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import FORMAT_VERSION, require_known_format
from tiletune.studies.records import History
from tiletune.studies.storage.backend import HEADER, MALFORMED, SavedStudy
from tiletune.studies.storage.store import read_histories
from tiletune.system.atomic_files import replace_file

SUFFIX = ".json.xz"
EXAMPLE = Path(__file__).with_name(f"example{SUFFIX}")
MOST_BYTES = 512 << 20  # unpacked
DIGITS = 5  # of a time or an error; the rest is noise, and would double the file


def is_recording(path: Path) -> bool:
    return path.is_file() and path.name.endswith(SUFFIX)


def load_histories(path: Path) -> list[History]:
    """The studies of a run's folder, or of a recording."""
    if not is_recording(path):
        return read_histories(path)
    try:
        with lzma.open(path) as file:
            text = file.read(MOST_BYTES + 1)
        if len(text) > MOST_BYTES:
            raise TiletuneError(f"{path} unpacks to over {MOST_BYTES >> 20} MiB; split it")
        content = json.loads(text)
        require_known_format(content["format_version"], path)
        return [_history(study) for study in content["studies"]]
    except (lzma.LZMAError, EOFError, *MALFORMED):
        raise TiletuneError(f"{path} is damaged, or is no recording; fetch it again") from None


def write_recording(histories: Sequence[History], path: Path) -> None:
    studies = []
    for history in histories:
        study = asdict(history) | {"problem": history.problem.to_row()}
        study["screened"] = json.loads(json.dumps(study["screened"]), parse_float=_rounded)
        studies.append(study)
    text = json.dumps({"format_version": FORMAT_VERSION, "studies": studies}, separators=(",", ":"))
    replace_file(path, lzma.compress(text.encode()))


def _history(study: dict[str, Any]) -> History:
    """Checked as a journal's study is. Raises one of `MALFORMED` if it is."""
    saved = SavedStudy({HEADER: study, **study})
    for trial in study["screened"]:
        saved.add(trial, {}, {})
    try:
        return saved.history()
    except TiletuneError as error:
        raise ValueError from error


def _rounded(text: str) -> float:
    return float(f"{float(text):.{DIGITS}g}")
