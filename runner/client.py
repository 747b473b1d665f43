"""Our end of a worker process, which is replaced after a fault or a time-out."""

import json
import select
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any, Self

from tiletune.codegen.artifact import Artifact
from tiletune.codegen.processes import ProcessGroup
from tiletune.errors import TiletuneError
from tiletune.runner.device import Device
from tiletune.runner.result import Comparison, Result, Standing, Status
from tiletune.space.problem import Problem

START_TIMEOUT_S = 180.0
TRIAL_TIMEOUT_S = 20.0
TIMEOUT_ROOFLINES = 2000  # a large problem's slowest kernels get this much more

Launchable = tuple[Artifact, Sequence[int]]
"""A built kernel and its launch options."""


class _Lost(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.result = Result(status, message)


class _Process:
    """One life of the worker. It starts to set up the GPU at once."""

    def __init__(self, device: Device) -> None:
        self.problem: Problem | None = None
        self._cleanup = ExitStack()
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        group = ProcessGroup()
        self._child = self._cleanup.enter_context(
            group.start_python(
                "tiletune.runner.worker", str(device.ordinal), stderr=self._log, bufsize=0
            )
        )
        self._cleanup.callback(group.close)
        self._starting = True
        self._send({"do": "start"})

    def ask(self, timeout_s: float, **request: Any) -> Any:
        if self._starting:
            self._starting = False
            self._receive(START_TIMEOUT_S)
        self._send(request)
        return self._receive(timeout_s)

    def close(self) -> None:
        self._cleanup.close()

    def _send(self, request: dict[str, Any]) -> None:
        assert self._child.stdin is not None
        data = json.dumps(request).encode() + b"\n"
        with suppress(BrokenPipeError):  # its death shows when we read
            while data:
                data = data[self._child.stdin.write(data) :]

    def _receive(self, timeout_s: float) -> Any:
        assert self._child.stdout is not None
        line = b""
        while not line.endswith(b"\n"):
            if not select.select([self._child.stdout], [], [], timeout_s)[0]:
                raise _Lost(Status.TIMEOUT, f"gave no answer within {timeout_s:.0f} s")
            if not (chunk := self._child.stdout.read(1 << 16)):
                status = self._child.wait()
                self._log.seek(0)
                last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
                raise _Lost(
                    Status.FAULT, " ".join([f"the worker died with status {status}.", *last])
                )
            line += chunk
        reply = json.loads(line)
        if "refusal" in reply:
            raise TiletuneError(reply["refusal"])
        if "fault" in reply:
            raise _Lost(Status.FAULT, reply["fault"])
        return reply["answer"]


class Worker:
    """Verifies and times kernels on one GPU, one at a time. No kernel can take the caller down."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._process: _Process | None = None

    def start(self) -> _Process:
        """Called early, this hides the GPU's start-up behind the first builds."""
        if self._process is None:
            self._process = _Process(self.device)
        return self._process

    def trial(
        self, problem: Problem, kernel: Launchable, standing: Standing[Launchable] | None = None
    ) -> Result:
        against = standing and [_encode(standing.anchor), standing.anchor_us, standing.best_us]
        try:
            answer = self._ask(problem, 1, do="trial", kernel=_encode(kernel), standing=against)
        except _Lost as lost:
            return lost.result
        result = Result.from_json(answer)
        if result.status is Status.OUT_OF_BOUNDS:  # it may have damaged operands or references
            self.close()
        return result

    def compare(self, problem: Problem, kernels: Sequence[Launchable]) -> Comparison:
        """Time finalists in turns with the baseline. One that fails here is left out."""
        try:
            encoded = [_encode(kernel) for kernel in kernels]
            answer = self._ask(problem, 2 + len(kernels), do="compare", kernels=encoded)
        except _Lost as lost:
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
        if self._process is not None:
            self._process.close()
            self._process = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, problem: Problem, trials: int, **request: Any) -> Any:
        roofline_s = self.device.hardware.roofline_us(problem) / 1e6
        timeout_s = TRIAL_TIMEOUT_S + TIMEOUT_ROOFLINES * roofline_s
        process = self.start()
        try:
            if process.problem != problem:
                process.problem = None
                self._load(process, problem, START_TIMEOUT_S + 10 * timeout_s)
            return process.ask(trials * timeout_s, **request)
        except BaseException:
            self.close()
            raise

    def _load(self, process: _Process, problem: Problem, timeout_s: float) -> None:
        try:
            process.ask(timeout_s, do="load", problem=problem.to_row())
        except _Lost as lost:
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
    return [asdict(artifact), list(options)]
