"""Recordings: whole studies as one small file, for sharing and for replays."""

import json
import lzma
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from tiletune.errors import TiletuneError
from tiletune.formats.ownership import write_output
from tiletune.formats.run_folder import RECORDING_FORMAT, require_known_format, version_for
from tiletune.formats.signatures import Kind
from tiletune.studies.records import History
from tiletune.studies.storage.decoding import MALFORMED, decode_recorded
from tiletune.studies.storage.store import read_histories

SUFFIX = ".json.xz"
EXAMPLE = Path(__file__).with_name(f"example{SUFFIX}")
MOST_BYTES = 512 << 20  # unpacked
DIGITS = 5  # of a time or an error; the rest is noise, and would double the file


def is_recording(path: Path) -> bool:
    """Whether the path names a recording, and not a run's folder."""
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
        require_known_format(version := content["format_version"], path, RECORDING_FORMAT)
        return [decode_recorded(study, version) for study in content["studies"]]
    except (lzma.LZMAError, EOFError, *MALFORMED):
        raise TiletuneError(f"{path} is damaged, or is no recording; fetch it again") from None


def write_recording(histories: Sequence[History], path: Path) -> None:
    """Write a recording, over nothing but an earlier one."""
    version = version_for(history.problem for history in histories)
    content = {"format_version": version, "studies": list(map(_encoded, histories))}
    text = json.dumps(content, separators=(",", ":"))
    write_output(path, lzma.compress(text.encode()), Kind.RECORDING)


def _encoded(history: History) -> dict[str, Any]:
    fields = vars(history) | {"problem": history.problem.to_row(), "earlier": []}
    study: dict[str, Any] = msgspec.to_builtins(fields)
    study["screened"] = json.loads(json.dumps(study["screened"]), parse_float=_rounded)
    return study | {"earlier": list(map(_encoded, history.earlier))}


def _rounded(text: str) -> float:
    return float(f"{float(text):.{DIGITS}g}")
