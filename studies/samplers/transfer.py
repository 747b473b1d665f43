"""What the searches of a run, and earlier studies, have found out about the cost models."""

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


@dataclass
class Lesson:
    """One family's working trials on one problem: each candidate and its score."""

    problem: Problem
    trials: list[tuple[Candidate, float]] = field(default_factory=list)

    @cached_property
    def place(self) -> tuple[float, ...]:
        """Problems one unit apart share about half of the model's errors."""
        problem = self.problem
        groups = (problem.groups or 1) * problem.batch
        rows = max(8, problem.m / (problem.groups or 1))  # fewer fill no instruction
        spans = ((rows, 1.2), (problem.n, 2.0), (problem.k, 3.0), (groups, 4.0))
        return tuple(math.log2(extent) / span for extent, span in spans)

    def digest(self) -> list[tuple[Candidate, float]]:
        """At most `KEPT` trials, the fastest first."""
        ordered = sorted(self.trials, key=lambda trial: trial[1])
        rest = ordered[KEPT // 2 :]
        return ordered[: KEPT // 2] + rest[:: math.ceil(len(rest) / (KEPT // 2)) or 1]


class Experience:
    """Shared by the searches of a run, on however many threads."""

    def __init__(self) -> None:
        self._lessons: dict[Hashable, list[Lesson]] = defaultdict(list)
        self._lock = threading.Lock()

    def begin(self, space: Space) -> Lesson:
        """An empty lesson, which its search fills and the others can see."""
        return self._add(space.family.name, Lesson(space.problem))

    def remember(self, histories: Iterable[History]) -> None:
        """Take in an earlier study. Its times steer the search, and never enter a table."""
        for history in histories:
            problem, trials = history.problem.row_major, defaultdict(list)
            for trial in history.ranked:
                if (config := trial.kernel.known_config) is not None:
                    trials[config.family].append((config, trial.result.score_us))
            for name, timed in trials.items():
                self._add(name, _lesson(problem, name, timed, history.hardware))

    def near(self, space: Space, own: Lesson) -> list[Lesson]:
        """The lessons of the most similar problems, the nearest first."""
        with self._lock:
            lessons = list(self._lessons[_kind(space.family.name, space.problem)])
        others = [
            (math.dist(own.place, lesson.place), index)
            for index, lesson in enumerate(lessons)
            if lesson is not own and lesson.trials
        ]
        return [lessons[i] for distance, i in sorted(others)[:NEIGHBOURS] if distance < FARTHEST]

    def _add(self, family: str, lesson: Lesson) -> Lesson:
        with self._lock:
            self._lessons[_kind(family, lesson.problem)].append(lesson)
        return lesson


def _kind(family: str, problem: Problem) -> Hashable:
    return family, problem.kind, problem.dtype


def _lesson(
    problem: Problem, family: str, timed: Sequence[tuple[Config, float]], hardware: Hardware
) -> Lesson:
    estimates = predict(find_family(family), [config for config, _ in timed], problem, hardware)
    pairs = zip(timed, estimates, strict=True)
    whole = Lesson(problem, [(Candidate(config, us), score) for (config, score), us in pairs])
    return Lesson(problem, whole.digest())
