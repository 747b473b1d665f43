"""Writing a file so that no reader ever sees half of it.

The content goes to a draft beside the file, and is renamed into place. A draft has a name that
only tiletune gives, and its writer holds a lock on it. So an unlocked draft is what a killed
process left, and nothing else is ever mistaken for one.
"""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DRAFT_PREFIX = ".tiletune-draft-"
_DRAFT_NAME = re.compile(re.escape(_DRAFT_PREFIX) + "[0-9a-f]{16}")


def replace_file(path: Path, content: bytes, durable: bool = True) -> None:
    """Give `path` this content, or leave it as it was; if `durable`, even across a power cut.

    It replaces whatever is there. A path that a user chose goes through `formats.ownership`.
    """
    draft = _new_draft(path.parent)
    try:
        with draft.open("xb") as file:
            _hold(file.fileno())
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """An empty folder in `parent`, which is deleted afterwards unless it was renamed.

    Never move a user's file into it: after a kill, `remove_drafts` deletes it whole.
    """
    draft = _new_draft(parent)
    draft.mkdir()
    descriptor = os.open(draft, os.O_RDONLY)
    try:
        _hold(descriptor)
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        os.close(descriptor)


def is_draft(path: Path) -> bool:
    """Whether this file or folder is a draft of ours, finished with or not."""
    return bool(_DRAFT_NAME.fullmatch(path.name))


def remove_drafts(folder: Path) -> None:
    """Delete the drafts that killed processes left in a folder, as far as that is permitted."""
    for draft in filter(is_draft, folder.glob(f"{_DRAFT_PREFIX}*")):
        with suppress(OSError):
            descriptor = os.open(draft, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if draft.is_dir():
                    shutil.rmtree(draft)
                else:
                    draft.unlink()
            finally:
                os.close(descriptor)


def _new_draft(folder: Path) -> Path:
    return folder / f"{_DRAFT_PREFIX}{secrets.token_hex(8)}"


def _hold(descriptor: int) -> None:
    with suppress(OSError):  # a file system without locks, where no draft is removed either
        fcntl.flock(descriptor, fcntl.LOCK_EX)
