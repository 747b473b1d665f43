"""Shares trials among similar problems, so that each search starts from what others measured."""

import math
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.families import find_family
from tiletune.space.problem import Problem
from tiletune.space.ranking import Candidate, predict
from tiletune.space.target import Hardware
from tiletune.studies.records import History

KEPT = 40  # of a problem's trials: the fastest, and some of all the others
NEIGHBOURS = 3
FARTHEST = 2.5  # beyond this distance, another problem says next to nothing
SAME_PRODUCT = 0.5  # the distance up to which a product with other rows can stand for a layer's


@dataclass
class Observations:
    """One family's working trials on one problem: each candidate and its score."""

    problem: Problem
    trials: list[tuple[Candidate, float]] = field(default_factory=list)

    @cached_property
    def place(self) -> tuple[float, ...]:
        """The problem's coordinates. Two that are one apart share half of the model's errors."""
        problem = self.problem
        groups = (problem.groups or 1) * problem.batch
        rows = max(8, problem.m / (problem.groups or 1))  # fewer fill no instruction
        spans = ((rows, 1.2), (problem.n, 2.0), (problem.k, 3.0), (groups, 4.0))
        return tuple(math.log2(extent) / span for extent, span in spans)

    def digest(self) -> list[tuple[Candidate, float]]:
        """Return at most `KEPT` trials, the fastest first."""
        ordered = sorted(self.trials, key=lambda trial: trial[1])
        rest = ordered[KEPT // 2 :]
        return ordered[: KEPT // 2] + rest[:: math.ceil(len(rest) / (KEPT // 2)) or 1]


class TransferPool:
    """The observations of a run's searches, and of earlier studies. It is thread-safe."""

    def __init__(self) -> None:
        self._observed: dict[Hashable, list[Observations]] = defaultdict(list)
        self._lock = threading.Lock()

    def begin(self, space: Space) -> Observations:
        """Return empty observations, which one search fills and all can read."""
        return self._add(space.family.name, Observations(space.problem))

    def remember(self, histories: Iterable[History]) -> None:
        """Add the trials of earlier studies. They steer the search, and never enter a table."""
        for history in histories:
            problem, trials = history.problem.row_major, defaultdict(list)
            for trial in history.ranked:
                if (config := trial.kernel.known_config) is not None:
                    trials[config.family].append((config, trial.result.score_us))
            for name, timed in trials.items():
                self._add(name, _observations(problem, name, timed, history.hardware))

    def near(self, space: Space, own: Observations) -> list[Observations]:
        """Return the observations of the most similar problems, the nearest first."""
        with self._lock:
            observed = list(self._observed[_kind(space.family.name, space.problem)])
        others = [
            (math.dist(own.place, observations.place), index)
            for index, observations in enumerate(observed)
            if observations is not own and observations.trials
        ]
        return [observed[i] for distance, i in sorted(others)[:NEIGHBOURS] if distance < FARTHEST]

    def timed(self, family: str, problem: Problem) -> list[tuple[Config, float]]:
        """Return a digest of a family's trials on a problem, or on one with about as many rows."""
        with self._lock:
            observed = list(self._observed[_kind(family, problem)])
        place = Observations(problem).place
        alike = [
            (distance, each)
            for each in observed
            if each.trials and _weights(each.problem) == _weights(problem)
            if (distance := math.dist(place, each.place)) <= SAME_PRODUCT
        ]
        nearest = min(alike, key=lambda pair: pair[0])[1].digest() if alike else []
        return [(candidate.config, score_us) for candidate, score_us in nearest]

    def _add(self, family: str, observations: Observations) -> Observations:
        with self._lock:
            self._observed[_kind(family, observations.problem)].append(observations)
        return observations


def _kind(family: str, problem: Problem) -> Hashable:
    return family, problem.kind, problem.dtype


def _weights(problem: Problem) -> Hashable:
    return problem.n, problem.k, problem.groups, problem.scales, problem.weight_format


def _observations(
    problem: Problem, family: str, timed: Sequence[tuple[Config, float]], hardware: Hardware
) -> Observations:
    estimates = predict(find_family(family), [config for config, _ in timed], problem, hardware)
    pairs = zip(timed, estimates, strict=True)
    whole = Observations(problem, [(Candidate(config, us), score) for (config, score), us in pairs])
    return Observations(problem, whole.digest())
