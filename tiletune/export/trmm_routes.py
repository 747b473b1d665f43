"""Chooses kernels for the TRMMs near the tuned ones in both m and n, as factorisations need."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from tiletune.export.estimates import Estimator
from tiletune.export.routes import MULTIPLES, Route, RoutedProblem, odd_ends, ranked_configs
from tiletune.export.winners import Timing, Tuned
from tiletune.space.config import Config
from tiletune.space.problem import MAX_EXTENT, Problem

Span = tuple[int, int]  # the first size and the last

_ALIGNED = MULTIPLES[-1]


def with_near_trmms(tuned: Tuned, products: Sequence[RoutedProblem]) -> list[RoutedProblem]:
    """Add each form of TRMM at any m and n. Those come last, so a tuned size keeps its winner."""
    forms: dict[str, list[Timing]] = defaultdict(list)
    for winner in tuned.winners:
        if winner.problem.kind == "trmm":
            forms[winner.problem.row_major.signature].append(winner)
    if not forms:
        return list(products)
    shipped = {route.config.kernel_name for product in products for route in product.routes}
    estimator = Estimator(tuned)
    near = (
        RoutedProblem(
            own[0].problem.row_major, tuple(_routes(tuned, estimator, own, shipped)), True
        )
        for own in forms.values()
    )
    return [*products, *near]


def _routes(
    tuned: Tuned, estimator: Estimator, winners: Sequence[Timing], shipped: set[str]
) -> Iterator[Route]:
    """Rank the verified kernels in each cell of an octave of m by an octave of n."""
    problems = [winner.problem.row_major for winner in winners]
    kernels = {name: timings for each in winners for name, timings in tuned.alike(each).items()}
    octaves = _octaves([each.m for each in problems]), _octaves([each.n for each in problems])
    for rows, columns in itertools.product(*octaves):
        middle = _sized(problems[0], _middle(rows), _middle(columns))
        won = [
            winner.config
            for winner, one in zip(winners, problems, strict=True)
            if rows[0] <= one.m <= rows[1] and columns[0] <= one.n <= columns[1]
            if winner.kernel in kernels  # one that failed elsewhere serves only where it won
        ]
        ranked = ranked_configs(estimator.estimates(kernels.values(), middle), shipped)
        for route in _cover(tuned, middle, rows, columns, won + ranked):
            shipped.add(route.config.kernel_name)
            yield route


def _octaves(tuned: Sequence[int]) -> list[Span]:
    """Split the sizes from half the smallest tuned one to twice the largest at powers of two."""
    first, last = -(-min(tuned) // 2), min(2 * max(tuned), MAX_EXTENT)
    ends = [1 << power for power in range(32) if first <= 1 << power < last]
    return [(below + 1, end) for below, end in itertools.pairwise([first - 1, *ends, last])]


def _middle(span: Span) -> int:
    """A size near the middle at which no kernel is out of the ranking for its alignment."""
    return max(_ALIGNED, sum(span) // 2 // _ALIGNED * _ALIGNED)


def _sized(like: Problem, m: int, n: int) -> Problem:
    return replace(like, m=m, n=n, k=m if like.side == "left" else n)


def _cover(
    tuned: Tuned, like: Problem, rows: Span, columns: Span, ranked: Sequence[Config]
) -> Iterator[Route]:
    """Yield the best kernel for a cell, then the best for the sizes that it cannot take."""

    @cache
    def probes(of_m: int, of_n: int) -> list[Problem]:
        corners = itertools.product(odd_ends(*rows, of_m), odd_ends(*columns, of_n))
        return [_sized(like, m, n) for m, n in corners]

    left = [
        (of_m, of_n)
        for of_m, of_n in itertools.product(MULTIPLES, repeat=2)
        if odd_ends(*rows, of_m) and odd_ends(*columns, of_n)
    ]
    for config in ranked:
        for of_m, of_n in tuple(left):
            if (of_m, of_n) in left and all(tuned.allows(config, p) for p in probes(of_m, of_n)):
                yield Route(*rows, of_m, config, columns=(*columns, of_n))
                left = [(x, y) for x, y in left if x < of_m or y < of_n]
