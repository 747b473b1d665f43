"""What a build leaves."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Artifact:
    """A built kernel.

    Attributes:
        name: The prefix of its three C functions (templates/abi.h).
        hash: Of its source, the compiler, the flags and the headers.
        library: The path of the shared library that exports it, perhaps among others.
        build_s: Its share of the compiler's time.
    """

    name: str
    hash: str
    library: str
    registers: int | None
    spill_bytes: int | None
    build_s: float


@dataclass(frozen=True)
class BuildFailure:
    """A kernel that the compiler refused, with the compiler's first complaint."""

    name: str
    hash: str
    message: str
