"""Keeps timings on disk, so that only an engine's first start pays for them."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from tiletune.integrations.vllm.log import logger
from tiletune.integrations.vllm.timing import Timing
from tiletune.system.atomic_files import replace_file


class TimingCache:
    """A file for each group of equal layers.

    Args:
        environment: All that the times depend on beside the layers, such as the bundle and the GPU.
    """

    def __init__(self, folder: Path, environment: str) -> None:
        self._folder, self._environment = folder, environment
        self._is_writable = True

    def read(self, key: str) -> dict[int, Timing]:
        """The timings by m. A missing or damaged file has none."""
        try:
            stored = json.loads(self._path(key).read_bytes())["timings"]
            return {
                int(m): Timing(*(float(times[field]) for field in Timing._fields))
                for m, times in stored.items()
            }
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return {}

    def write(self, key: str, timings: Mapping[int, Timing]) -> None:
        by_size = {m: timing._asdict() for m, timing in sorted(timings.items())}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            content = json.dumps({"layers": key, "timings": by_size}, indent=1)
            replace_file(self._path(key), content.encode(), durable=False)
        except OSError as error:
            if self._is_writable:
                logger.warning(
                    "tiletune: cannot write to %s (%s), so every start times the kernels again; "
                    "set VLLM_CACHE_ROOT to a writable folder.",
                    *(self._folder, error.strerror),
                )
            self._is_writable = False

    def _path(self, key: str) -> Path:
        digest = hashlib.sha256(f"{self._environment}\n{key}".encode()).hexdigest()
        return self._folder / f"{digest[:32]}.json"
