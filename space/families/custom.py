"""Families that users add from Python, each from a template and lists of values."""

import hashlib
import keyword
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.space.config import MOST_LAUNCH_AXES, Config, Value, axis, launch_axis
from tiletune.space.dtypes import DTYPES
from tiletune.space.families import FAMILIES, PLAIN_WORD
from tiletune.space.family import Axes, Family
from tiletune.space.keys import Keys
from tiletune.space.problem import PRODUCT_KINDS, Problem
from tiletune.space.rules import Rule
from tiletune.space.target import Hardware, Target, find_target
from tiletune.space.user.overrides import vetted_rules

_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}")
# The columns that tables had in format 1. An axis may have the name of a later one.
_COLUMNS = """problem name m n k dtype layout batch alpha beta bias groups sizes side fill diag
trans conj scales fast_accum expert_counts weight
arch config kernel kernel_hash registers spill_bytes trial measured time_us
time_low_us time_high_us tflops roofline_share error samples clock_mhz throttle device baseline
baseline_us baseline_error speedup baseline_faster target_hash status message drift cost_s"""

Cost = Callable[[Any, Problem], float]


@dataclass(frozen=True, kw_only=True)
class CustomConfig(Config):
    """The problem, as a custom family's template sees it. Subclasses add the axes."""

    dtype: str
    layout: str
    template_hash: str

    def __post_init__(self) -> None:
        """Refuse a configuration of an earlier template, whose times say nothing of this one."""
        family = FAMILIES.get(self.family)
        if isinstance(family, CustomFamily) and family.template_hash != self.template_hash:
            raise TiletuneError(
                f"{family.template} has changed since this study began; tune again to renew it"
            )

    @property
    def label(self) -> str:
        values = "_".join(map(str, self.values("axis").values()))
        return re.sub(r"\W", "", f"{self.dtype}_{values}")[:64]


class CustomFamily(Family[Any]):
    """A user's family. `add_family` makes a subclass with the template and the rules."""

    kernels_per_file = 8
    by_request = True

    def __init__(self, config_type: type, axes: Axes, cost: Cost | None, digest: str) -> None:
        self.config_type, self.template_hash = config_type, digest
        self._axes, self._cost = axes, cost

    def given(self, problem: Problem) -> dict[str, Value]:
        described = {"problem": problem.kind, "dtype": problem.dtype, "layout": problem.layout}
        return {**described, "template_hash": self.template_hash}

    def axes(self, problem: Problem, target: Target) -> Axes:
        return self._axes

    def predict_us(self, config: Any, problem: Problem, hardware: Hardware) -> float:
        cost = self._cost(config, problem) if self._cost else 1.0
        if not isinstance(cost, int | float) or not 0 < cost < math.inf:
            raise TiletuneError(f"the cost of {config.label} is {cost!r}; return a number above 0")
        return cost * hardware.roofline_us(problem)

    def parse(self, keys: Mapping[str, object]) -> tuple[Any, Target]:
        read = Keys(keys)
        values: dict[str, Value] = {
            "problem": read.choice("problem", PRODUCT_KINDS, "gemm"),
            "dtype": read.choice("dtype", DTYPES, "bf16"),
            "layout": read.choice("layout", ("rc", "rr", "cr", "cc"), "rc"),
            "template_hash": read.text("template_hash", self.template_hash),
        }
        for name, allowed in self._axes.items():
            spelled = {str(value).lower(): value for value in allowed}
            values[name] = spelled[read.choice(name, spelled, str(allowed[0]))]
        target = find_target(read.text("arch", "sm80"))
        read.refuse_unread()
        return self.config_type(**values), target


def add_family(
    name: str,
    template: str | os.PathLike[str],
    *,
    axes: Mapping[str, Iterable[int | str | bool]],
    launch_axes: Mapping[str, Iterable[int]] | None = None,
    rules: Iterable[Rule] = (),
    cost: Callable[[Any, Problem], float] | None = None,
) -> None:
    """Let `tune(..., family=name)` search your own kernels, for as long as this process lives.

    Args:
        name: In lower-case letters, digits and underscores. The same name again replaces it.
        template: A Jinja2 template of a CUDA file; docs/extending.md says what it must export.
        axes: The values of each choice that is compiled into a kernel.
        launch_axes: Up to eight more, of integers, that reach each launch in `options`.
        rules: Made with `rule` or `problem_rule`. They say what builds, runs and is right.
        cost: A configuration's expected time on a problem, as a multiple of the roofline's. It
            only orders the search.

    Raises:
        TiletuneError: An argument is bad, or the template cannot be read.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise TiletuneError(f"{name!r} cannot name a family; use a-z, then also 0-9 and _")
    if name in FAMILIES and not isinstance(FAMILIES[name], CustomFamily):
        raise TiletuneError(f"{name} is one of tiletune's families; choose another name")
    path = Path(template).absolute()
    try:
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    except OSError as error:
        raise TiletuneError(f"cannot read the template {path}: {error.strerror}") from None
    if not isinstance(axes, Mapping) or not isinstance(launch_axes, Mapping | None):
        raise TiletuneError('for axes and launch_axes, give a dict such as {"tile": [32, 64]}')
    if cost is not None and not callable(cost):
        raise TiletuneError(f"cost is {cost!r}; give a function of a configuration and a problem")
    built = {key: _values(key, values, (int, str, bool)) for key, values in axes.items()}
    launched = {key: _values(key, values, (int,)) for key, values in (launch_axes or {}).items()}
    if both := built.keys() & launched.keys():
        raise TiletuneError(f"{min(both)} is in both axes and launch_axes; keep it in one")
    if len(launched) > MOST_LAUNCH_AXES:
        raise TiletuneError(
            f"there are {len(launched)} launch axes; keep {MOST_LAUNCH_AXES} at most"
        )

    fields = [(key, type(values[0]), axis()) for key, values in built.items()]
    fields += [(key, int, launch_axis()) for key in launched]
    config_type = make_dataclass(
        name, fields, bases=(CustomConfig,), namespace={"family": name}, frozen=True, kw_only=True
    )
    family = type(name, (CustomFamily,), {"template": str(path), "rules": vetted_rules(rules)})
    FAMILIES[name] = family(config_type, built | launched, cost, digest)


def _values(name: str, given: Iterable[Value], kinds: tuple[type, ...]) -> tuple[Value, ...]:
    taken = {*dir(CustomConfig), *CustomConfig.names("given"), "family", *_COLUMNS.split()}
    taken |= {*keyword.kwlist}
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name in taken:
        raise TiletuneError(
            f"{name!r} cannot name an axis; use a-z, then also 0-9 and _, and no column of a table"
        )
    listed = isinstance(given, Iterable) and not isinstance(given, str)
    values = tuple(given) if listed else ()
    if len({type(value) for value in values}) != 1 or type(values[0]) not in kinds:
        allowed = " or all ".join(kind.__name__ for kind in kinds)
        raise TiletuneError(f"{name} has the values {given!r}; give a list that is all {allowed}")
    for value in values:
        if not (PLAIN_WORD.fullmatch(value) if isinstance(value, str) else abs(value or 0) < 2**31):
            raise TiletuneError(
                f"{name} has the value {value!r}; use a 32-bit number, or a word of up to 64 "
                f"letters, digits and _.+-"
            )
    return tuple(dict.fromkeys(values))
