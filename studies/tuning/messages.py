"""Writes the lines that tell a run's user where it happened, and what disturbed it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tiletune.codegen.cache import CACHE_VARIABLE, Cache
from tiletune.runner.clocks import met_other_load
from tiletune.runner.machine import Machine
from tiletune.studies.records import History


def setting(machine: Machine, cache: Cache) -> Iterator[str]:
    """Yield the opening lines: the GPUs that are used and left out, and the cache's state."""
    arch, device = machine.target.arch, machine.device
    if device is None:
        yield (
            f"No usable GPU: {machine.absence}. Nothing will be measured: {arch} kernels are "
            f"ranked by the cost model, and the best few are only compiled."
        )
    else:
        gpus = f"{len(machine.devices)} x " * (len(machine.devices) > 1) + device.name
        if device.capability == machine.target.capability:
            yield f"Tuning {arch} kernels on {gpus}."
        else:
            yield (
                f"Tuning {arch} kernels on {gpus} (sm{device.capability}): the times are this "
                f"GPU's, and an {arch} GPU may prefer other kernels."
            )
    for (name, driver), count in Counter((d.name, d.driver) for d in machine.others).items():
        yield (
            f"Not using {count} x {name} (CUDA {driver}), whose times would not compare; "
            f"--device chooses the model."
        )
    if cache.read_only:
        yield (
            f"The build cache {cache.root} cannot be written, so new builds will not be kept; "
            f"set {CACHE_VARIABLE} to a writable folder."
        )


def disturbances(histories: Sequence[History]) -> Iterator[str]:
    """Yield a warning if another program used the GPU during any timing."""
    trials = sum(met_other_load(t.result) for history in histories for t in history.screened)
    winners = sum(met_other_load(won.result) for h in histories if (won := h.winner))
    if trials or winners:
        yield (
            f"Another program was using the GPU during {trials} trials and {winners} finals, so "
            f"those times may be too long. Their `throttle` column says other_load."
        )
