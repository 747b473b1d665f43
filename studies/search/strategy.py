"""Turns a run's options, such as its budget and sampler, into a search for each problem."""

import math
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
from tiletune.space.workload import reaches_power_cap
from tiletune.studies.samplers.base import RowSampler
from tiletune.studies.samplers.plain import ListSampler, TpeSampler, every_row, shuffled_rows
from tiletune.studies.samplers.transfer import TransferPool
from tiletune.studies.search.plan import Search, TrialLog
from tiletune.studies.storage.archive import load_histories

DEFAULT_TRIALS = 80  # the most, without --trials
SAMPLERS = ("model", "tpe", "random", "grid")

# The working trials that come before an early stop. Compute-heavy problems get a second round: on
# the recordings, nearly all the searches that stopped too soon were of those, after their first.
FEWEST_TRIALS, FEWEST_IF_HEAVY = 8, 24

# No kernel was seen to beat this share of an H100's nominal rates, after so long a start.
BEST_SHARE, LAUNCH_US = 0.96, 2.2
NEAR_FLOOR = 1.003


@dataclass(frozen=True)
class Strategy:
    """How a run searches. Without `trials`, `grid` tries every row; the others may stop early."""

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
        open_study: Callable[[Problem], TrialLog],
        next_spaces: Callable[[Problem, Sequence[Space]], Sequence[Space]] = lambda *failed: (),
        note: Callable[[str], None] = lambda line: None,
    ) -> list[Search]:
        """Return a search for each problem, in order.

        The studies of `warm_start`, and a study's own trials from before an upgrade, steer the
        searches. A winner of `warm_start` is the first trial of the same problem.

        Args:
            next_spaces: Returns the spaces to search if no kernel of the given ones works.
        """
        if self.sampler == "model":
            # scikit-learn takes a second to load, which a run spends while its GPU gets ready.
            # Its libraries must be loaded by the time that `run_searches` limits their threads.
            import tiletune.studies.samplers.model  # noqa: F401

        transfer, winners = TransferPool(), defaultdict(list)
        studies = {problem: open_study(problem) for problem in spaces}
        for study in studies.values():
            transfer.remember(study.history.earlier)
        searched = {space.family.name for legal in spaces.values() for space in legal}
        for path in self.warm_start:
            histories = load_histories(path)
            held = {trial.kernel.family for each in histories for trial in each.ranked}
            if held and held.isdisjoint(searched):
                note(
                    f"{path} has times of {' and '.join(sorted(held))} only, which do not steer a "
                    f"search of {' and '.join(sorted(searched))}. To use them, add --family "
                    f"{min(held)}."
                )
            for history in histories:
                transfer.remember([history, *history.earlier])
                if history.winner and (config := history.winner.kernel.known_config):
                    winners[history.problem].append(config)

        def search(problem: Problem, study: TrialLog, legal: Sequence[Space]) -> Search:
            def fallback() -> Search | None:
                following = next_spaces(problem, legal)
                return search(problem, study, following) if following else None

            trials, enough_us = self.trials or sys.maxsize, 0.0
            if self.sampler == "grid":
                trials = min(trials, sum(len(s.kernels) * s.launch_count for s in legal))
            elif self.trials is None:
                floor_us = hardware.roofline_us(problem) / BEST_SHARE + LAUNCH_US
                trials, enough_us = DEFAULT_TRIALS, NEAR_FLOOR * floor_us
            return Search(
                study,
                tuple(space.family.name for space in legal),
                partial(self._sampler, legal, hardware, transfer, trials, winners[problem]),
                trials,
                enough_us,
                stops_early=self.trials is None and self.sampler != "grid",
                fallback=fallback,
                is_fallback=legal is not spaces[problem],
            )

        return [search(problem, studies[problem], legal) for problem, legal in spaces.items()]

    def _sampler(
        self,
        spaces: Sequence[Space],
        hardware: Hardware,
        transfer: TransferPool,
        trials: int,
        first: Sequence[Config],
    ) -> RowSampler:
        if self.sampler == "model":
            from tiletune.studies.samplers.model import ModelSampler

            fewest = FEWEST_IF_HEAVY if reaches_power_cap(spaces[0].problem) else FEWEST_TRIALS
            stop = fewest if self.trials is None else math.inf
            return ModelSampler(spaces, hardware, transfer, trials, self.seed, first, stop)
        if self.sampler == "tpe":
            return TpeSampler(spaces, self.seed, first)
        rows = every_row(spaces) if self.sampler == "grid" else shuffled_rows(spaces, self.seed)
        return ListSampler(spaces, rows, first)
