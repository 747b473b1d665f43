"""The default sampler: expected improvement on the cost model, corrected by what was measured."""

import heapq
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace

from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.ranking import Candidate, candidates, rank
from tiletune.space.target import Hardware
from tiletune.studies.samplers.base import Allowance, RowSampler
from tiletune.studies.samplers.surrogate import NOISE, Surrogate
from tiletune.studies.samplers.transfer import Observations, TransferPool

# The share of the trials by the end of each round that may build. A round of nvcc takes half a
# minute however few its kernels, so it gets a second only if the trials fill its files.
CHEAP_ROUNDS, COSTLY_ROUNDS, LONG_COSTLY_ROUNDS = (0.2, 0.4, 0.6, 0.8), (0.6,), (0.3, 0.6)
SHORT_ROUNDS = (0.15, 0.25, 0.35, 0.45, 0.6, 0.8)  # where a search is likely to end early
LONG_TRIALS = 400
LATER_SHARE = 0.1  # of the trials, in each later round, whose rows need no build
POOL = 600  # the best-ranked kernels, among which the surrogate chooses
BORROWED = 5  # of each similar problem's fastest rows, whatever the model thinks of them
RELAUNCHED = 4  # the fastest kernels, whose other launches may be chosen
SUGGESTED_SHARE = 0.25  # of a round, for the rows that a family draws from other problems' trials
BUILD_PRICE = 0.003  # a kernel must promise this much more for each second of its build


class ModelSampler(RowSampler):
    """Chooses among all rows in its early rounds, and among built kernels in the later ones.

    Once `may_stop_after` trials have worked, it proposes nothing if a whole round is expected to
    gain less than the noise of a timing. Where the cost model ranks well, the process expects too
    much, so there it also stops after a round that did gain less than that.
    """

    def __init__(
        self,
        spaces: Sequence[Space],
        hardware: Hardware,
        transfer: TransferPool,
        trials: int,
        seed: int,
        first: Iterable[Config] = (),
        may_stop_after: float = math.inf,
    ) -> None:
        super().__init__(spaces, first)
        self._trials, self._seed, self._may_stop_after = trials, seed, may_stop_after
        self._families = {
            name: _FamilySearch(space, hardware, transfer, trials)
            for name, space in self.spaces.items()
        }
        self._is_brief = may_stop_after < math.inf and all(
            space.family.ranks_well(space.problem) for space in spaces
        )
        shares: tuple[float, ...] = SHORT_ROUNDS if self._is_brief else CHEAP_ROUNDS
        if not any(space.family.builds_quickly for space in spaces):
            shares = COSTLY_ROUNDS if trials < LONG_TRIALS else LONG_COSTLY_ROUNDS
        self._round_ends = [math.ceil(trials * share) for share in shares]

    def observe(self, config: Config, score_us: float | None) -> None:
        super().observe(config, score_us)
        if config.family in self._families:
            self._families[config.family].observe(config, score_us)

    def _propose(self, allowance: Allowance) -> list[Config]:
        timed = sum(score_us is not None for score_us in self.scores_us.values())
        if self._is_brief and timed >= self._may_stop_after and self._has_stalled():
            return []
        choices = self._next_round(allowance)
        # Rounds are taken or left whole. Dropping only their least promising rows lost more on
        # the recordings than it saved, since those are where the cost model is most often wrong.
        if timed >= self._may_stop_after and sum(gain for gain, _ in choices) < NOISE:
            return []
        return [config for _, config in choices]

    def _has_stalled(self) -> bool:
        """Whether the last round, if it was not the first, gained less than the noise."""
        scores_us = [score_us or math.inf for score_us in self.scores_us.values()]
        start = max((end for end in self._round_ends if end < len(scores_us)), default=0)
        return start > 0 and min(scores_us[:start]) < (1 + NOISE) * min(scores_us)

    def _next_round(self, allowance: Allowance) -> list[tuple[float, Config]]:
        done = len(self.scores_us)
        end = next((end for end in self._round_ends if end > done), None)
        if end is not None and (batch := self._choose(end - done, allowance, may_build=True)):
            return batch
        count = math.ceil(self._trials * LATER_SHARE)
        return self._choose(count, allowance, may_build=False) or self._choose(
            count, allowance, may_build=True
        )

    def _choose(
        self, count: int, allowance: Allowance, may_build: bool
    ) -> list[tuple[float, Config]]:
        """Return up to `count` rows, each with its expected gain.

        The cost models of two families need not agree, so an untried family gets a share.
        """
        rng = random.Random(f"{self._seed}/{len(self.scores_us)}")
        streams = [
            family.promising(self.scores_us, allowance.built, may_build, count, rng)
            for family in self._families.values()
        ]
        cheapness = [family.space.family.build_s**-0.5 for family in self._families.values()]
        suggested = math.ceil(count * SUGGESTED_SHARE) if may_build else 0
        offered: list[Iterable[tuple[float, Candidate]]] = [
            family.suggested(suggested) for family in self._families.values()
        ]
        offered += [
            itertools.islice(stream, math.ceil(count * share / sum(cheapness)))
            for stream, share, family in zip(
                streams, cheapness, self._families.values(), strict=True
            )
            if not family.tried_kernels
        ]
        offered.append(heapq.merge(*streams, key=lambda pair: -pair[0]))
        batch: list[tuple[float, Config]] = []
        left_s = allowance.build_s
        for gain, candidate in itertools.chain.from_iterable(offered):
            config = candidate.config
            if any(config == chosen for _, chosen in batch):
                continue
            cost_s = self.spaces[config.family].family.build_s
            cost_s *= config.kernel_name not in allowance.built
            if cost_s <= left_s or not (batch or any(self.scores_us.values())):
                batch.append((gain, config))
                left_s = max(0, left_s - cost_s)
            if len(batch) == count:
                break
        return batch


