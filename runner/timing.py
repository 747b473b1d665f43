"""Timing as an engine runs: graphs of launches on operands that are not in the L2."""

import math
import operator
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tiletune.runner.clocks import met_other_load
from tiletune.runner.driver import Graph, Memory, Stopwatch
from tiletune.runner.operands import Launch, Operands
from tiletune.runner.result import Result
from tiletune.runner.support.kernels import Support, Sweep
from tiletune.space.workload import traffic_bytes

SCREEN_SAMPLES = 3
SCREEN_GRAPH_US = 400.0
LONG_GRAPH_US = 1500.0  # such a graph is replayed again only if it may win
HOPELESS, HOPELESS_IF_LONG = 1.1, 1.04  # times the best so far
MOST_DRIFT = 1.6  # the power cap has been seen to slow a control kernel 1.42-fold
FINAL_ROUNDS, STEADY_ROUNDS = 15, 9  # at the power cap, and below it, where the clock holds
FINAL_GRAPH_US = 2000.0  # long enough that the gap between two graphs is about 0.15% of it
STEADY_GRAPH_US = 1000.0  # below the power cap, where shorter graphs choose as well
MOST_LAUNCHES = 2048
BURST_ROUNDS = 6
BURST_IDLE = 1.5  # times a burst's length, which keeps the mean power far below the cap


@dataclass(frozen=True)
class Batch:
    """A graph of launches that go through every set and routing equally often."""

    graph: Graph
    launches: int


def corrected_for_drift(timed: Result, score_us: float) -> Result:
    """With the score that the control implies, unless something other than the clock slowed that.

    Another program's time slice in the control's sample would make any kernel look the fastest.
    """
    drift = timed.time_us / score_us
    return timed if met_other_load(timed) or drift > MOST_DRIFT else replace(timed, drift=drift)


def drifts(samples: Sequence[Sequence[float]]) -> list[float]:
    """For contenders timed alternately, each one's median over the time that its rounds imply.

    When the clock moves during a comparison, plain medians fall in different rounds.
    """
    paces = [statistics.geometric_mean(taken) for taken in zip(*samples, strict=True)]
    return [
        statistics.median(taken)
        / statistics.median(map(operator.truediv, taken, paces))
        / statistics.median(paces)
        for taken in samples
    ]


def drifts_with_bursts(
    sustained: Sequence[Sequence[float]], bursts: Sequence[Sequence[float]]
) -> list[float]:
    """As `drifts`, but each score then weighs both regimes equally."""

    def scores(samples: Sequence[Sequence[float]]) -> list[float]:
        return list(map(operator.truediv, map(statistics.median, samples), drifts(samples)))

    gains = list(map(operator.truediv, scores(sustained), scores(bursts)))
    usual = statistics.geometric_mean(gains)
    return [
        drift * math.sqrt(gain / usual)
        for drift, gain in zip(drifts(sustained), gains, strict=True)
    ]


