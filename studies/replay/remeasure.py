"""Building and timing a study's winners again, here, to see whether they still hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.formats.fleet import gpu_folders
from tiletune.runner.backends import live_evaluators
from tiletune.runner.device import Device, NoDevice, find_devices
from tiletune.runner.evaluator import Evaluator
from tiletune.runner.machine import find_machine
from tiletune.runner.result import Comparison, Result
from tiletune.space.families import config_from_key, find_family
from tiletune.space.problem import Problem
from tiletune.space.rules import broken_rules
from tiletune.space.target import Target, find_target
from tiletune.studies.records import History
from tiletune.studies.storage.archive import load_histories

MOST_DRIFT = 0.05


@dataclass(frozen=True)
class Remeasured:
    """A winner then and now. Times move with the clock, so only speed-ups are compared."""

    problem: Problem
    kernel: str
    recorded_us: float | None
    recorded_speedup: float | None
    result: Result
    speedup: float | None

    @property
    def change(self) -> float | None:
        if self.speedup and self.recorded_speedup:
            return self.speedup / self.recorded_speedup - 1
        return None

    @property
    def drifted(self) -> bool:
        return not self.result.ok or abs(self.change or 0) > MOST_DRIFT

    def to_row(self) -> dict[str, Any]:
        return self.problem.to_row() | {
            "kernel": self.kernel,
            "status": str(self.result.status),
            "message": self.result.message,
            "recorded_us": self.recorded_us,
            "time_us": self.result.time_us if self.result.ok else None,
            "recorded_speedup": self.recorded_speedup,
            "speedup": self.speedup,
            "change": self.change,
            "drifted": self.drifted,
        }


def require_devices() -> list[Device]:
    """The GPUs that are here, of which there must be one."""
    try:
        return find_devices()
    except NoDevice as absence:
        raise TiletuneError(f"--remeasure needs a GPU, but {absence}; run `tune doctor`") from None


def remeasure_here(source: Path, note: Callable[[str], None]) -> tuple[str, list[Remeasured]]:
    """The GPU's name, and each winner on it. Of a merged run, those of this GPU's model."""
    model = None
    if folders := gpu_folders(source):
        names = {device.name for device in require_devices()}
        runs = [
            run for run in map(load_histories, folders) if run[0].environment["device"] in names
        ]
        if not runs:
            raise TiletuneError(
                f"{source} has no run of the {min(names)}; to time another GPU's winners here, "
                f"give {' or '.join(map(str, folders))}"
            )
        histories = max(runs, key=lambda run: find_target(run[0].environment["arch"]).capability)
        model = histories[0].environment["device"]
    else:
        histories = load_histories(source)
    if not any(history.winner for history in histories):
        raise TiletuneError("the study has no winner to time again; run `tune run` first")
    machine = find_machine(histories[0].environment["arch"], model=model)
    if (device := machine.device) is None:
        raise TiletuneError(f"--remeasure needs a GPU, but {machine.absence}; run `tune doctor`")
    with live_evaluators(machine, note) as evaluators:
        return device.name, remeasure(histories, machine.target, evaluators[0])


def remeasure(
    histories: Sequence[History], target: Target, evaluator: Evaluator
) -> list[Remeasured]:
    winners = [(history, won) for history in histories if (won := history.winner)]
    configs = [config_from_key(won.kernel.config) for _, won in winners]
    for (history, _), config in zip(winners, configs, strict=True):
        rules = find_family(config.family).rules
        if broken := broken_rules(rules, config, target, history.problem.row_major):
            raise TiletuneError(
                f"the winner of {history.problem} cannot run here: {broken[0].message}; "
                f"use a GPU like the {history.environment['device']}"
            )
    evaluator.prepare(configs)
    found = []
    for (history, won), config in zip(winners, configs, strict=True):
        now = Comparison((evaluator.evaluate(history.problem, config, None)[1],))
        if now.finalists[0].ok:
            now = evaluator.compare(history.problem, [config])
        then = history.final.comparison.speedup(won.result) if history.final else None
        recorded, (result,) = (won.kernel.kernel, won.result.time_us, then), now.finalists
        found.append(Remeasured(history.problem, *recorded, result, now.speedup(result)))
    return found
