"""Which kernel each m gets: its winner at a tuned m, and elsewhere the likeliest legal one."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tiletune.serving.table import lookup_key
from tiletune.space.config import Config
from tiletune.space.problem import MAX_EXTENT, Problem
from tiletune.studies.shipping.estimates import Estimate, Estimator
from tiletune.studies.shipping.tuned import Timing, Tuned

MULTIPLES = (1, 2, 4, 8, 16)  # where m is contiguous in memory, it decides the alignment
CONTENDER = 1.15  # a kernel that was ever this close to a winner may serve other values of m
WORTH_SHIPPING = 1.03  # the gain for which one more kernel is added
FINELY_UP_TO = 1 << 14  # or to the largest tuned m; beyond that, a bucket is an octave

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
    winners = tuned.winners
    by_product: dict[Hashable, list[Timing]] = defaultdict(list)
    for winner in sorted(winners, key=lambda w: (w.problem.m, not w.problem.expert_counts)):
        by_product[lookup_key(winner.problem)].append(winner)
    estimator, shipped = Estimator(tuned), {winner.kernel for winner in winners}
    products = []
    for own in by_product.values():
        routes = [Route(w.problem.m, w.problem.m, 1, w.config, w) for w in own]
        if not own[0].problem.sizes:
            kernels = {
                kernel: timings
                for winner in own
                for kernel, timings in tuned.alike(winner).items()
                if kernel in shipped or any(t.slowdown < CONTENDER for t in timings)
            }
            routes += _between(tuned, estimator, own, list(kernels.values()), shipped)
        products.append(Product(own[0].problem, tuple(routes)))
    return products


def _between(
    tuned: Tuned,
    estimator: Estimator,
    winners: Sequence[Timing],
    kernels: Sequence[Sequence[Timing]],
    shipped: set[str],
) -> list[Route]:
    least, most = winners[0].problem.m, winners[-1].problem.m
    routes: list[Route] = []
    ranked: list[Config] = []
    for below, last in pairwise(_edges([winner.problem for winner in winners])):
        like = next((w for w in winners if w.problem.m >= last), winners[-1])
        if last <= 2 * max(FINELY_UP_TO, most):
            problem = resized(like.problem, last)
            estimates = [e for each in kernels if (e := estimator.estimate(each, problem))]
            ranked = _ranked(estimates, shipped)
            if not least <= 2 * last <= 4 * most:
                limit_us = FAR_SLACK * tuned.hardware.roofline_us(problem) + FAR_SLACK_US
                ranked = [c for c in ranked if estimator.predict_us(c, problem) < limit_us]
        won = [like.config] if like.problem.m == last else []
        for multiple, config in _cover(tuned, like.problem, below + 1, last, won + ranked):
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


def _edges(tuned: Sequence[Problem]) -> list[int]:
    """Where buckets end. Tiles are multiples of 8, and experts' rows blur every edge."""
    edges, finely_up_to = [0], max(FINELY_UP_TO, tuned[-1].m)
    per_octave = 2 if tuned[0].has_experts else 16
    while edges[-1] < MAX_EXTENT:
        octave = 1 << edges[-1].bit_length() >> 1
        step = octave if edges[-1] >= finely_up_to else max(8, octave // per_octave)
        edges.append(min(edges[-1] + step, MAX_EXTENT))
    return sorted({*edges, *(problem.m for problem in tuned)})
