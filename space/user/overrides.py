"""A user's changes to a family's space: other values for its axes, and further rules."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tiletune.errors import TiletuneError
from tiletune.space.config import Config
from tiletune.space.family import Axes, Family
from tiletune.space.rules import Rule
from tiletune.space.user.constraints import Constraint

PROBLEM_NAMES = ("m", "n", "k", "batch")
DERIVED_NAMES = ("smem_bytes", "threads", "warps")


class ForeignRule(TiletuneError):
    """A user's rule read something that a family's configurations do not have."""


def readable_names(family: Family[Any]) -> dict[str, type]:
    """Return the names that a constraint may read for a family, and the type of each."""
    config = family.config_type
    # An annotation is a type, or its name where the module postpones them.
    declared = {name: str(config.__dataclass_fields__[name].type) for name in config.names("axis")}
    kinds: dict[str, type] = {
        name: bool if "bool" in text else str if "str" in text else int
        for name, text in declared.items()
    }
    derived = [name for name in DERIVED_NAMES if hasattr(config, name)]
    return kinds | dict.fromkeys([*config.names("launch"), *derived, *PROBLEM_NAMES], int)


@dataclass(frozen=True)
class UserSpace:
    """What `--space FILE.toml` says, or its equal in Python.

    Attributes:
        family: The only family that it is for. Otherwise it is for any that has all its names.
        axes: Values that replace an axis's own.
        extra: Values that are added to an axis's own.
        rules: Made with `rule` or `problem_rule`, and applied after the family's.
    """

    family: str | None = None
    axes: Axes = field(default_factory=dict)
    extra: Axes = field(default_factory=dict)
    constraints: tuple[Constraint, ...] = ()
    rules: tuple[Rule, ...] = ()

    @classmethod
    def of_rules(cls, rules: Iterable[Rule]) -> Self | None:
        """Make a space of the rules that a user passes from Python, or None if there are none."""
        return cls(rules=vetted) if (vetted := vetted_rules(rules)) else None

    def misfit(self, family: Family[Any]) -> str | None:
        """Return the reason why this space does not apply to a family, or None."""
        if self.family not in (None, family.name):
            return f"the space is for {self.family}, not {family.name}"
        used = {*self.axes, *self.extra, *(name for c in self.constraints for name in c.names)}
        if unknown := used - readable_names(family).keys():
            axes = ", ".join(family.config_type.names("axis", "launch"))
            return f"{family.name} has no {', '.join(sorted(unknown))}; its axes are {axes}"
        for name, values in (*self.axes.items(), *self.extra.items()):
            for value in values:
                # The family's own parser vets each value, since values reach generated code.
                try:
                    parsed = getattr(family.parse({name: value})[0], name)
                except TiletuneError as error:
                    return f"{family.name}: {error}"
                if type(parsed) is not type(value) or parsed != value:
                    spelling = str(parsed).lower() if isinstance(parsed, bool) else repr(parsed)
                    return f"{name} has the value {value!r}; write it as {spelling}"
        return None

    def may_mean_another(self, family: Family[Any]) -> bool:
        """Whether it may be written for another family, even if it fits this one.

        Nothing shows what a function reads. And an axis here may be named as a derived size is.
        """
        read = {name for each in self.constraints for name in each.names if name in DERIVED_NAMES}
        return bool(self.rules) or not read.isdisjoint(family.config_type.names("axis"))

    def applied_to(self, axes: Axes) -> Axes:
        """Return a family's axes, with the replaced and the added values."""
        return {
            name: tuple(dict.fromkeys((*self.axes.get(name, own), *self.extra.get(name, ()))))
            for name, own in axes.items()
        }

    def all_rules(self, family: Family[Any]) -> tuple[Rule, ...]:
        """Return its rules, and its constraints as rules."""
        late = {*PROBLEM_NAMES, *family.config_type.names("launch")}
        made = (Rule(c.text, _Check(c), not late.isdisjoint(c.names)) for c in self.constraints)
        return (*self.rules, *made)


def vetted_rules(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    """Wrap a user's rules, so that any answer but a reason or None raises an error."""
    listed = tuple(rules) if isinstance(rules, Iterable) else (rules,)
    for each in listed:
        if not isinstance(each, Rule):
            raise TiletuneError(
                f"{each!r} is no rule; decorate a function with @tiletune.rule or "
                f"@tiletune.problem_rule"
            )
    return tuple(replace(each, check=_Vetted(each)) for each in listed)


@dataclass(frozen=True)
class _Vetted:
    """Checks a rule's answer. One that returned True for good kernels would remove just those."""

    rule: Rule

    def __call__(self, config: Config, subject: object) -> str | None:
        try:
            answer = self.rule.check(config, subject)
        except AttributeError as error:
            if error.obj is not config or error.name in config.names("axis", "launch"):
                raise  # the rule's own mistake, or an axis that is not set yet
            raise ForeignRule(
                f"the rule {self.rule.name} reads {error.name}, which {config.family} does not have"
            ) from error
        if not isinstance(answer, str | None):
            raise TiletuneError(
                f"the rule {self.rule.name} returned {answer!r}; return None to accept a "
                f"configuration, or a sentence that says why not"
            )
        return answer


@dataclass(frozen=True)
class _Check:
    """A constraint as a rule's check. Equal ones are equal, so enumerations are still shared."""

    constraint: Constraint

    def __call__(self, config: Config, subject: object) -> str | None:
        values: Mapping[str, object] = {
            name: getattr(subject if name in PROBLEM_NAMES else config, name)
            for name in self.constraint.names
        }
        if self.constraint.holds(values):
            return None
        shown = ", ".join(f"{name} = {value}" for name, value in values.items())
        return f"the constraint is false for {shown or 'everything'}"
