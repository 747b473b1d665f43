"""Describes one problem's search: where its trials go, how they are chosen, and when it ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from optuna.distributions import BaseDistribution

from tiletune.runner.result import Result
from tiletune.space.families import find_family
from tiletune.studies.records import Final, History, KernelRecord
from tiletune.studies.samplers.base import RowSampler


class TrialLog(Protocol):
    """Stores a search's results, and adds them to `history`. A stored `Study` is one."""

    history: History

    @property
    def trial_count(self) -> int:
        """The trials that count against the budget, with those from before an upgrade."""

    def add_trial(
        self,
        params: dict[str, Any],
        distributions: dict[str, BaseDistribution],
        kernel: KernelRecord,
        result: Result,
    ) -> None: ...

    def add_final(self, final: Final) -> None: ...


@dataclass(frozen=True)
class Search:
    """The search of one problem among the kernels of some families.

    Attributes:
        make_sampler: Called only when the search starts, since a sampler takes time and memory.
        trials: The most trials that these families may have, with those of earlier runs.
        enough_us: A score so near the hardware's limit that no further round is needed.
        stops_early: Whether it may end before `trials`. Once it has, resuming adds no trial.
        fallback: Returns the search of the next family, for when no kernel of these works.
        is_fallback: Whether it is itself such a search. It then has its whole budget.
        has_final: Whether it ends by choosing a winner.
    """

    study: TrialLog
    families: tuple[str, ...]
    make_sampler: Callable[[], RowSampler]
    trials: int
    enough_us: float = 0.0
    stops_early: bool = False
    fallback: Callable[[], "Search | None"] = lambda: None
    is_fallback: bool = False
    has_final: bool = True

    @property
    def remaining(self) -> int:
        """The most trials that it may still get."""
        history = self.study.history
        if self.stops_early and history.final and history.final.converged and history.settled:
            return 0
        done = sum(trial.kernel.family in self.families for trial in history.screened)
        before_upgrade = 0 if self.is_fallback else self.study.trial_count - len(history.screened)
        return max(0, self.trials - done - before_upgrade)

    @property
    def builds_quickly(self) -> bool:
        return all(find_family(name).builds_quickly for name in self.families)

    def as_resumed(self) -> "Search":
        """Return this search, or the fallback to which an earlier run had gone on."""
        trials = self.study.history.screened
        search: Search | None = self
        while trials and search and trials[-1].kernel.family not in search.families:
            search = search.fallback()
        return search or self
