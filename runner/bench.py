"""One problem on one GPU, in this process: verify a kernel, then time it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tiletune.runner.baselines.cublas import Cublas, CublasError
from tiletune.runner.baselines.routines import vendor_routines
from tiletune.runner.clocks import Clocks
from tiletune.runner.device import Device
from tiletune.runner.driver import CaptureError, CudaError, Memory
from tiletune.runner.launch import Kernel, LaunchError
from tiletune.runner.operands import Launch, Operands
from tiletune.runner.reference.repeats import Neighbour, differing_launches
from tiletune.runner.reference.tolerance import Tolerance, rounding_error, tolerance
from tiletune.runner.reference.verify import Verifier
from tiletune.runner.result import Comparison, Control, Result, Status
from tiletune.runner.support.kernels import POISON, Support
from tiletune.runner.timing import (
    STEADY_GRAPH_US,
    STEADY_ROUNDS,
    Batch,
    Timer,
    corrected_for_drift,
    drifts,
    drifts_with_bursts,
)
from tiletune.space.problem import Problem
from tiletune.space.workload import reaches_power_cap

WORKSPACE_GUARD_BYTES = 4096
VENDOR_SLACK = 16  # a routine with this many times the error of rounding does another job


class Gpu:
    """What outlives a problem: the context, the stream, our support kernels and cuBLAS."""

    def __init__(self, device: Device) -> None:
        self.support = Support(device)
        self.stream = self.support.stream
        self.cublas = Cublas(self.stream)
        self.neighbour = Neighbour(self.support)
        self.repeatable: set[str] = set()  # the kernels that a trial has found so
        self.clocks = Clocks(device.pci_bus_id)


class Bench:
    """A problem's operands, references and baselines. `CudaError` means that the GPU faulted."""

    def __init__(self, gpu: Gpu, problem: Problem) -> None:
        self.gpu = gpu
        self.problem = problem = problem.row_major
        self._memory, self._workspaces = Memory(), Memory()
        self._guards: list[int] = []
        self._control: tuple[Kernel, Batch] | None = None
        try:
            self.operands = Operands(problem, gpu.support, self._memory)
            self.verifier = Verifier(self.operands, gpu.support, self._memory)
            self.timer = Timer(self.operands, gpu.support, self._memory)
            self.baselines = self._working_baselines()
            self.tolerance = self._tolerance()
            gpu.stream.synchronize()  # or the reference could outlast our hold on the GPU
        except CudaError:
            self.close()
            raise

    def bind(self, kernel: Kernel, memory: Memory | None = None) -> Launch:
        """Give a kernel a poisoned, guarded workspace; by default, until the next trial."""
        arguments = cache(self.operands.arguments)
        cycle, stream = self.operands.placement.cycle, self.gpu.stream
        size_bytes = kernel.workspace_bytes(arguments(0))
        workspace = (memory or self._workspaces).allocate(size_bytes + WORKSPACE_GUARD_BYTES)
        stream.set_bytes(workspace, POISON, size_bytes + WORKSPACE_GUARD_BYTES)
        self._guards.append(workspace + size_bytes)

        def launch(iteration: int, on: int = stream.handle) -> None:
            call = arguments(iteration % cycle)
            call.workspace = workspace
            kernel.launch(call, on)

        return launch

    def verify(self, launch: Launch) -> Result:
        try:
            result = self.verifier.check(launch, self.tolerance)
        except LaunchError as error:
            self.gpu.stream.synchronize()  # tells a refused launch from one after a fault
            return Result(Status.LAUNCH_FAILED, str(error))
        guards = (self.gpu.stream.download(at, WORKSPACE_GUARD_BYTES) for at in self._guards)
        if any(guard.strip(bytes([POISON])) for guard in guards):
            return Result(Status.OUT_OF_BOUNDS, "wrote past the end of its workspace")
        return result

    def verify_fully(
        self, launches: Sequence[Launch], times_us: Sequence[float], least_repeats: int = 0
    ) -> list[Result]:
        """What a kernel must pass to win: `verify`, special values, and the same bits each time."""
        results = []
        special = self.verifier.check_special_values(launches, self.tolerance)
        for launch, on_special, time_us in zip(launches, special, times_us, strict=False):
            race = differing_launches(
                launch, self.operands, self.gpu.neighbour, time_us, least_repeats
            )
            checks = self.verify(launch), Result(Status.WRONG_RESULT if race else Status.OK, race)
            results.append(next((r for r in (*checks, on_special) if not r.ok), checks[0]))
        return results

    def trial(self, kernel: Kernel, control: Control[Kernel] | None = None) -> Result:
        """Verify a kernel and, if it is right, screen it."""
        self._release_workspaces()
        launch = self.bind(kernel)
        result = self.verify(launch)
        if not result.ok:
            return result
        if control is None:
            return self._checked_once(
                kernel, launch, self._timed(result, self.timer.screen(launch))
            )
        if self._control is None or self._control[0] is not control.kernel:
            bound = self.bind(control.kernel, self._memory)
            self._control = control.kernel, self.timer.short_batch(bound)
        best_ratio = control.best_us / control.kernel_us
        samples, ratio = self.timer.screen_beside(launch, self._control[1], best_ratio)
        result = corrected_for_drift(self._timed(result, samples), ratio * control.kernel_us)
        return self._checked_once(kernel, launch, result)

    def compare(self, kernels: Sequence[Kernel]) -> Comparison:
        """Time kernels and the fastest baseline alternately, then verify the kernels fully."""
        self._release_workspaces()
        launches = [self.bind(kernel) for kernel in kernels]
        screened = {
            name: min(self.timer.screen(launch)) for name, (launch, _) in self.baselines.items()
        }
        close = [name for name, us in screened.items() if us < 1.1 * min(screened.values())]
        contenders = [*launches, *(self.baselines[name][0] for name in close)]
        if reaches_power_cap(self.problem):
            bursts = self.timer.bursts(contenders)
            samples = self.timer.interleave(contenders)
            corrections = drifts_with_bursts(samples, bursts)
        else:
            samples = self.timer.interleave(contenders, STEADY_ROUNDS, STEADY_GRAPH_US)
            corrections = drifts(samples)
        timed = [
            self._timed(Result(Status.OK, drift=drift), taken)
            for taken, drift in zip(samples, corrections, strict=True)
        ]

        finalists = [
            replace(result, error=checked.error) if checked.ok else checked
            for result, checked in zip(
                timed, self.verify_fully(launches, [each.time_us for each in timed]), strict=False
            )
        ]
        if not close:
            return Comparison(tuple(finalists))
        rivals = dict(zip(close, timed[len(launches) :], strict=True))
        name = min(rivals, key=lambda name: rivals[name].score_us)
        baseline = replace(rivals[name], error=self.baselines[name][1].error)
        return Comparison(tuple(finalists), name, baseline)

    def close(self) -> None:
        self._release_workspaces()
        self._memory.close()

    def _tolerance(self) -> Tolerance:
        if self.problem.kind == "moe":
            return self.verifier.unfused_layer_tolerance()
        errors = [result.error or 0.0 for _, result in self.baselines.values()]
        return tolerance(self.problem, max(errors, default=0.0))

    def _checked_once(self, kernel: Kernel, launch: Launch, timed: Result) -> Result:
        """A bundle may give any kernel an untuned size, so each must once repeat in company."""
        if kernel.name not in self.gpu.repeatable:
            if race := differing_launches(launch, self.operands, self.gpu.neighbour, timed.time_us):
                return Result(Status.WRONG_RESULT, race)
            self.gpu.repeatable.add(kernel.name)
        return timed

    def _timed(self, result: Result, samples: Sequence[float]) -> Result:
        clock_mhz, throttle = self.gpu.clocks.read()
        return replace(result, samples_us=tuple(samples), clock_mhz=clock_mhz, throttle=throttle)

    def _release_workspaces(self) -> None:
        self._guards.clear()
        self._workspaces.close()

    def _working_baselines(self) -> dict[str, tuple[Launch, Result]]:
        """The routines that take this problem, can be captured, and are right."""
        loose = tolerance(self.problem, VENDOR_SLACK * rounding_error(self.problem))
        routines = vendor_routines(self.gpu.cublas, self.operands, self.gpu.stream, self._memory)
        working = {}
        for name, launch in routines.items():
            try:
                result = self.verifier.check(launch, loose)
            except (CublasError, CaptureError):
                continue
            if result.ok:
                working[name] = launch, result
        return working
