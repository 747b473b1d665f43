"""Writes a bundle's files into a folder, beside whatever its user keeps there.

The folder is updated in place, in an order that keeps two things true whenever the process dies:

- Each file of ours is listed, with its checksum, in the `bundle.json` that is there. So the next
  export can still tell our files from the user's.
- `dispatch.txt`, without which neither Python nor C opens a bundle, is there only if all is.
"""

import fcntl
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from tiletune.errors import TiletuneError
from tiletune.formats.ownership import bundle_checksums, is_run_folder
from tiletune.serving.bundle import DISPATCH_FILE, MANIFEST_FILE
from tiletune.system.atomic_files import draft_folder, is_draft, remove_drafts, replace_file

_INNER_PATH = re.compile(r"(\w+/)*\w+\.[a-z]+", re.ASCII)
_DISPATCH_HEADING = re.compile(rb"tiletune \d+ \d+\n")


def require_bundle_folder(folder: Path) -> None:
    """Refuse a place that is not new, an empty folder, or a bundle that tiletune wrote."""
    if not folder.exists():
        return
    if is_run_folder(folder):
        raise TiletuneError(
            f"{folder} is the folder of a run, which is no part of a bundle; give --out a new "
            f"folder, such as {folder / 'bundle'}"
        )
    entries = folder.iterdir() if folder.is_dir() else [folder]
    present = {entry.name for entry in entries if not is_draft(entry)}
    if present and not (_listed_files(folder) or _has_dispatch_file(folder)):
        raise TiletuneError(
            f"{folder} exists, and its {min(present)} is no part of a bundle that tiletune wrote; "
            f"give --out a new folder"
        )


def write_bundle_files(folder: Path, files: Mapping[str, bytes]) -> dict[Path, Path]:
    """Replace the bundle in `folder` with `files`, which include the manifest.

    Returns:
        The new path of each file that was in the way, and that was not as tiletune wrote it.
    """
    try:
        with _locked(folder):
            require_bundle_folder(folder)
            remove_drafts(folder)
            with draft_folder(folder) as draft:
                for name, content in files.items():
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    replace_file(draft / name, content)
                return _install(draft, folder, files)
    except OSError as error:
        raise TiletuneError(
            f"cannot write the bundle {folder}: {error.strerror}; put that right and export "
            f"again, or give another --out"
        ) from None


def _install(draft: Path, folder: Path, files: Mapping[str, bytes]) -> dict[Path, Path]:
    """Move the draft's files into place. A loaded library keeps its old file, which is unlinked."""
    listed = _listed_files(folder)
    moved: dict[Path, Path] = {}
    if not listed and (manifest := folder / MANIFEST_FILE).exists():  # it is damaged
        moved[manifest] = Path(shutil.copy(manifest, _spare_path(manifest)))
    if not listed:
        (draft / MANIFEST_FILE).replace(folder / MANIFEST_FILE)

    for name in dict.fromkeys([DISPATCH_FILE, *listed, *files]):
        path = folder / name
        if name == MANIFEST_FILE or not os.path.lexists(path):
            continue
        ours = {listed.get(name), name in files and hashlib.sha256(files[name]).hexdigest()}
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() in ours - {None}:
            path.unlink()
        elif name in files:
            moved[path] = path.rename(_spare_path(path))
    for emptied in {(folder / name).parent for name in listed} - {folder}:
        with suppress(OSError):  # the user has files there
            emptied.rmdir()

    if listed:
        (draft / MANIFEST_FILE).replace(folder / MANIFEST_FILE)
    for name in sorted(files.keys() - {MANIFEST_FILE}, key=lambda name: name == DISPATCH_FILE):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
    return moved


def _listed_files(folder: Path) -> dict[str, str]:
    """Return the checksums in the folder's manifest, or none if tiletune did not write it."""
    return {k: str(v) for k, v in bundle_checksums(folder).items() if _INNER_PATH.fullmatch(k)}


def _has_dispatch_file(folder: Path) -> bool:
    """Recognise a bundle whose manifest is lost or damaged."""
    with suppress(OSError), (folder / DISPATCH_FILE).open("rb") as file:
        return bool(_DISPATCH_HEADING.fullmatch(file.readline(64)))
    return False


def _spare_path(path: Path) -> Path:
    spares = (path.with_name(f"{path.name}.old{number}") for number in itertools.count(1))
    return next(spare for spare in spares if not os.path.lexists(spare))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Create the folder, and wait for any other export into it."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
