"""The lines that say, at the start, which layers the plug-in took and why not the others."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from tiletune.integrations.vllm.repacked_router import RepackedRouter
from tiletune.integrations.vllm.router import Route, Router

_MOST_NAMES = 3


def describe_routes(router: Router) -> str:
    """Who computes each size of a group of layers."""
    spans = defaultdict(list)
    for outcome, group in groupby(router.sizes, lambda m: _outcome(router, m)):
        first, *rest = group
        spans[outcome].append(f"{first}-{rest[-1]}" if rest else str(first))
    parts = [f"{outcome} at m = {', '.join(sizes)}" for outcome, sizes in sorted(spans.items())]
    if isinstance(router, RepackedRouter):
        parts = list(_describe_repacked(router))
    names = shorten(site.name for site in router.sites)
    return f"{names}, n = {router.problem.n}, k = {router.problem.k}: {'; '.join(parts)}"


def describe_left(reasons: Mapping[str, str]) -> Iterator[str]:
    """A line for each reason, given each layer's."""
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    for reason, layers in names.items():
        yield f"{shorten(layers)}: left to vLLM, because {reason}"


def shorten(names: Iterable[str]) -> str:
    """Such as `model.layers.*.mlp.down_proj (32)`."""
    patterns = [re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names]
    distinct = list(dict.fromkeys(patterns))
    more = ", ..." if len(distinct) > _MOST_NAMES else ""
    return f"{', '.join(distinct[:_MOST_NAMES])}{more} ({len(patterns)})"


def _describe_repacked(router: RepackedRouter) -> Iterator[str]:
    yield f"left to vLLM, because {router.declined}" if router.declined else "taken at every m"
    if speeds := [(each.stock_us / each.tuned_us, m) for m, each in router.timings.items()]:
        (least, worst), (most, best) = min(speeds), max(speeds)
        yield f"from {least:.2f} times vLLM's speed at m = {worst} to {most:.2f} at m = {best}"


def _outcome(router: Router, m: int) -> str:
    if route := router.route(m):
        return "taken" if route is Route.ALL else "taken in CUDA graphs"
    if m in router.timings:
        return "timed no faster than vLLM"
    plan = router.plan(m)
    return "tuned slower than cuBLAS" if plan and plan.faster_vendor else "untuned"
