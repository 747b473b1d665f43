"""Chooses a kernel for each m: the winner at a tuned m, and elsewhere the likely fastest."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

from tiletune.export.estimates import Estimate, Estimator
from tiletune.export.winners import Timing, Tuned
from tiletune.space.config import Config
from tiletune.space.problem import MAX_EXTENT, Problem
from tiletune.studies.search.sizes import bucket_ends, resized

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
        timing: The winner, if this is the route of a tuned m.
        columns: The first n, the last and its multiple, if n varies too.
    """

    first: int
    last: int
    multiple: int
    config: Config
    timing: Timing | None = None
    columns: tuple[int, ...] = ()

    def holds(self, m: int) -> bool:
        return self.first <= m <= self.last and m % self.multiple == 0


@dataclass(frozen=True)
class RoutedProblem:
    """A problem at any m, with its routes. A call takes the first route that holds its m.

    Attributes:
        any_n: It is a row-major TRMM whose n varies too, as its routes' `columns` say.
    """

    problem: Problem
    routes: tuple[Route, ...]
    any_n: bool = False

    @property
    def extents(self) -> tuple[int, ...]:
        """The m, n and k of its row-major form, with 0 for those that follow the routes' m.

        With `any_n`, k is -1. No call has that k, so a library of 0.1.0 passes the record over.
        """
        if self.any_n:
            return 0, 0, -1
        one = self.problem.row_major
        other = one if one.sizes else resized(self.problem, 1 + (self.problem.m == 1)).row_major
        pairs = ((one.m, other.m), (one.n, other.n), (one.k, other.k))
        return tuple(mine if mine == theirs else 0 for mine, theirs in pairs)

    @property
    def free_side(self) -> str | None:
        """Which extent of the row-major form the routes' m is; None for a list of sizes."""
        return "mnk"[self.extents.index(0)] if 0 in self.extents else None


def plan_products(tuned: Tuned) -> list[RoutedProblem]:
    """Route every m of each tuned problem. Between tuned sizes, any verified kernel may serve."""
    estimator, shipped = Estimator(tuned), {winner.kernel for winner in tuned.winners}
    products = []
    for own in tuned.by_product:
        routes = [Route(w.problem.m, w.problem.m, 1, w.config, w) for w in own]
        if not own[0].problem.sizes:
            kernels = {
                kernel: timings for winner in own for kernel, timings in tuned.alike(winner).items()
            }
            routes += _between(tuned, estimator, own, kernels, shipped)
        products.append(RoutedProblem(own[0].problem, tuple(routes)))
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
        return ranked_configs(estimates, shipped)

    @cache
    def shortlist(m: int) -> list[str]:
        return [config.kernel_name for config in ranking(m, kernels)[:SHORTLIST]]

    key = winners[0].problem.series
    own = [  # the fastest at any size of this product
        name
        for name, timings in kernels.items()
        if any(t.slowdown == 1 and t.problem.series == key for t in timings)
    ]
    routes: list[Route] = []
    ranked: list[Config] = []
    for below, last in pairwise(bucket_ends([winner.problem for winner in winners], 32)):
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


def ranked_configs(estimates: Sequence[Estimate], shipped: Collection[str]) -> list[Config]:
    """Return the fastest first. A kernel that the bundle lacks so far must gain a little."""

    def cost(estimate: Estimate) -> float:
        return estimate.cost * (1 if estimate.config.kernel_name in shipped else WORTH_SHIPPING)

    return [estimate.config for estimate in sorted(estimates, key=cost)]


def odd_ends(first: int, last: int, multiple: int) -> list[int]:
    """Return a number's first and last multiple in a span, and its first and last odd one.

    A kernel that is legal at these is legal at all of its multiples there, because rules bound a
    size or ask that something divide it.
    """
    low, high = -(-first // multiple), last // multiple
    return [end * multiple for end in {low, low | 1, high - 1 | 1, high} if low <= end <= high]


def _cover(
    tuned: Tuned, like: Problem, first: int, last: int, ranked: Sequence[Config]
) -> Iterator[tuple[int, Config]]:
    """Yield the best kernel for a bucket, then the best for the sizes that it cannot take."""
    probes = {each: [resized(like, m) for m in odd_ends(first, last, each)] for each in MULTIPLES}
    for config in ranked:
        legal = (
            m for m, ends in probes.items() if ends and all(tuned.allows(config, p) for p in ends)
        )
        if least := next(legal, None):
            yield least, config
            probes = {m: ends for m, ends in probes.items() if m < least}
        if not probes:
            return
