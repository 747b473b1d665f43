"""Which kernel each m gets: its winner at a tuned m, and elsewhere the likeliest legal one."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

from tiletune.export.estimates import Estimate, Estimator
from tiletune.export.winners import Timing, Tuned
from tiletune.serving.table import lookup_key
from tiletune.space.config import Config
from tiletune.space.problem import MAX_EXTENT, Problem

MULTIPLES = (1, 2, 4, 8, 16)  # where m is contiguous in memory, it decides the alignment
WORTH_SHIPPING = 1.02  # the gain for which one more kernel is added
SHORTLIST = 8  # kernels from each of four points of an octave, which compete for its buckets
RANKED_UP_TO = 1 << 14

# Beyond a factor of two from the tuned range, a kernel serves only while the cost model puts it
# near the roofline. Tiles that won at 16 rows would be several times slower than cuBLAS at 4,096.
FAR_SLACK, FAR_SLACK_US = 2, 10


@dataclass(frozen=True)
class Route:
    """The configuration for the multiples of `multiple` from `first` to `last`.

    Attributes:
        timing: The winner that it is, at a tuned m.
    """

    first: int
    last: int
    multiple: int
    config: Config
    timing: Timing | None = None

    def holds(self, m: int) -> bool:
        return self.first <= m <= self.last and m % self.multiple == 0


@dataclass(frozen=True)
class Product:
    """A problem at any m. The first of its routes that holds an m is the one to take."""

    problem: Problem
    routes: tuple[Route, ...]

    @property
    def extents(self) -> tuple[int, ...]:
        """The m, n and k of its row-major form, with 0 for those that follow the routes' m."""
        one = self.problem.row_major
        other = one if one.sizes else resized(self.problem, 1 + (self.problem.m == 1)).row_major
        pairs = ((one.m, other.m), (one.n, other.n), (one.k, other.k))
        return tuple(mine if mine == theirs else 0 for mine, theirs in pairs)

    @property
    def free_side(self) -> str | None:
        """What the routes' m is in the row-major form. A list of sizes has none."""
        return "mnk"[self.extents.index(0)] if 0 in self.extents else None


def resized(problem: Problem, m: int) -> Problem:
    return replace(problem, m=m, k=m if problem.side == "left" else problem.k)


def plan_products(tuned: Tuned) -> list[Product]:
    """Kernels that won nowhere may serve the values of m between the tuned ones."""
    estimator, shipped = Estimator(tuned), {winner.kernel for winner in tuned.winners}
    products = []
    for own in tuned.by_product:
        routes = [Route(w.problem.m, w.problem.m, 1, w.config, w) for w in own]
        if not own[0].problem.sizes:
            kernels = {
                kernel: timings for winner in own for kernel, timings in tuned.alike(winner).items()
            }
            routes += _between(tuned, estimator, own, kernels, shipped)
        products.append(Product(own[0].problem, tuple(routes)))
    return products


def _between(
    tuned: Tuned,
    estimator: Estimator,
    winners: Sequence[Timing],
    kernels: Mapping[str, Sequence[Timing]],
    shipped: set[str],
) -> list[Route]:
    least, most = winners[0].problem.m, winners[-1].problem.m

    def like(m: int) -> Timing:
        return next((winner for winner in winners if winner.problem.m >= m), winners[-1])

    def ranking(m: int, names: Iterable[str]) -> list[Config]:
        problem = resized(like(m).problem, m)
        estimates = estimator.estimates((kernels[name] for name in names), problem)
        if not least <= 2 * m <= 4 * most:
            limit_us = FAR_SLACK * tuned.hardware.roofline_us(problem) + FAR_SLACK_US
            estimates = [estimate for estimate in estimates if estimate.model_us < limit_us]
        return _ranked(estimates, shipped)

    @cache
    def shortlist(m: int) -> list[str]:
        return [config.kernel_name for config in ranking(m, kernels)[:SHORTLIST]]

    key = lookup_key(winners[0].problem)
    own = [  # the fastest at any size of this product
        name
        for name, timings in kernels.items()
        if any(t.slowdown == 1 and lookup_key(t.problem) == key for t in timings)
    ]
    routes: list[Route] = []
    ranked: list[Config] = []
    for below, last in pairwise(bucket_ends(winners, 32)):
        if last <= max(RANKED_UP_TO, 4 * most):  # beyond it, the last ranking holds
            top = 1 << (last - 1).bit_length()
            points = {min(max(1, top * eighths // 8), MAX_EXTENT) for eighths in (5, 6, 7, 8)}
            near = (name for point in sorted(points) for name in shortlist(point))
            ranked = ranking(last, dict.fromkeys((*near, *own)))
        winner = like(last)
        won = [winner.config] if winner.problem.m == last else []
        for multiple, config in _cover(tuned, winner.problem, below + 1, last, won + ranked):
            shipped.add(config.kernel_name)
            _extend(routes, Route(below + 1, last, multiple, config))
    return routes


def _extend(routes: list[Route], new: Route) -> None:
    """Lengthen an equal route, unless that would take it ahead of one for a wider multiple."""
    for place, old in reversed(list(enumerate(routes))):
        if old.multiple > new.multiple:
            break
        if (old.last + 1, old.multiple, old.config) == (new.first, new.multiple, new.config):
            routes[place] = replace(old, last=new.last)
            return
    routes.append(new)


def _ranked(estimates: Sequence[Estimate], shipped: Collection[str]) -> list[Config]:
    def cost(estimate: Estimate) -> float:
        return estimate.cost * (1 if estimate.config.kernel_name in shipped else WORTH_SHIPPING)

    return [estimate.config for estimate in sorted(estimates, key=cost)]


def _cover(
    tuned: Tuned, like: Problem, first: int, last: int, ranked: Sequence[Config]
) -> Iterator[tuple[int, Config]]:
    """The best kernel, and then for the sizes that it cannot take, the best that can.

    A kernel is taken for legal on a bucket's multiples of a number if it is on the first and the
    last odd one of them. Rules bound m, or ask that something divide it.
    """
    probes = {}
    for multiple in MULTIPLES:
        low, high = -(-first // multiple), last // multiple
        ends = {low, low | 1, high - 1 | 1, high}
        probes[multiple] = [resized(like, e * multiple) for e in ends if low <= e <= high]
    for config in ranked:
        legal = (
            m for m, ends in probes.items() if ends and all(tuned.allows(config, p) for p in ends)
        )
        if least := next(legal, None):
            yield least, config
            probes = {m: ends for m, ends in probes.items() if m < least}
        if not probes:
            return


def bucket_ends(winners: Sequence[Timing], per_octave: int) -> list[int]:
    """Tiles are multiples of 8, and experts' rows blur every edge."""
    tuned = [winner.problem for winner in winners]
    edges, finely_up_to = [0], 2 * tuned[-1].m
    per_octave = 2 if tuned[0].has_experts else per_octave
    while edges[-1] < MAX_EXTENT:
        octave = 1 << edges[-1].bit_length() >> 1
        step = octave if edges[-1] >= finely_up_to else max(8, octave // per_octave)
        edges.append(min(edges[-1] + step, MAX_EXTENT))
    return sorted({*edges, *(problem.m for problem in tuned)})
