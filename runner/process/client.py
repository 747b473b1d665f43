"""Our end of a worker process, which is replaced after a fault or a time-out."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, Self

from tiletune.codegen.artifact import Artifact
from tiletune.errors import TiletuneError
from tiletune.runner.device import Device
from tiletune.runner.process.channel import START_TIMEOUT_S, Channel, Killed, Lost
from tiletune.runner.result import Comparison, Result, Standing, Status
from tiletune.space.problem import Problem

TRIAL_TIMEOUT_S = 20.0
TIMEOUT_ROOFLINES = 2000  # a large problem's slowest kernels get this much more
MOST_KILLS = 3  # from outside, during one request

Launchable = tuple[Artifact, Sequence[int]]
"""A built kernel and its launch options."""


class Worker:
    """Verifies and times kernels on one GPU, one at a time. No kernel can take the caller down."""

    def __init__(self, device: Device, note: Callable[[str], None] = lambda text: None) -> None:
        self.device, self._note = device, note
        self._process: Channel | None = None
        self._busy = threading.RLock()
        self._closed = False

    def start(self) -> Channel:
        """Called early, this hides the GPU's start-up behind the first builds."""
        with self._busy:
            if self._process is None and not self._closed:
                self._process = Channel(self.device, self._note)
            if self._process is None or self._closed:
                raise CancelledError
            return self._process

    def trial(
        self, problem: Problem, kernel: Launchable, standing: Standing[Launchable] | None = None
    ) -> Result:
        against = standing and [_encode(standing.anchor), standing.anchor_us, standing.best_us]
        try:
            answer = self._ask(problem, 1, do="trial", kernel=_encode(kernel), standing=against)
        except Lost as lost:
            return lost.result
        result = Result.from_json(answer)
        if result.status is Status.OUT_OF_BOUNDS:  # it may have damaged operands or references
            self._discard()
        return result

    def compare(self, problem: Problem, kernels: Sequence[Launchable]) -> Comparison:
        """Time finalists in turns with the baseline. One that fails here is left out."""
        try:
            encoded = [_encode(kernel) for kernel in kernels]
            answer = self._ask(problem, 2 + len(kernels), do="compare", kernels=encoded)
        except Lost as lost:
            if len(kernels) <= 1:
                return Comparison((lost.result,) * len(kernels))
        else:
            return Comparison.from_json(answer)
        # Find the one at fault, and compare the others.
        alone = [self.compare(problem, [kernel]) for kernel in kernels]
        sound = [index for index, each in enumerate(alone) if each.finalists[0].ok]
        results = [each.finalists[0] for each in alone]
        if not sound:
            return Comparison(tuple(results))
        if len(sound) == len(kernels):
            fastest = alone[min(sound, key=lambda index: results[index].time_us)]
            return Comparison(tuple(results), fastest.baseline_name, fastest.baseline)
        rest = self.compare(problem, [kernels[index] for index in sound])
        for index, result in zip(sound, rest.finalists, strict=True):
            results[index] = result
        return Comparison(tuple(results), rest.baseline_name, rest.baseline)

    def close(self) -> None:
        """Stop at once. Another thread's request raises `CancelledError`, and has no result."""
        self._closed = True
        if process := self._process:
            process.kill()
        self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, problem: Problem, trials: int, **request: Any) -> Any:
        roofline_s = self.device.hardware.roofline_us(problem) / 1e6
        timeout_s = TRIAL_TIMEOUT_S + TIMEOUT_ROOFLINES * roofline_s
        for _ in range(MOST_KILLS):
            with self._busy:
                process = self.start()
                try:
                    if process.problem != problem:
                        process.problem = None
                        self._load(process, problem, START_TIMEOUT_S + 10 * timeout_s)
                    return process.ask(trials * timeout_s, **request)
                except Killed as killed:
                    self._discard()
                    cause = killed
                except BaseException:
                    self._discard()
                    raise
        raise TiletuneError(
            f"the process that times kernels was ended {MOST_KILLS} times in a row, by {cause}; "
            f"check this machine's free memory, and run the command again"
        )

    def _discard(self) -> None:
        with self._busy:
            if self._process is not None:
                self._process.close()
                self._process = None

    def _load(self, process: Channel, problem: Problem, timeout_s: float) -> None:
        try:
            process.ask(timeout_s, do="load", problem=problem.to_row())
        except Lost as lost:
            if "OUT_OF_MEMORY" in str(lost):
                raise TiletuneError(
                    f"{problem} does not fit in the {self.device.name}'s free memory; "
                    f"stop its other programs, or tune a smaller shape"
                ) from None
            raise TiletuneError(
                f"cannot set up {problem} on the {self.device.name}: {lost}. Run `tune doctor`"
            ) from None
        process.problem = problem


def _encode(kernel: Launchable) -> list[Any]:
    artifact, options = kernel
    return [vars(artifact), list(options)]
