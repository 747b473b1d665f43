"""Decides, for each call of a group of equal layers, whether the bundle computes it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tiletune.integrations.vllm.timing import Timing
from tiletune.serving.dispatcher import Dispatcher
from tiletune.serving.library import Plan

if TYPE_CHECKING:
    from tiletune.integrations.vllm.site import Operands, Site


class Route(IntEnum):
    """Which calls of one size go to the bundle.

    None takes only eager calls: vLLM warms its own kernel up with those before it captures one.
    """

    NONE = 0
    IN_GRAPHS = 1
    ALL = 2


class Router:
    """The layers that have one key, and their timings.

    Attributes:
        sizes: The values of m at which they are timed and recorded, in order.
        dispatcher: The bundle, if there is one.
        note_call: Is told the m of every call, while the engine records.
    """

    def __init__(self, sites: Sequence[Site], sizes: Sequence[int], device: torch.device) -> None:
        self.sites, self.sizes, self.device = list(sites), sizes, device
        self.key, self.problem = sites[0].key, sites[0].problem
        self.dispatcher: Dispatcher | None = None
        self.timings: dict[int, Timing] = {}
        self.note_call: Callable[[int], None] | None = None
        self._routes: dict[int, Route] = {}

    def takes(self, m: int) -> bool:
        """Whether the bundle computes this call. Every call pays for it: keep it short."""
        if self.note_call:
            self.note_call(m)
        if (route := self._routes.get(m)) is None:
            route = self._routes[m] = self.route(m)
        if route is Route.IN_GRAPHS:
            return bool(torch.cuda.is_current_stream_capturing())
        return route is Route.ALL

    def run_tuned(self, site: Site, operands: Operands) -> Tensor:
        assert self.dispatcher is not None
        return site.tuned(self.dispatcher, operands)

    def route(self, m: int) -> Route:
        """A size that was not timed is taken only if the timed sizes on both sides of it are."""
        above = bisect_left(self.sizes, m)
        if m < self.sizes[0] or above == len(self.sizes) or not self.has_kernel(m):
            return Route.NONE
        around = self.sizes[above - (self.sizes[above] != m) : above + 1]
        return min(_route(self.timings.get(size)) for size in around)

    def has_kernel(self, m: int) -> bool:
        """Whether the bundle has one that the tuner did not find slower than cuBLAS."""
        plan = self.plan(m)
        return plan is not None and not plan.faster_vendor

    def plan(self, m: int) -> Plan | None:
        if self.dispatcher is None:
            return None
        return self.dispatcher.library.plan(replace(self.problem, m=m), self.device.index)


def _route(timing: Timing | None) -> Route:
    if timing is None or not timing.wins_in_graph:
        return Route.NONE
    return Route.ALL if timing.wins_eagerly else Route.IN_GRAPHS