class Timer:
    def __init__(self, operands: Operands, support: Support, memory: Memory) -> None:
        self._support = support
        self._cycle = operands.placement.cycle
        hardware = support.device.hardware
        self._floor_us = max(2.0, hardware.roofline_us(operands.problem))
        self._sweep = None
        if operands.placement.sets * traffic_bytes(operands.problem) < 2 * hardware.l2_bytes:
            # Too small to rotate out of the L2: each set is used once, after a sweep.
            self._sweep = Sweep(memory.allocate(2 * hardware.l2_bytes), hardware.l2_bytes // 8)
            support.stream.set_bytes(self._sweep.data, 0, 2 * hardware.l2_bytes)

    def screen(self, launch: Launch) -> list[float]:
        """A few samples, of a contender by itself."""
        batch = self.short_batch(launch)
        batch.graph.replay()  # also keeps the GPU busy while the first event is recorded
        watches = [self._start(batch) for _ in range(self._screen_samples(batch))]
        return [watch.read_us() / batch.launches for watch in watches]

    def screen_beside(
        self, launch: Launch, control: Batch, best_ratio: float
    ) -> tuple[list[float], float]:
        """A few samples, and their median ratio to the control's, which come between them.

        Under a power cap the clock sinks by a fifth within a second, so the first candidates
        would look best. Beside one fixed kernel, that cancels out. A candidate that is far from
        the best ratio so far gets one sample.
        """
        batch, samples, ratios = self.short_batch(launch), [], []
        hopeless = best_ratio * (HOPELESS if self._screen_samples(batch) > 1 else HOPELESS_IF_LONG)
        for rounds in (1, SCREEN_SAMPLES - 1):
            control.graph.replay()  # keeps the GPU busy while the first event is recorded
            pairs = [(self._start(batch), self._start(control)) for _ in range(rounds)]
            for ours, theirs in pairs:
                samples.append(ours.read_us() / batch.launches)
                ratios.append(samples[-1] / (theirs.read_us() / control.launches))
            if ratios[0] > hopeless:
                break
        return samples, statistics.median(ratios)

    def short_batch(self, launch: Launch) -> Batch:
        return self._capture(launch, SCREEN_GRAPH_US, self._floor_us)

    def interleave(
        self,
        launches: Sequence[Launch],
        rounds: int = FINAL_ROUNDS,
        graph_us: float = FINAL_GRAPH_US,
    ) -> list[list[float]]:
        """Samples of each contender, taken alternately so that all meet the same clocks."""
        batches = [self._capture(launch, graph_us, min(self.screen(launch))) for launch in launches]
        for batch in batches * 2:
            batch.graph.replay()
        watches = [self._round(batches, number) for number in range(rounds)]
        return _by_contender([self._read(batches, each) for each in watches])

    def bursts(self, launches: Sequence[Launch]) -> list[list[float]]:
        """As `interleave`, in short rounds with rests between them, so that the clock stays high.

        Kernels rank differently there than at the power cap, and engines run them both ways.
        """
        batches, samples = list(map(self.short_batch, launches)), []
        for number in range(BURST_ROUNDS):
            batches[0].graph.replay()  # keeps the GPU busy while the first event is recorded
            samples.append(self._read(batches, self._round(batches, number)))
            busy_us = sum(
                us * batch.launches for us, batch in zip(samples[-1], batches, strict=True)
            )
            time.sleep(BURST_IDLE * busy_us / 1e6)
        return _by_contender(samples)

    def _round(self, batches: Sequence[Batch], number: int) -> dict[int, Stopwatch]:
        """The order rotates and reverses, so that no contender always follows the same one."""
        order = [(number // 2 + place) % len(batches) for place in range(len(batches))]
        return {index: self._start(batches[index]) for index in order[:: -1 if number % 2 else 1]}

    def _read(self, batches: Sequence[Batch], watches: dict[int, Stopwatch]) -> list[float]:
        return [watches[index].read_us() / batch.launches for index, batch in enumerate(batches)]

    def _screen_samples(self, batch: Batch) -> int:
        return 1 if batch.launches * self._floor_us > LONG_GRAPH_US else SCREEN_SAMPLES

    def _capture(self, launch: Launch, graph_us: float, launch_us: float) -> Batch:
        wanted = 1 if self._sweep else min(MOST_LAUNCHES, graph_us / launch_us)
        count = self._cycle * math.ceil(wanted / self._cycle)

        def enqueue() -> None:
            for iteration in range(count):
                launch(iteration)

        return Batch(Graph(self._support.stream, enqueue), count)

    def _start(self, batch: Batch) -> Stopwatch:
        if self._sweep:
            self._support.run("sweep", self._sweep, self._support.blocks_for(self._sweep.count))
        return Stopwatch(self._support.stream, batch.graph.replay)


def _by_contender(rounds: Sequence[Sequence[float]]) -> list[list[float]]:
    return [list(samples) for samples in zip(*rounds, strict=True)]
