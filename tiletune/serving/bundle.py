"""A bundle's files, and the checks that come before any of its code runs."""

import hashlib
import json
import re
from pathlib import Path

from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import BEST_FILE, require_known_format

MANIFEST_FILE = "bundle.json"
DISPATCH_FILE = "dispatch.txt"
LIBRARY_FILE = "lib/libtiletune.so"

_LARGEST_MANIFEST_BYTES = 1 << 24
_INNER_PATH = re.compile(r"([A-Za-z0-9_]+/)*[A-Za-z0-9_]+\.[a-z]+")

# For a release, the kernels of its bundles that must not run. 0.1.0's f64 main loop frees a stage
# while it is still being read, which gives wrong results beside other kernels.
_WITHDRAWN = {"0.1.0": r"wgmma_(?:gemm|trmm)_f64_\w+"}


def is_bundle(path: Path) -> bool:
    """Whether it is one, or what is left of one."""
    return any((path / name).exists() for name in (MANIFEST_FILE, DISPATCH_FILE))


def check_bundle(folder: Path) -> None:
    """Refuse a bundle that is too new, or in which any file differs from its checksum."""
    for name, expected in _checksums(folder).items():
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        try:
            with (folder / name).open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise _damaged(folder, f"{name} cannot be read ({error.strerror})") from None
        if found != expected:
            raise _damaged(folder, f"{name} does not have its checksum")


def withdrawn_kernels(folder: Path) -> set[str]:
    """The names of a checked bundle's kernels that are known to be wrong."""
    release = str(json.loads((folder / MANIFEST_FILE).read_bytes()).get("tiletune_version"))
    if release not in _WITHDRAWN:
        return set()
    dispatch = (folder / DISPATCH_FILE).read_text(errors="replace")
    return set(re.findall(f"^kernel ({_WITHDRAWN[release]})$", dispatch, re.MULTILINE))


def _checksums(folder: Path) -> dict[str, str]:
    try:
        with (folder / MANIFEST_FILE).open("rb") as file:
            manifest = json.loads(file.read(_LARGEST_MANIFEST_BYTES))
        require_known_format(manifest["format_version"], folder)
        checksums = dict(manifest["sha256"].items())
    except OSError as error:
        raise _damaged(folder, f"{MANIFEST_FILE} cannot be read ({error.strerror})") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise _damaged(folder, f"{MANIFEST_FILE} is not a bundle's manifest") from None
    for name in checksums:
        if not _INNER_PATH.fullmatch(name):
            raise _damaged(folder, f"{MANIFEST_FILE} lists {name!r}, which is no file of a bundle")
    for name in (BEST_FILE, DISPATCH_FILE, LIBRARY_FILE):
        if name not in checksums:
            raise _damaged(folder, f"{MANIFEST_FILE} does not list {name}")
    return checksums


def _damaged(folder: Path, fault: str) -> TiletuneError:
    return TiletuneError(f"the bundle {folder} is damaged: {fault}; copy or export it again")
