"""Which kernels of a space are worth building, by the cost model."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.family import Family
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware

# Each kernel that a niche has already supplied makes its next one look slower, by this share of
# the model's error. That is shared within a niche, so a list from one niche would be one bet.
CROWDING = 0.08


@runtime_checkable
class PredictsInBulk(Protocol):
    """A family whose model takes all its kernels at once, and depends little on their launch."""

    def predict_all_us(
        self, configs: Sequence[Any], problem: Problem, hardware: Hardware
    ) -> list[float]: ...


@dataclass(frozen=True, eq=False)
class Candidate:
    """A configuration, with the cost model's estimate."""

    config: Config
    predicted_us: float


def predict(
    family: Family[Any], configs: Sequence[Config], problem: Problem, hardware: Hardware
) -> list[float]:
    if configs and isinstance(family, PredictsInBulk):
        return family.predict_all_us(configs, problem, hardware)
    return [family.predict_us(config, problem, hardware) for config in configs]


def candidates(space: Space, configs: Sequence[Config], hardware: Hardware) -> list[Candidate]:
    return list(map(Candidate, configs, predict(space.family, configs, space.problem, hardware)))


def rank(spaces: Iterable[Space], hardware: Hardware, most: int | None = None) -> list[Candidate]:
    """Each space's `most` best kernels with a promising launch, the most worth trying first."""
    crowded: list[tuple[float, Candidate]] = []
    for space in spaces:
        kernels: Sequence[Config] = space.kernels
        if most is not None and isinstance(space.family, PredictsInBulk):
            kernels = [c.config for _, c in _best(space, kernels, hardware, most)]
        launched = [space.promising_launch(kernel, hardware) for kernel in kernels]
        crowded += _best(space, launched, hardware, most)
    return [candidate for _, candidate in sorted(crowded, key=lambda pair: pair[0])]


def _best(
    space: Space, configs: Sequence[Config], hardware: Hardware, most: int | None
) -> list[tuple[float, Candidate]]:
    times_us = predict(space.family, configs, space.problem, hardware)
    supplied: Counter[Hashable] = Counter()
    crowded, crowding = [], CROWDING * space.family.model_error
    for index in sorted(range(len(configs)), key=times_us.__getitem__)[: most and 6 * most]:
        supplied[niche := space.family.niche(configs[index])] += 1
        crowded.append((times_us[index] * (1 + crowding * supplied[niche]), index))
    return [(us, Candidate(configs[i], times_us[i])) for us, i in sorted(crowded)[:most]]
