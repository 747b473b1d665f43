"""Counts the products that an engine runs, and keeps a file of them up to date."""

import atexit
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tiletune.errors import TiletuneError
from tiletune.formats.recording import new_recording, write_recording
from tiletune.integrations.vllm.log import logger
from tiletune.integrations.vllm.router import Router
from tiletune.integrations.vllm.sizes import nearest
from tiletune.space.problem import Problem
from tiletune.system.atomic_files import draft_folder, remove_drafts

SAVE_EVERY_S, IDLE_S = 2.0, 0.25
_MOST_NAMES = 4


@dataclass(slots=True)
class _Graph:
    """The calls that a CUDA graph holds, by key and m. No Python code sees them run again."""

    calls: Counter[tuple[str, int]]
    replays: int = 0


class Recorder:
    """One process's recording. It sees sizes only, and never the contents of a tensor.

    Raises:
        TiletuneError: The folder cannot be written.
    """

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            remove_drafts(folder)
            with draft_folder(folder):
                self._path = new_recording(folder)
        except OSError as error:
            raise TiletuneError(
                f"cannot record into {folder} ({error.strerror}); set TILETUNE_RECORD to a "
                f"writable folder"
            ) from None
        self._series: dict[str, Problem] = {}
        self._eager: Counter[tuple[str, int]] = Counter()
        self._capturing: Counter[tuple[str, int]] = Counter()
        self._graphs: list[_Graph] = []
        self._saved: Counter[Problem] = Counter()
        self._saving, self._stopped = threading.Lock(), threading.Event()
        self._has_warned = False

    def watch(self, routers: Iterable[Router]) -> None:
        """Has the routers report their calls."""
        for router in routers:
            names = dict.fromkeys(site.name.rpartition(".")[2] for site in router.sites)
            name = "+".join(list(names)[:_MOST_NAMES])
            self._series[router.key] = replace(router.problem, name=name)
            bucket = cache(partial(nearest, router.sizes))
            router.note_call = partial(self._note, router.key, bucket)

    def start(self) -> None:
        """Counts the replays of the graphs that are captured from now on, and saves regularly."""
        self._count_replays(torch.cuda.CUDAGraph)
        threading.Thread(target=self._keep_saving, name="tiletune-recorder", daemon=True).start()
        atexit.register(self.stop)

    def stop(self) -> None:
        self._stopped.set()
        self.save()

    def save(self) -> None:
        """Writes the counts so far. A failure never reaches the engine."""
        with self._saving:
            if (counts := self._counts()) == self._saved:
                return
            try:
                weighted = (replace(each, weight=calls) for each, calls in counts.most_common())
                write_recording(self._path, weighted)
                self._saved = counts
            except OSError as error:
                if not self._has_warned:
                    logger.warning(
                        "tiletune: cannot write %s (%s); the counts are kept until it can be.",
                        *(self._path, error.strerror),
                    )
                self._has_warned = True

    def _note(self, key: str, bucket: Callable[[int], int], m: int) -> None:
        if m:
            capturing = torch.cuda.is_current_stream_capturing()
            (self._capturing if capturing else self._eager)[key, bucket(m)] += 1

    def _counts(self) -> Counter[Problem]:
        calls = Counter(dict.copy(self._eager))  # one step, while the engine's thread adds to it
        for graph in list(self._graphs):
            calls.update({call: count * graph.replays for call, count in graph.calls.items()})
        counts: Counter[Problem] = Counter()
        for (key, m), count in calls.items():
            counts[replace(self._series[key], m=m)] += count
        return +counts

    def _keep_saving(self) -> None:
        """Also saves when the engine falls idle, since `vllm serve` stops it with SIGKILL."""
        earlier, saved, saved_at = 0, 0, time.monotonic()
        while not self._stopped.wait(IDLE_S):
            total = sum(dict.copy(self._eager).values())
            total += sum(graph.replays for graph in list(self._graphs))
            fell_idle = total == earlier and total != saved
            if fell_idle or time.monotonic() >= saved_at + SAVE_EVERY_S:
                self.save()
                saved, saved_at = total, time.monotonic()
            earlier = total

    def _count_replays(self, graph_type: Any) -> None:
        """Wraps PyTorch's class, which all of vLLM's kinds of graph end in."""
        capture_end, replay = graph_type.capture_end, graph_type.replay
        known: WeakKeyDictionary[object, _Graph] = WeakKeyDictionary()

        @wraps(capture_end)
        def end_and_keep_calls(graph: object) -> None:
            calls, self._capturing = self._capturing, Counter()
            capture_end(graph)
            if calls:
                known[graph] = _Graph(calls)
                self._graphs.append(known[graph])

        @wraps(replay)
        def replay_and_count(graph: object) -> None:
            replay(graph)
            if captured := known.get(graph):
                captured.replays += 1

        graph_type.capture_end, graph_type.replay = end_and_keep_calls, replay_and_count
