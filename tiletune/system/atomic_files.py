"""Writing a file so that no reader ever sees half of it."""

import os
import secrets
from pathlib import Path


def replace_file(path: Path, content: bytes, durable: bool = True) -> None:
    """Give `path` this content, or leave it as it was; if `durable`, even across a power cut."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """What a killed writer left. Nobody else may be writing in the folder."""
    for draft in folder.glob(".*.????????.tmp"):
        draft.unlink(missing_ok=True)
