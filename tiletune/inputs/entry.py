"""What every reader yields: the problems that a file lists, and the things it cannot give."""

from dataclasses import dataclass, field
from typing import Any

from tiletune.inputs.precision import Precision
from tiletune.space.problem import Problem

_TRANSPOSED = {"n": "r", "t": "c", "c": "c"}  # on real numbers a conjugate changes nothing


@dataclass(frozen=True)
class Entry:
    """One occurrence of a problem.

    Attributes:
        place: Where it is in the file, such as `line 3`.
        problem: All of it but the type, which `precision` has, since `--dtype` may replace it.
        per_token: Whether m is that of one token, to be multiplied by each of `--tokens`.
        model_share: For a model, the product's share of all its matrix arithmetic.
    """

    place: str
    problem: Problem
    precision: Precision = field(default_factory=Precision)
    per_token: bool = False
    model_share: float | None = None


@dataclass(frozen=True)
class Skip:
    """Something that is not tuned, and why."""

    place: str
    reason: str


def from_blas(transposes: str, m: int, n: int, k: int, **options: Any) -> Problem:
    """A column-major BLAS call, such as `tn`. It computes our D transposed, so B comes first."""
    layout = _TRANSPOSED[transposes[1]] + _TRANSPOSED[transposes[0]]
    return Problem.gemm(n, m, k, layout=layout, **options)
