"""The part of a cost model that `benchmarks/fit_cost.py` fits to measured times.

The core of a model is analytic, with constants. For what it leaves out, each of a few traits moves
the time by one factor where memory is the limit, and by another where the multiprocessors are.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

K = TypeVar("K")


class Estimate(NamedTuple):
    """The analytic time, the share of it that is memory's, and the traits that correct it.

    Each is a number, or an array with one for each kernel.
    """

    time_us: Any
    streaming: Any
    traits: Mapping[str, Any]


class Fit(Generic[K]):
    """The `fitted.json` beside a model's module."""

    def __init__(self, module_file: str, constants: Callable[..., K]) -> None:
        self.file = Path(module_file).with_name("fitted.json")
        content = json.loads(self.file.read_text())
        self.constants = constants(**content["constants"])
        self._corrections: dict[str, dict[str, list[float]]] = content["corrections"]

    def correction(self, kind: str, found: Estimate) -> Any:
        """The logarithm of the factor. A kind of problem that was not measured has none."""
        streaming = busy = 0.0
        for name, factors in self._corrections.get(kind, {}).items():
            streaming = streaming + factors[0] * found.traits[name]
            busy = busy + factors[1] * found.traits[name]
        return found.streaming * streaming + (1 - found.streaming) * busy
