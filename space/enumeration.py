"""Lists the legal kernels of a space, from its axes and rules."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from tiletune.errors import TiletuneError
from tiletune.space.config import Config, Value
from tiletune.space.family import Axes, Family
from tiletune.space.problem import Problem
from tiletune.space.rules import Rule, broken_rules
from tiletune.space.target import Hardware, Target
from tiletune.space.user.overrides import UserSpace

MOST_KERNELS = 5_000_000  # that the axes may span, legal or not
MOST_LAUNCHES = 4096  # of one kernel

_Items = tuple[tuple[str, Any], ...]


@dataclass
class Pruning:
    """How many kernels each rule removed, and one of its reasons. Each counts for one rule."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, rule: str, message: str, rows: int = 1) -> None:
        self.counts[rule] += rows
        self.examples.setdefault(rule, message)


@dataclass(frozen=True)
class Space:
    """One family's legal kernels for one problem, each with its default launch."""

    family: Family[Any]
    problem: Problem
    target: Target
    axes: Axes
    kernels: tuple[Config, ...]
    pruning: Pruning
    user_rules: tuple[Rule, ...] = ()

    @property
    def total(self) -> int:
        """The kernels that the axes span, legal or not."""
        return len(self.kernels) + self.pruning.counts.total()

    @property
    def launch_count(self) -> int:
        """The launches of a kernel that the axes span, legal or not."""
        return math.prod(len(self.axes[name]) for name in self.family.config_type.names("launch"))

    def allows(self, config: Config) -> bool:
        """Whether a launch of one of these kernels is legal too."""
        rules = [rule for rule in (*self.family.rules, *self.user_rules) if rule.needs_problem]
        return not broken_rules(rules, config, self.target, self.problem)

    def holds(self, config: Config) -> bool:
        """Whether a configuration from elsewhere belongs to this space."""
        return (
            config.family == self.family.name
            and config.values("given") == self.family.given(self.problem)
            and all(getattr(config, name) in values for name, values in self.axes.items())
            and not broken_rules(
                (*self.family.rules, *self.user_rules), config, self.target, self.problem
            )
        )

    def promising_launch(self, kernel: Config, hardware: Hardware) -> Config:
        """Return the launch that the family suggests, where the axes and the rules allow it."""
        guess = {
            name: value
            for name, value in self.family.guess_launch(kernel, self.problem, hardware).items()
            if value != getattr(kernel, name) and value in self.axes[name]
        }
        return launch if guess and self.allows(launch := kernel.changed(guess)) else kernel

    def launches(self, kernel: Config) -> list[Config]:
        """Return every legal launch of a kernel."""
        return list(self.each_launch(kernel))

    def each_launch(self, kernel: Config) -> Iterator[Config]:
        names = kernel.names("launch")
        every = (
            kernel.changed(dict(zip(names, values, strict=True)))
            for values in itertools.product(*(self.axes[name] for name in names))
        )
        return filter(self.allows, every)


def enumerate_space(
    family: Family[Any],
    problem: Problem,
    target: Target,
    narrowed: Axes | None = None,
    user: UserSpace | None = None,
) -> Space:
    """Apply a family's rules to its axes. `narrowed` replaces values, even those of `user`.

    Raises:
        TiletuneError: The user's space is not for this family, or is too large.
    """
    problem, narrowed, user = problem.row_major, narrowed or {}, user or UserSpace()
    if misfit := user.misfit(family):
        raise TiletuneError(misfit)
    if reason := family.unserved(problem):
        pruning = Pruning()
        pruning.add("serves_the_problem", reason)
        nothing = dict.fromkeys(family.config_type.names("axis", "launch"), ())
        return Space(family, problem, target, nothing, (), pruning)
    family = family.variant(problem, target, {**user.axes, **narrowed})
    axes = dict(user.applied_to(family.axes(problem, target)))
    axes |= {name: values for name, values in narrowed.items() if name in axes}
    _refuse_too_many(family, axes)
    user_rules = user.all_rules(family)
    # A user's rule may read anything of a problem.
    like = problem if any(rule.needs_problem for rule in user_rules) else family.stand_in(problem)
    given = tuple(family.given(problem).items())
    return replace(
        _legal(family, like, target, given, tuple(axes.items()), user_rules), problem=problem
    )


@lru_cache(maxsize=32)
def _legal(
    family: Family[Any],
    problem: Problem,
    target: Target,
    given: _Items,
    axes: _Items,
    user_rules: tuple[Rule, ...],
) -> Space:
    launch = family.config_type.names("launch")
    fixed = (*given, *((name, values[0]) for name, values in axes if name in launch))
    searched = tuple((name, values) for name, values in axes if name not in launch)
    early = tuple(rule for rule in (*family.rules, *user_rules) if not rule.needs_problem)
    buildable, pruned = _buildable(family, early, fixed, searched, target)

    pruning = Pruning(pruned.counts.copy(), dict(pruned.examples))
    space = Space(family, problem, target, dict(axes), (), pruning, user_rules)
    rules = [rule for rule in (*family.rules, *user_rules) if rule.needs_problem]
    asks_launch = [rule for rule in user_rules if rule.needs_problem]
    kernels = []
    for config in buildable:
        for rule in rules:
            if message := rule.check(config, problem):
                # A user may rule out the default launch, and leave others.
                other = next(space.each_launch(config), None) if rule in asks_launch else None
                if other is None:
                    pruning.add(rule.name, message)
                else:
                    kernels.append(other)
                break
        else:
            kernels.append(config)
    return replace(space, kernels=tuple(kernels))


def _refuse_too_many(family: Family[Any], axes: Axes) -> None:
    for role, what, most in (
        ("axis", "kernels", MOST_KERNELS),
        ("launch", "launches", MOST_LAUNCHES),
    ):
        count = math.prod(len(axes[name]) for name in family.config_type.names(role))
        if count > most:
            raise TiletuneError(
                f"the axes of {family.name} span {count:,} {what}, and the limit is {most:,}; "
                f"give some of them fewer values"
            )


@lru_cache(maxsize=32)
def _buildable(
    family: Family[Any], rules: tuple[Rule, ...], fixed: _Items, axes: _Items, target: Target
) -> tuple[list[Config], Pruning]:
    """Return the kernels that pass the rules which need no problem. Like problems share this.

    Axes are bound one at a time. A rule that reads an unbound axis waits for it, and one that
    rejects a partial kernel removes the whole subtree, so few of the illegal ones are ever made.
    """
    pruning = Pruning()
    below = [math.prod(len(values) for _, values in axes[depth:]) for depth in range(len(axes) + 1)]
    searched = {name for name, _ in axes}

    def walk(
        depth: int, values: dict[str, Value], waiting: list[tuple[str | None, Rule]]
    ) -> Iterator[Config]:
        config = object.__new__(family.config_type)
        vars(config).update(values)
        still_waiting: list[tuple[str | None, Rule]] = []
        for awaited, rule in waiting:
            if awaited is not None and awaited not in values:
                still_waiting.append((awaited, rule))
                continue
            try:
                message = rule.check(config, target)
            except AttributeError as unbound:
                if unbound.name not in searched or unbound.name in values:
                    raise
                still_waiting.append((unbound.name, rule))
                continue
            if message:
                pruning.add(rule.name, message, below[depth])
                return
        if depth == len(axes):
            yield config
            return
        name, choices = axes[depth]
        for value in choices:
            yield from walk(depth + 1, {**vars(config), name: value}, still_waiting)

    return list(walk(0, dict(fixed), [(None, rule) for rule in rules])), pruning
