"""Runs trials in a worker process, and replaces that process after a fault or a time-out."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, Self

from tiletune.codegen.artifact import Artifact
from tiletune.errors import TiletuneError
from tiletune.runner.device import Device
from tiletune.runner.process.channel import START_TIMEOUT_S, Channel, ProcessKilled, RequestFailed
from tiletune.runner.result import Comparison, Control, Result, Status
from tiletune.space.problem import Problem

TRIAL_TIMEOUT_S = 20.0
TIMEOUT_ROOFLINES = 2000  # added to the time-out, in multiples of the problem's roofline time
MOST_KILLS = 3  # of the process from outside, during one request

Launchable = tuple[Artifact, Sequence[int]]
"""A built kernel and its launch options."""


class Worker:
    """Verifies and times kernels on one GPU, one at a time. No kernel can crash the caller."""

    def __init__(self, device: Device, note: Callable[[str], None] = lambda text: None) -> None:
        self.device, self._note = device, note
        self._process: Channel | None = None
        self._busy = threading.RLock()
        self._closed = False

    def start(self) -> Channel:
        """Start the process if it is not running. Call it early to overlap the first builds."""
        with self._busy:
            if self._process is None and not self._closed:
                self._process = Channel(self.device, self._note)
            if self._process is None or self._closed:
                raise CancelledError
            return self._process

    def trial(
        self,
        problem: Problem,
        kernel: Launchable,
        control: Control[Launchable] | None = None,
    ) -> Result:
        """Verify a kernel, and time it briefly if it is right. A fault or hang is a result too."""
        try:
            result: Result = self._request(problem, 1, "trial", kernel, control)
        except RequestFailed as failure:
            return failure.result
        if result.status is Status.OUT_OF_BOUNDS:  # it may have damaged operands or references
            self._discard()
        return result

    def compare(self, problem: Problem, kernels: Sequence[Launchable]) -> Comparison:
        """Time finalists interleaved with the baseline. One that fails does not stop the rest."""
        try:
            comparison: Comparison = self._request(problem, 2 + len(kernels), "compare", kernels)
        except RequestFailed as failure:
            if len(kernels) <= 1:
                return Comparison((failure.result,) * len(kernels))
        else:
            return comparison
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

    def _request(self, problem: Problem, trials: int, method: str, *arguments: object) -> Any:
        """Call a method of the server, with a time-out that allows for so many trials."""
        roofline_s = self.device.hardware.roofline_us(problem) / 1e6
        timeout_s = TRIAL_TIMEOUT_S + TIMEOUT_ROOFLINES * roofline_s
        for _ in range(MOST_KILLS):
            with self._busy:
                process = self.start()
                try:
                    if process.problem != problem:
                        process.problem = None
                        self._load(process, problem, START_TIMEOUT_S + 10 * timeout_s)
                    return process.request(trials * timeout_s, method, *arguments)
                except ProcessKilled as killed:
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
            process.request(timeout_s, "load", problem)
        except RequestFailed as failure:
            if "OUT_OF_MEMORY" in str(failure):
                raise TiletuneError(
                    f"{problem} does not fit in the {self.device.name}'s free memory; "
                    f"stop its other programs, or tune a smaller shape"
                ) from None
            raise TiletuneError(
                f"cannot set up {problem} on the {self.device.name}: {failure}. Run `tune doctor`"
            ) from None
        process.problem = problem
