"""Chooses the 4-bit layers to take, by what they do together to a step of each size.

Such a layer cannot go back to vLLM at the sizes where it loses. So one shape's gain may pay for
another's loss at the same size, but a gain at one size never pays for a loss at another.
"""

import math
import os
from collections.abc import Mapping, Sequence
from statistics import fmean

from tiletune.errors import TiletuneError
from tiletune.integrations.vllm.timing import Timing

LIMIT_VARIABLE = "TILETUNE_MAX_SLOWDOWN"
_USUAL_LIMIT_PERCENT = 1.0  # the noise of a timing
_LEAST_GAIN = 0.02


def slowdown_limit_percent() -> float:
    """By how much the 4-bit products of a step may get slower, at any size."""
    text = os.environ.get(LIMIT_VARIABLE) or str(_USUAL_LIMIT_PERCENT)
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not percent >= 0:
        raise TiletuneError(f"{LIMIT_VARIABLE} is {text!r}; give a percentage from 0 up, such as 5")
    return percent


class Steps:
    """The time that the 4-bit products of a step take.

    Args:
        timings: For the key of each group of equal layers, by m. All have the same sizes.
        counts: The layers of each group.
        graph_tokens: The size of the largest CUDA graph, or 0.
    """

    def __init__(
        self,
        timings: Mapping[str, Mapping[int, Timing]],
        counts: Mapping[str, int],
        graph_tokens: int,
    ) -> None:
        self._timings, self._counts, self._graph_tokens = timings, counts, graph_tokens
        self._sizes = sorted(next(iter(timings.values()), ()))

    def decline(self, limit_percent: float) -> dict[str, str]:
        """Returns the reason for each key that must stay with vLLM."""
        gaining = [key for key in self._timings if self._gains(key)]
        reasons = {
            key: "it was timed no faster than vLLM over all sizes"
            for key in self._timings
            if key not in gaining
        }
        taken = list(gaining)
        while taken:
            percent, worst = max((self._slowdown_percent(taken, m), m) for m in self._sizes)
            if percent <= limit_percent:
                break
            _, key = min(
                (self._slowdown_percent([each for each in taken if each != key], worst), key)
                for key in taken
            )
            taken.remove(key)
            needed = max(self._slowdown_percent(gaining, m) for m in self._sizes)
            reasons[key] = (
                f"the 4-bit products of a step would take {percent:.1f}% longer at m = {worst}; "
                f"{LIMIT_VARIABLE}={math.ceil(needed)} accepts that"
            )
        return reasons

    def _gains(self, key: str) -> bool:
        """Each doubling of m counts once, however many graphs it has."""
        powers = [m for m in self._sizes if m.bit_count() == 1]
        timings = [self._timings[key][m] for m in powers]
        return fmean(each.tuned_us / each.stock_us for each in timings) < 1 - _LEAST_GAIN

    def _slowdown_percent(self, taken: Sequence[str], m: int) -> float:
        return 100 * (self._time_us(taken, m) / self._time_us((), m) - 1)

    def _time_us(self, taken: Sequence[str], m: int) -> float:
        """Outside a graph, a step lasts as long as the slower of the GPU and the host."""
        gpu_us = host_us = 0.0
        for key, timings in self._timings.items():
            timing, count = timings[m], self._counts[key]
            gpu_us += count * (timing.tuned_us if key in taken else timing.stock_us)
            host_us += count * (timing.tuned_host_us if key in taken else timing.stock_host_us)
        return gpu_us if m <= self._graph_tokens else max(gpu_us, host_us)
