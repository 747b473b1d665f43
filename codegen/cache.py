"""The content-addressed build cache.

`kernels/HASH.json` describes a kernel, and names a file in `files/`, itself named by the hash of
its bytes. Both appear by a rename, the file first, so concurrent runs need no lock: at worst two
build the same kernel. An entry that is damaged, or whose file is, counts as missing.
"""

import atexit
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from tiletune.codegen.artifact import Artifact, BuildFailure
from tiletune.errors import TiletuneError
from tiletune.system.atomic_files import replace_file

CACHE_VARIABLE = "TILETUNE_CACHE"
_FILE_KEYS = ("library", "image")
_NAME = re.compile(r"[0-9a-f]{32}\.[a-z]+")


def content_hash(*parts: str | bytes) -> str:
    """Return a 128-bit hash of the parts, in hexadecimal."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()[:32]


def default_cache_path() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("tiletune")


class Cache:
    """Stores built kernels. If the folder is `read_only`, new ones last as long as the process."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or default_cache_path()
        self.read_only = False
        self._roots = [self.root]
        self._intact: dict[str, Path] = {}
        try:
            _prepare(self.root)
        except OSError as error:
            if not self.root.is_dir():
                raise self._unwritable(error) from None
            self.read_only = True
            self._roots.insert(0, _scratch())

    def find(self, kernel_hash: str) -> Artifact | BuildFailure | None:
        """Return the outcome of an earlier build, if there is an intact one."""
        for root in self._roots:
            with suppress(OSError, ValueError, TypeError, RecursionError):
                entry = json.loads((root / "kernels" / _checked(f"{kernel_hash}.json")).read_text())
                built = (
                    self.located(Artifact(**entry)) if "library" in entry else BuildFailure(**entry)
                )
                if built.hash == kernel_hash:
                    return built
        return None

    def add_file(self, content: bytes, suffix: str) -> str:
        """Store a binary, and return its path."""
        return str(self._write("files", content_hash(content) + suffix, content))

    def add(self, built: Artifact | BuildFailure) -> None:
        """Record a build. Its files are recorded by name, so that the cache can be moved."""
        entry = asdict(built) | (_file_names(built) if isinstance(built, Artifact) else {})
        self._write("kernels", f"{built.hash}.json", json.dumps(entry).encode())

    def located(self, artifact: Artifact) -> Artifact:
        """Return a kernel from any cache, with the paths of its files in this one."""
        names = _file_names(artifact)
        paths: dict[str, Any] = {key: str(self._file(name)) for key, name in names.items()}
        return replace(artifact, **paths)

    def read_files(self, names: Iterable[str]) -> dict[str, bytes]:
        """Return the content of binaries, by name."""
        return {name: self._file(name).read_bytes() for name in names}

    def add_files(self, files: Mapping[str, bytes]) -> None:
        """Store what another cache's `read_files` gave, and check each against its name."""
        for name, content in files.items():
            if Path(self.add_file(content, Path(name).suffix)).name != name:
                raise TiletuneError(f"the binary {name} arrived damaged; run the command again")

    def _file(self, name: str) -> Path:
        if name in self._intact and self._intact[name].exists():
            return self._intact[name]
        for path in (root / "files" / _checked(name) for root in self._roots):
            with suppress(OSError):
                if content_hash(path.read_bytes()) == path.stem:
                    self._intact[name] = path
                    return path
        raise FileNotFoundError(f"{name} is damaged or missing in the build cache {self.root}")

    def _write(self, folder: str, name: str, content: bytes) -> Path:
        path = self._roots[0] / folder / _checked(name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content, durable=False)  # damage is found, and built again
        except OSError as error:
            raise self._unwritable(error) from None
        return path

    def _unwritable(self, error: OSError) -> TiletuneError:
        return TiletuneError(
            f"cannot write to the build cache {self._roots[0]}: {error.strerror}; "
            f"set {CACHE_VARIABLE} to a writable folder with free space"
        )


def _prepare(root: Path) -> None:
    for folder in (root / "kernels", root / "files"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="tiletune-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _file_names(artifact: Artifact) -> dict[str, str]:
    return {key: Path(path).name for key in _FILE_KEYS if (path := getattr(artifact, key))}


def _checked(name: str) -> str:
    """Refuse a name that could lead out of the cache. Hashes also come from users' files."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not named by a hash")
    return name
