"""What a build leaves."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Artifact:
    """A built kernel.

    Attributes:
        hash: Of its source, the compiler, the flags and the headers.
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


@dataclass(frozen=True)
class BuildFailure:
    """A kernel that the compiler refused, with the compiler's first complaint."""

    name: str
    hash: str
    message: str
