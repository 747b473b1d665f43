"""Which kernels of a space are worth building, by the cost model."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.target import Hardware

# Each kernel that a niche has already supplied makes its next one look this much slower. The
# model's errors are shared within a niche, so a list from one niche would be one bet.
CROWDING = 0.04


@dataclass(frozen=True)
class Candidate:
    """A configuration, with its space and the cost model's estimate."""

    config: Config
    space: Space
    predicted_us: float


def predict(space: Space, config: Config, hardware: Hardware) -> Candidate:
    return Candidate(config, space, space.family.predict_us(config, space.problem, hardware))


def rank(spaces: Iterable[Space], hardware: Hardware) -> list[Candidate]:
    """Every kernel with a promising launch, the most worth trying first."""
    candidates = []
    for space in spaces:
        for kernel in space.kernels:
            guess = space.family.guess_launch(kernel, space.problem, hardware)
            guess = {
                name: value
                for name, value in guess.items()
                if value != getattr(kernel, name) and value in space.axes[name]
            }
            if guess and space.allows(launch := kernel.changed(guess)):
                kernel = launch
            candidates.append(predict(space, kernel, hardware))
    candidates.sort(key=lambda candidate: candidate.predicted_us)

    supplied: Counter[Hashable] = Counter()

    def crowded_us(candidate: Candidate) -> float:
        niche = (candidate.config.family, candidate.space.family.niche(candidate.config))
        supplied[niche] += 1
        return candidate.predicted_us * (1 + CROWDING * supplied[niche])

    return sorted(candidates, key=crowded_us)
