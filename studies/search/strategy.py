"""How a run searches: the budget, the sampler, and what it may learn from."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tiletune.errors import TiletuneError, require_choice
from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware
from tiletune.studies.records import History
from tiletune.studies.samplers.base import RowSampler
from tiletune.studies.samplers.model import ModelSampler
from tiletune.studies.samplers.plain import ListSampler, TpeSampler, every_row, shuffled_rows
from tiletune.studies.samplers.transfer import Experience
from tiletune.studies.search.scheduler import Search
from tiletune.studies.storage.archive import load_histories
from tiletune.studies.storage.store import Study

DEFAULT_TRIALS = 80
SAMPLERS = ("model", "tpe", "random", "grid")

# No kernel was seen to beat this share of an H100's nominal rates, after so long a start.
BEST_SHARE, LAUNCH_US = 0.96, 2.2
NEAR_FLOOR = 1.003


@dataclass(frozen=True)
class Strategy:
    """Without `trials`, `grid` tries every row, and the others stop early near the floor."""

    trials: int | None = None
    sampler: str = "model"
    seed: int = 0
    warm_start: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        require_choice("sampler", self.sampler, SAMPLERS)
        if self.trials is not None and (not isinstance(self.trials, int) or self.trials < 1):
            raise TiletuneError(f"trials is {self.trials!r}; it must be a whole number, 1 or more")
        for path in self.warm_start:
            if not path.exists():
                raise TiletuneError(f"{path} does not exist; warm-start from a run's --out folder")

    def searches(
        self,
        spaces: Mapping[Problem, Sequence[Space]],
        hardware: Hardware,
        open_study: Callable[[Problem], Study],
        earlier: Sequence[History] = (),
    ) -> list[Search]:
        """One for each problem, in order. An earlier winner for the same problem is tried first."""
        experience, winners = Experience(), defaultdict(list)
        for histories in (earlier, *map(load_histories, self.warm_start)):
            experience.remember(histories)
            for history in histories:
                if history.winner and (config := history.winner.kernel.known_config):
                    winners[history.problem].append(config)
        searches = []
        for problem, legal in spaces.items():
            trials, enough_us = self.trials or sys.maxsize, 0.0
            if self.sampler == "grid":
                trials = min(trials, sum(len(s.kernels) * s.launch_count for s in legal))
            elif self.trials is None:
                floor_us = hardware.roofline_us(problem) / BEST_SHARE + LAUNCH_US
                trials, enough_us = DEFAULT_TRIALS, NEAR_FLOOR * floor_us
            start = partial(self._sampler, legal, hardware, experience, trials, winners[problem])
            searches.append(Search(open_study(problem), start, trials, enough_us))
        return searches

    def _sampler(
        self,
        spaces: Sequence[Space],
        hardware: Hardware,
        experience: Experience,
        trials: int,
        first: Sequence[Config],
    ) -> RowSampler:
        if self.sampler == "model":
            return ModelSampler(spaces, hardware, experience, trials, self.seed, first)
        if self.sampler == "tpe":
            return TpeSampler(spaces, self.seed, first)
        rows = every_row(spaces) if self.sampler == "grid" else shuffled_rows(spaces, self.seed)
        return ListSampler(spaces, rows, first)
