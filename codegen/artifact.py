"""The two outcomes of building a kernel."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Artifact:
    """A built kernel.

    Attributes:
        hash: The hash of its source, the compiler, the flags and the headers.
        library: The path of the shared library with its three C functions (templates/abi.h).
        image: The path of its cubin, if the device code is not inside the library.
        build_s: Its share of the compiler's time.
    """

    name: str
    hash: str
    library: str
    registers: int | None
    spill_bytes: int | None
    build_s: float
    image: str | None = None

    @property
    def file_names(self) -> list[str]:
        """The names of its files. They are hashes of the content, and the same in every cache."""
        return [Path(path).name for path in (self.library, self.image) if path]


@dataclass(frozen=True)
class BuildFailure:
    """A kernel that the compiler refused, with the compiler's first error."""

    name: str
    hash: str
    message: str
