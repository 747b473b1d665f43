"""The content-addressed build cache.

`kernels/HASH.json` describes a kernel, and names a file in `files/`, itself named by the hash of
its bytes. Both appear by a rename, the file first, so concurrent runs need no lock: at worst two
build the same kernel. An entry that is damaged, or whose file is, counts as missing.
"""

import hashlib
import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

import platformdirs

from tiletune.codegen.artifact import Artifact, BuildFailure
from tiletune.codegen.files import replace_file
from tiletune.errors import TiletuneError

CACHE_VARIABLE = "TILETUNE_CACHE"
_FILE_KEYS = ("library", "image")


def content_hash(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.hexdigest()[:32]


def default_cache_path() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).absolute() if chosen else platformdirs.user_cache_path("tiletune")


class Cache:
    def __init__(self, root: Path | None = None) -> None:
        self.root = root or default_cache_path()
        self._intact: set[Path] = set()
        try:
            for folder in ("kernels", "files"):
                (self.root / folder).mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.root / folder).close()
        except OSError as error:
            raise TiletuneError(
                f"cannot write to the build cache {self.root}: {error.strerror}; "
                f"set {CACHE_VARIABLE} to a writable folder"
            ) from None

    def find(self, kernel_hash: str) -> Artifact | BuildFailure | None:
        try:
            entry = json.loads(self._entry(kernel_hash).read_text())
            if "library" not in entry:
                return BuildFailure(**entry)
            files = {key: self._checked(entry[key]) for key in _FILE_KEYS if entry.get(key)}
            return Artifact(**entry | files)
        except (OSError, ValueError, TypeError):
            return None

    def add_file(self, content: bytes, suffix: str) -> str:
        """Store a binary, and return its path."""
        path = self.root / "files" / (content_hash(content) + suffix)
        replace_file(path, content)
        return str(path)

    def add(self, built: Artifact | BuildFailure) -> None:
        entry = asdict(built)
        # By name alone, so that the cache can be moved.
        entry |= {key: Path(entry[key]).name for key in _FILE_KEYS if entry.get(key)}
        replace_file(self._entry(built.hash), json.dumps(entry).encode())

    def _entry(self, kernel_hash: str) -> Path:
        return self.root / "kernels" / f"{kernel_hash}.json"

    def _checked(self, name: str) -> str:
        path = self.root / "files" / name
        if path not in self._intact and content_hash(path.read_bytes()) != path.stem:
            raise ValueError(f"{path} is damaged")
        self._intact.add(path)
        return str(path)
