"""Holding the rules against the compiler and the GPU. docs/audit.md describes the method."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from tiletune.audit.sampling import Case
from tiletune.codegen.artifact import Artifact
from tiletune.codegen.builder import Builder, Built
from tiletune.codegen.cache import Cache
from tiletune.runner.machine import Machine, find_machine
from tiletune.runner.process.client import Worker
from tiletune.runner.result import Result, Status
from tiletune.space.target import TARGETS, Target, find_target


@dataclass(frozen=True)
class Finding:
    """What became of a case. It has no `result` if it compiled and no GPU here can run it."""

    case: Case
    built_for: int
    result: Result | None

    @property
    def outcome(self) -> str:
        return "compiled" if self.result is None else str(self.result.status)

    @property
    def agrees(self) -> bool | None:
        """Whether the rules were right; None if only a run could say."""
        return None if self.result is None else self.result.ok == (self.case.reason is None)


def audited_targets(machine: Machine, archs: Sequence[str]) -> list[Target]:
    """Those named, or else all that this GPU can run. The runnable ones have `timed_on`."""
    named = list(dict.fromkeys(map(find_target, archs)))
    if machine.device is None:
        return named or list(TARGETS.values())
    runnable = {
        target.arch: find_machine(target.arch).target
        for target in TARGETS.values()
        if target.capability <= machine.device.capability
    }
    return [runnable.get(target.arch, target) for target in named] or list(runnable.values())


def try_cases(
    cases: Sequence[Case], machine: Machine, time_s: float | None = None
) -> Iterator[Finding]:
    """Run each kernel as soon as it is built, while the others still build."""
    with ExitStack() as stack:
        builder = stack.enter_context(Builder(machine.toolchain(), Cache()))
        worker = stack.enter_context(Worker(machine.device)) if machine.device else None
        pending = _submit(cases, builder)
        with suppress(TimeoutError):
            for future in as_completed(pending, time_s):
                built = future.result()
                for case, capability in pending[future]:
                    result = None
                    if not isinstance(built, Artifact):
                        result = Result(Status.COMPILE_FAILED, built.message)
                    elif worker and case.target.timed_on:
                        result = _run(worker, case, built)
                    yield Finding(case, capability, result)


def _run(worker: Worker, case: Case, built: Artifact) -> Result:
    """Verify a kernel as a trial, and then as a finalist."""
    kernel = built, case.config.launch_options
    result = worker.trial(case.problem, kernel)
    return worker.compare(case.problem, [kernel]).finalists[0] if result.ok else result


def _submit(cases: Sequence[Case], builder: Builder) -> dict[Future[Built], list[tuple[Case, int]]]:
    """A rejected kernel gets a file to itself, since its error would fail its neighbours.

    Those go first, so that the worker recovers from their faults while the others build.
    """
    known = builder.toolchain.nvcc.capabilities
    batches: dict[tuple[int, str | None], list[Case]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: case.reason is None):
        wanted = case.target.timed_on or case.target.capability
        capability = max(wanted, min(known))  # CUDA 13 cannot build for sm70
        batches[capability, case.config.kernel_name if case.reason else None].append(case)
    pending = defaultdict(list)
    for (capability, _), batch in batches.items():
        futures = builder.submit([case.config for case in batch], capability)
        for case, future in zip(batch, futures, strict=True):
            pending[future].append((case, capability))
    return pending
