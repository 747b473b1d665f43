"""How a run searches: the budget, the sampler, and what it may learn from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tiletune.errors import TiletuneError, require_choice
from tiletune.space.enumeration import Space
from tiletune.space.problem import Problem
from tiletune.space.ranking import rank
from tiletune.space.target import Hardware
from tiletune.studies.sampler import LegalRowSampler
from tiletune.studies.search import Search
from tiletune.studies.store import Study

DEFAULT_TRIALS = 80
SAMPLERS = ("model",)


@dataclass(frozen=True)
class Strategy:
    """Without `trials`, a problem gets the default number, or fewer once it is near its floor."""

    trials: int | None = None
    sampler: str = "model"
    seed: int = 0
    warm_start: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        require_choice("sampler", self.sampler, SAMPLERS)
        if self.trials is not None and (not isinstance(self.trials, int) or self.trials < 1):
            raise TiletuneError(f"trials is {self.trials!r}; it must be a whole number, 1 or more")

    def searches(
        self,
        spaces: Mapping[Problem, Sequence[Space]],
        hardware: Hardware,
        open_study: Callable[[Problem], Study],
    ) -> list[Search]:
        """One for each problem, in order."""
        trials = self.trials or DEFAULT_TRIALS
        return [
            Search(
                open_study(problem),
                LegalRowSampler(rank(legal, hardware), hardware, trials, self.seed),
                trials,
            )
            for problem, legal in spaces.items()
        ]