class _FamilySearch:
    """One space's candidates, and what has been learned of them."""

    def __init__(
        self, space: Space, hardware: Hardware, transfer: TransferPool, trials: int
    ) -> None:
        self.space, self._hardware, self._transfer = space, hardware, transfer
        self.tried_kernels: dict[str, set[Hashable]] = defaultdict(set)  # their launches' effects
        self._pool = rank([space], hardware, max(POOL, trials))
        self._surrogate = Surrogate(space)
        self._own = transfer.begin(space)
        self._offered: dict[Config, Candidate] = {}
        self._estimates: dict[Config, Candidate] = {}  # of legal rows from outside the pool
        self._unlearned: list[tuple[Config, float]] = []  # an earlier run's, to estimate together
        self._launches: dict[str, dict[Hashable, Config]] = {}

    def observe(self, config: Config, score_us: float | None) -> None:
        self.tried_kernels[config.kernel_name].add(self._effect(config))
        if score_us is not None and config in self._offered:
            self._own.trials.append((self._offered[config], score_us))
        elif score_us is not None:
            self._unlearned.append((config, score_us))

    def promising(
        self,
        tried: dict[Config, float | None],
        built: AbstractSet[str],
        may_build: bool,
        count: int,
        rng: random.Random,
    ) -> Iterator[tuple[float, Candidate]]:
        """Yield untried rows for a round of `count`, each with its gain, the largest first."""
        configs = [config for config, _ in self._unlearned]
        estimated = candidates(self.space, configs, self._hardware)
        self._own.trials += zip(estimated, (us for _, us in self._unlearned), strict=True)
        self._unlearned.clear()

        near = self._transfer.near(self.space, self._own)
        kernels = {c.config.kernel_name: c for c in (*self._pool, *reversed(self._borrow(near)))}
        options = [
            candidate
            for name, candidate in kernels.items()
            if name not in self.tried_kernels and (may_build or name in built)
        ]
        if not (options := options + self._other_launches()):
            return
        best_us = min(filter(None, tried.values()), default=None)
        price = BUILD_PRICE * self.space.family.build_s
        prices = [price * (c.config.kernel_name not in built) for c in options]
        observed = [self._own, *near]
        for choice in self._surrogate.choose(observed, options, prices, best_us, count, rng):
            self._offered[choice[1].config] = choice[1]
            yield choice

    def suggested(self, count: int) -> list[tuple[float, Candidate]]:
        """Return the untried among the family's first `count` legal suggestions, with no gain."""
        space, found = self.space, dict[str, Candidate]()
        alike: dict[Hashable, list[Config]] = defaultdict(list)
        for values in space.family.suggest(space.problem, self._transfer.timed):
            if len(found) == count:
                break
            for kernel in () if alike else space.kernels:
                alike[tuple(getattr(kernel, name) for name in values)].append(kernel)
            if kernels := alike.get(tuple(values.values())):
                (best,) = rank([replace(space, kernels=tuple(kernels))], self._hardware, 1)
                found[best.config.kernel_name] = best
        return [(0.0, each) for name, each in found.items() if name not in self.tried_kernels]

    def _borrow(self, near: Sequence[Observations]) -> list[Candidate]:
        """Return other problems' fastest rows, as far as they are legal here."""
        fastest = [c.config for observations in near for c, _ in observations.digest()[:BORROWED]]
        return self._estimated(
            [row for row in fastest if row in self._estimates or self.space.holds(row)]
        )

    def _other_launches(self) -> list[Candidate]:
        """Return the untried launches of the fastest kernels that have some."""
        ordered = sorted(self._own.trials, key=lambda trial: trial[1])
        kernels = {candidate.config.kernel_name: candidate.config for candidate, _ in ordered}
        left = filter(None, map(self._untried_launches, kernels.values()))
        rows = [row for some in itertools.islice(left, RELAUNCHED) for row in some]
        return self._estimated(rows)

    def _untried_launches(self, kernel: Config) -> list[Config]:
        """Return the plainest launch for each effect that was not tried."""
        name = kernel.kernel_name
        if name not in self._launches:
            rows = self.space.launches(kernel) if self.space.holds(kernel) else []
            self._launches[name] = {self._effect(row): row for row in reversed(rows)}
        tried = self.tried_kernels[name]
        return [row for effect, row in self._launches[name].items() if effect not in tried]

    def _estimated(self, rows: Sequence[Config]) -> list[Candidate]:
        """Return the rows with their estimates. The cost model is called once, for the new ones."""
        new = [row for row in rows if row not in self._estimates]
        self._estimates.update(zip(new, candidates(self.space, new, self._hardware), strict=True))
        return [self._estimates[row] for row in rows]

    def _effect(self, config: Config) -> Hashable:
        return self.space.family.launch_effect(config, self.space.problem, self._hardware)
