"""Times a bundle's kernel beside vLLM's, as the engine would run each."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

import torch

FIRST_ROUNDS, MOST_ROUNDS = 3, 7
_HOST_CALLS = 3
_MARGIN = 0.98  # a smaller gain is within the noise of a timing
_CLEAR = 1.03  # a ratio that is so far from the margin needs no further rounds

Calls = Sequence[Callable[[], object]]


class Timing(NamedTuple):
    """One call's time on the GPU, and the time that the host takes to launch it."""

    tuned_us: float
    stock_us: float
    tuned_host_us: float
    stock_host_us: float

    @property
    def wins_in_graph(self) -> bool:
        return self.tuned_us < _MARGIN * self.stock_us

    @property
    def wins_eagerly(self) -> bool:
        """Outside a graph, the gain must also pay for a slower launch."""
        extra_host_us = max(self.tuned_host_us - self.stock_host_us, 0)
        return self.tuned_us + extra_host_us < _MARGIN * self.stock_us


class Timer:
    """Replays CUDA graphs of the two sides alternately, each from a cold L2."""

    def __init__(self, device: torch.device) -> None:
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._flush = torch.zeros(l2_bytes, dtype=torch.int32, device=device)  # four times the L2
        # cuBLAS keeps a workspace for each stream, but the default one cannot be captured.
        self._stream = torch.cuda.current_stream(device)
        if self._stream == torch.cuda.default_stream(device):
            self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # a pool lives only as long as its graphs

    def compare(self, tuned: Calls, stock: Calls) -> Timing:
        """Each side has a call for each of several layers, so that weights come from memory."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # Eager calls come first: they compile and allocate what a capture could not.
            host_us = [_host_us(calls[0]) for calls in (tuned, stock)]
            self._graphs = [self._capture(calls) for calls in (tuned, stock)]
            rounds = self._rounds_ms(FIRST_ROUNDS)
            if not _is_clear(rounds[1:]):  # a graph's first replay also uploads it
                rounds += self._rounds_ms(MOST_ROUNDS - FIRST_ROUNDS)
        tuned_us, stock_us = (median(side) * 1e3 / len(tuned) for side in zip(*rounds, strict=True))
        return Timing(tuned_us, stock_us, *host_us)

    def _rounds_ms(self, count: int) -> list[list[float]]:
        rounds = [[self._replay(graph) for graph in self._graphs] for _ in range(count)]
        torch.cuda.synchronize()
        return [[elapsed_ms() for elapsed_ms in sides] for sides in rounds]

    def _capture(self, calls: Calls) -> torch.cuda.CUDAGraph:
        """Not with `torch.cuda.graph`, which would empty PyTorch's cache each time."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph) -> Callable[[], float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._flush.max()  # it also keeps the GPU busy while the host launches the graph
        start.record()
        graph.replay()
        end.record()
        return partial(start.elapsed_time, end)


def _is_clear(rounds: list[list[float]]) -> bool:
    """Whether the bundle won in all of them by far, or lost in all."""
    ratios = [tuned / stock / _MARGIN for tuned, stock in rounds]
    return max(ratios) < 1 / _CLEAR or min(ratios) > _CLEAR


def _host_us(call: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_HOST_CALLS):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return min(seconds) * 1e6
