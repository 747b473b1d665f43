"""Ranks the kernels of a space by the cost model, to choose which to build."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.family import Family
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware

# The model errs in the same way on similar kernels, so a shortlist needs variety.
# Each similar kernel that ranks higher makes a kernel look slower, by this share of that error.
CROWDING = 0.08


@dataclass(frozen=True, eq=False)
class Candidate:
    """A configuration, with the cost model's estimate."""

    config: Config
    predicted_us: float


def predict(
    family: Family[Any], configs: Sequence[Config], problem: Problem, hardware: Hardware
) -> list[float]:
    """Return the cost model's estimate for each configuration, in microseconds."""
    return family.predict_all_us(configs, problem, hardware) if configs else []


def candidates(space: Space, configs: Sequence[Config], hardware: Hardware) -> list[Candidate]:
    return list(map(Candidate, configs, predict(space.family, configs, space.problem, hardware)))


def rank(spaces: Iterable[Space], hardware: Hardware, most: int | None = None) -> list[Candidate]:
    """Return each space's `most` best kernels, with suggested launches, the best first."""
    crowded: list[tuple[float, Candidate]] = []
    for space in spaces:
        kernels: Sequence[Config] = space.kernels
        if most is not None and space.family.has_vectorized_model:
            times_us = predict(space.family, kernels, space.problem, hardware)
            kernels = [kernels[index] for _, index in _best(space, kernels, times_us, most)]
        launched = [space.promising_launch(kernel, hardware) for kernel in kernels]
        times_us = predict(space.family, launched, space.problem, hardware)
        for crowded_us, index in _best(space, launched, times_us, most):
            crowded.append((crowded_us, Candidate(launched[index], times_us[index])))
    return [candidate for _, candidate in sorted(crowded, key=lambda pair: pair[0])]


def _best(
    space: Space, configs: Sequence[Config], times_us: Sequence[float], most: int | None
) -> list[tuple[float, int]]:
    """Return the `most` best times after the `CROWDING` penalty, each with its index."""
    import numpy as np  # `tune check` starts without NumPy

    times = np.array(times_us)
    fastest = np.argsort(times, kind="stable")[: most and 6 * most]
    counters: dict[Hashable, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    niches = map(space.family.similarity_key, map(configs.__getitem__, fastest.tolist()))
    supplied = np.array([next(counters[niche]) for niche in niches])
    crowded = times[fastest] * (1 + CROWDING * space.family.model_error * supplied)
    best = np.lexsort((fastest, crowded))[:most]
    return list(zip(crowded[best].tolist(), fastest[best].tolist(), strict=True))
