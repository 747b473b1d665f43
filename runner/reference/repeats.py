"""Finding races: a kernel must give the same bits on every launch, alone and in company.

A missing fence seldom shows while a kernel has the GPU to itself. It does when a kernel on another
stream delays its shared-memory accesses, which is how an engine runs it.
"""

from functools import partial

from cuda.bindings import driver as cu

from tiletune.runner.driver import Graph, Memory, Stopwatch, Stream, call
from tiletune.runner.operands import Launch, Operands
from tiletune.runner.support.kernels import THREADS, Checksum, Contend, Support

FEWEST_LAUNCHES, MOST_LAUNCHES = 2, 32  # alone, and as many again in company
BUDGET_US = 1000.0  # for those alone; a long launch has many tiles, each a chance to fail
CONTENTION = 3.0  # the neighbour's time, as a multiple of theirs. A kernel that does not fit waits
NEIGHBOUR_SMEM_BYTES = 2048  # with the 1 KiB that the driver adds to each block
_ALL_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100


class Neighbour:
    """A kernel that contends for every multiprocessor's shared memory, on a stream of its own."""

    def __init__(self, support: Support) -> None:
        self._support, self._stream = support, Stream(support.device.ordinal)
        self._stop = Memory().allocate(4)
        self._function = support.function("contend")
        # Kernels share a multiprocessor only if they split its L1 and shared memory alike.
        for name in ("contend", "checksum"):
            call("cuFuncSetAttribute", support.function(name), *_ALL_SHARED)

    def run_beside(self, graph: Graph, most_us: float) -> None:
        """Replay a graph on the main stream while the neighbour runs, and wait for both."""
        main, grid = self._support.stream, (self._support.device.hardware.sms, 1)
        main.synchronize()
        self._stream.set_bytes(self._stop, 0, 4)
        self._stream.launch(self._function, grid, THREADS, Contend(self._stop, int(most_us * 1e3)))
        graph.replay()
        main.set_bytes(self._stop, 1, 4)
        main.synchronize()
        self._stream.synchronize()


def differing_launches(
    launch: Launch, operands: Operands, neighbour: Neighbour, launch_us: float, least: int = 0
) -> str | None:
    """How the repeats of a launch differed from each other, or None if none did.

    Args:
        launch_us: About how long one launch takes.
        least: The fewest launches of each kind, for a caller that has time to spare.
    """
    support, output = operands.support, operands.buffers["d"]
    count = max(least, FEWEST_LAUNCHES, min(MOST_LAUNCHES, int(BUDGET_US / launch_us)))
    stream, words = support.stream, output.length * output.size // 8
    memory = Memory()
    totals = memory.allocate(8 * (count + 1))

    def add_checksum(index: int) -> None:
        job = Checksum(output.start, totals + 8 * index, words)
        support.run("checksum", job, support.blocks_for(words))

    def enqueue() -> None:
        stream.set_bytes(totals, 0, 8 * count)
        for index in range(count):
            launch(0)
            add_checksum(index)

    def checksums() -> list[int]:
        return memoryview(stream.download(totals, 8 * count)).cast("Q").tolist()

    add_checksum(count)  # poisons the output
    graph = Graph(stream, enqueue)
    alone_us = Stopwatch(stream, graph.replay).read_us()
    alone = checksums()
    neighbour.run_beside(graph, CONTENTION * alone_us)
    in_company = checksums()
    memory.close()

    differing = partial(_count_others, max(alone, key=alone.count))
    if not differing(alone + in_company):
        return None
    return (
        f"its result changes between launches: {differing(alone)} of {count} differed alone, and "
        f"{differing(in_company)} of {count} beside a kernel on another stream"
    )


def _count_others(usual: int, checksums: list[int]) -> int:
    return len(checksums) - checksums.count(usual)
