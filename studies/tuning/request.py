"""Describes what a run is asked to do, and finds the spaces that it searches."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tiletune import limits
from tiletune.errors import TiletuneError
from tiletune.runner.machine import Machine
from tiletune.space.enumeration import Space
from tiletune.space.families import find_family, in_preference, legal_spaces
from tiletune.space.family import Axes
from tiletune.space.problem import Problem
from tiletune.space.user.overrides import UserSpace
from tiletune.studies.search.strategy import Strategy


@dataclass(frozen=True)
class Request:
    """What to tune. `narrowed` replaces the values of axes."""

    problems: tuple[Problem, ...]
    arch: str = "auto"
    out: Path | None = None
    families: tuple[str, ...] = ()
    narrowed: Axes | None = None
    user: UserSpace | None = None
    strategy: Strategy = field(default_factory=Strategy)
    time_s: float | None = None
    require_gpu: bool = False
    device: str | None = None
    scheduler: str | None = None
    storage: str | None = field(default=None, repr=False)  # it may hold a password

    def __post_init__(self) -> None:
        if not self.problems or not all(isinstance(p, Problem) for p in self.problems):
            raise TiletuneError("give at least one problem, such as Problem.gemm(16, 4096, 4096)")
        limits.require_within(len(self.problems), limits.PROBLEMS, "problems", "use several runs")
        if self.time_s is not None and not 0 < self.time_s < math.inf:
            raise TiletuneError(f"the time is {self.time_s!r}; it must be above 0 seconds")


def find_spaces(
    request: Request, machine: Machine
) -> tuple[dict[Problem, list[Space]], dict[Problem, TiletuneError]]:
    """Return the spaces to search for each problem, and the reason for each that has none."""
    spaces, refused = {}, {}
    for name in request.families:
        find_family(name)
    for problem in dict.fromkeys(request.problems):
        try:
            machine.require_memory(problem)
            spaces[problem] = legal_spaces(
                problem, machine.target, request.families, request.narrowed, request.user
            )
        except TiletuneError as error:
            refused[problem] = error
    return spaces, refused


def next_spaces(
    request: Request, problem: Problem, failed: Sequence[Space], kept: Collection[Problem] = ()
) -> list[Space]:
    """Return the space of the next family that can serve a problem, after one has failed.

    There is none if the user named the families.

    Args:
        kept: The problems that stay in their folder's family, though another leads on the target.
    """
    if request.families:
        return []
    names = in_preference(failed[0].target, request.narrowed, request.user, problem not in kept)
    for name in names[names.index(failed[0].family.name) + 1 :]:
        with suppress(TiletuneError):  # it has no legal kernel
            return legal_spaces(problem, failed[0].target, [name], request.narrowed, request.user)
    return []
