"""A seeded sample of what a family's rules accept, and of the near misses that they reject."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tiletune.audit.problems import plain_problem, ragged_problem, with_packed_weights
from tiletune.runner.reference.repeats import NEIGHBOUR_SMEM_BYTES
from tiletune.space.config import Config, Value
from tiletune.space.enumeration import enumerate_space
from tiletune.space.family import Axes, Family
from tiletune.space.problem import Problem
from tiletune.space.rules import Reason, broken_rules
from tiletune.space.target import Target
from tiletune.space.weight_formats import PACKED_DTYPES, WEIGHT_FORMATS

DRAWS = 30  # after which a space is taken for empty
FEW_STAGES = (2, 3, 4)
VISITS_PER_CASE = 4  # at most; a small space runs out of new kernels


@dataclass(frozen=True)
class Case:
    """A configuration, what it is tried on, and what the rules say of it.

    Attributes:
        changed: The field in which it differs from a row of the search space, if any.
        reason: The one rule that rejects it, or None if it is accepted.
    """

    config: Config
    problem: Problem
    target: Target
    changed: str | None = None
    reason: Reason | None = None


@dataclass(frozen=True)
class Scope:
    """What a sample is drawn from.

    Attributes:
        narrowed: The operator class, if only one is wanted.
        gpu: The limits of the GPU that will run the kernels of targets with `timed_on`.
    """

    kinds: Sequence[str]
    dtypes: Sequence[str]
    targets: Sequence[Target]
    narrowed: Axes
    gpu: Target


@dataclass(frozen=True)
class _Stratum:
    """One kind, type and operator class, with the targets on which it has the same choices."""

    kind: str
    dtype: str
    narrowed: Axes
    targets: list[Target]


class Sampler:
    """Every stratum gets the same share, so that rare kinds of kernel are not drowned out."""

    def __init__(self, family: Family[Any], scope: Scope, seed: int) -> None:
        self._family, self._scope = family, scope
        self._rng = random.Random(f"{family.name}/{seed}")
        self._values: dict[str, dict[Value, None]] = defaultdict(dict)  # that any axis has had
        self._strata = list(self._find_strata())
        self._rng.shuffle(self._strata)

    def sample(self, accepted: int, rejected: int) -> list[Case]:
        """Half of the accepted are near misses too. The rejected are spread over the rules."""
        legal: dict[str, Case] = {}
        illegal: dict[str, dict[str, Case]] = defaultdict(dict)
        visits = itertools.islice(
            itertools.cycle(self._strata), VISITS_PER_CASE * (accepted + rejected)
        )
        for number, stratum in enumerate(visits):
            if len(legal) >= accepted and number >= VISITS_PER_CASE * rejected:
                break
            if (row := self._draw_case(stratum)) is None:
                continue
            misses = list(self._near_misses(row))
            self._rng.shuffle(misses)
            for case in (row, *[miss for miss in misses if miss.reason is None][:1]):
                legal.setdefault(case.config.kernel_name, case)
            for rule, case in {miss.reason.rule: miss for miss in misses if miss.reason}.items():
                illegal[rule][case.config.kernel_name] = case
        columns = [list(cases.values()) for cases in illegal.values()]
        self._rng.shuffle(columns)
        interleaved = filter(None, itertools.chain(*itertools.zip_longest(*columns)))
        return [*list(legal.values())[:accepted], *itertools.islice(interleaved, rejected)]

    def _find_strata(self) -> Iterator[_Stratum]:
        scope = self._scope
        classes = [scope.narrowed] if scope.narrowed else self._family.variants
        for kind, dtype, narrowed in itertools.product(scope.kinds, scope.dtypes, classes):
            if (problem := plain_problem(kind, dtype)) is None or self._family.unserved(problem):
                continue
            alike: dict[object, list[Target]] = defaultdict(list)
            for target in scope.targets:
                if any(self._draw(problem, target, narrowed) for _ in range(DRAWS)):
                    axes = self._axes(problem, target, narrowed)
                    searched = tuple(item for item in axes.items() if len(item[1]) > 1)
                    alike[searched].append(target)
                    for name, values in axes.items():
                        self._values[name] |= dict.fromkeys(values)
            yield from (_Stratum(kind, dtype, narrowed, targets) for targets in alike.values())

    def _axes(self, problem: Problem, target: Target, narrowed: Axes) -> Axes:
        family = self._family.variant(problem.row_major, target, narrowed)
        return {**family.axes(problem.row_major, target), **narrowed}

    def _draw(self, problem: Problem, target: Target, narrowed: Axes) -> Config | None:
        """A legal row from a random corner of a space; enumerating it whole would take longer."""
        axes = self._axes(problem, target, narrowed)
        corner = {
            name: tuple(self._rng.sample(axes[name], min(len(axes[name]), 2)))
            for name in self._family.config_type.names("axis")
        }
        space = enumerate_space(self._family, problem, target, corner)
        if not space.kernels:
            return None
        return self._rng.choice(space.launches(self._rng.choice(space.kernels)))

    def _draw_case(self, stratum: _Stratum) -> Case | None:
        formats = [name for name in WEIGHT_FORMATS if f"{name}_weights" in self._family.features]
        packs = formats and stratum.dtype in PACKED_DTYPES and stratum.kind != "trmm"
        weight_format = self._rng.choice(formats) if packs and self._rng.random() < 0.5 else None
        for _ in range(DRAWS):
            problem = ragged_problem(stratum.kind, stratum.dtype, self._rng)
            if weight_format:
                problem = with_packed_weights(problem, weight_format)
            target = self._rng.choice(stratum.targets)
            if self._family.unserved(problem.row_major):
                continue
            if config := self._draw(problem, target, stratum.narrowed):
                return self._with_room(Case(config, problem, target))
        return None

    def _with_room(self, case: Case) -> Case:
        """With few stages if a contending kernel would not fit beside it, and else half the time.

        In a short pipeline the producer waits for every stage, so an early release shows soonest.
        """
        config, target = case.config, case.target
        fits = getattr(config, "smem_bytes", math.inf) + NEIGHBOUR_SMEM_BYTES <= target.smem_bytes
        if fits and self._rng.random() < 0.5:
            return case
        for stages in FEW_STAGES if "stages" in config.names("axis") else ():
            fewer = config.changed({"stages": stages})
            if not broken_rules(self._family.rules, fewer, target, case.problem.row_major):
                return replace(case, config=fewer)
        return case

    def _near_misses(self, row: Case) -> Iterator[Case]:
        """Those that break no rule, or just one, which the compiler or the GPU can bear out."""
        rules = self._family.rules
        # A newer GPU would run what is too large or too new only for the target.
        tried_on = self._scope.gpu if row.target.timed_on else row.target
        for name, old in row.config.values("axis").items():
            for new in self._neighbours(name, old):
                config = row.config.changed({name: new})
                reasons = broken_rules(rules, config, row.target, row.problem.row_major)
                if not reasons:
                    yield replace(row, config=config, changed=name)
                elif len(reasons) == 1 and broken_rules(rules, config, tried_on):
                    yield replace(row, config=config, changed=name, reason=reasons[0])

    def _neighbours(self, name: str, old: Value) -> list[Value]:
        """Numbers stay within the largest that a search tries, since larger ones build slowly."""
        known = self._values[name]
        if isinstance(old, bool):
            return [not old]
        if not isinstance(old, int):
            return [value for value in known if value != old]
        largest = max(value for value in known if isinstance(value, int))
        step = 8 if old >= 16 else 1
        near = {old // 2, old * 3 // 4, old - step, old + step, old * 3 // 2, old * 2} - {old}
        return [value for value in sorted(near) if 1 <= value <= largest]
