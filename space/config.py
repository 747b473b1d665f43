"""The base class of every family's configuration, and the marks for its fields."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache, cached_property
from typing import Any, ClassVar, Self

Value = int | str | bool | None

MOST_LAUNCH_AXES = 8  # tiletune_arguments::options


def given(*, absent: object = MISSING) -> Any:
    """Marks a field that the problem decides. Only a field with `absent` needs the mark."""
    return _field("given", absent)


def axis(*, absent: object = MISSING) -> Any:
    """Marks a field that the search chooses, and that is compiled into the kernel."""
    return _field("axis", absent)


def launch_axis(*, absent: object = MISSING) -> Any:
    """Marks an integer field that the search chooses, and that is passed at each launch."""
    return _field("launch", absent)


def _field(role: str, absent: object) -> Any:
    if absent is MISSING:
        return field(metadata={"role": role})
    # Unlike a plain default, a factory leaves no class attribute for the enumeration to find.
    return field(default_factory=lambda: absent, metadata={"role": role, "absent": absent})


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything that decides a kernel and its launch. Each family has its own subclass.

    Unmarked fields are given by the problem. No field has a plain default, since the enumeration
    relies on an unset field raising `AttributeError`.

    A field that is added to a released family declares `absent=`: the value at which the kernel
    behaves as it did before the field existed. At that value the field is left out of `key` and
    `kernel_name`, and the constructor fills it in. So stored configurations keep their names.
    """

    family: ClassVar[str]

    problem: str

    @classmethod
    @cache
    def names(cls, *roles: str) -> tuple[str, ...]:
        """The fields with one of these roles (`given`, `axis`, `launch`), in order."""
        return tuple(f.name for f in fields(cls) if f.metadata.get("role", "given") in roles)

    @classmethod
    @cache
    def absent_values(cls) -> Mapping[str, Value]:
        """The fields that declare `absent=`, with those values."""
        return {f.name: f.metadata["absent"] for f in fields(cls) if "absent" in f.metadata}

    def values(self, *roles: str) -> dict[str, Value]:
        """The fields with one of these roles, or all of them."""
        names = self.names(*(roles or ("given", "axis", "launch")))
        return {name: getattr(self, name) for name in names}

    def changed(self, changes: Mapping[str, Value]) -> Self:
        """A copy with other values."""
        if changes.keys() <= set(self.names("launch")):  # what is cached of the kernel still holds
            copied = object.__new__(type(self))
            vars(copied).update(vars(self), **changes, kernel_name=self.kernel_name)
            vars(copied).pop("key", None)
            return copied
        values: dict[str, Any] = {**self.values(), **changes}
        return type(self)(**values)

    @cached_property
    def key(self) -> str:
        """The canonical identity, as JSON."""
        return self._json(self.values())

    @cached_property
    def kernel_name(self) -> str:
        """A C identifier, shared by the configurations that differ only at launch."""
        identity = self._json(self.values("given", "axis")).encode()
        digest = hashlib.sha256(identity).hexdigest()[:8]
        return f"{self.family}_{self.problem}_{self.label}_{digest}"

    @property
    def label(self) -> str:
        """The main compile-time choices, in letters, digits and underscores."""
        raise NotImplementedError

    @property
    def launch_options(self) -> tuple[int, ...]:
        """The launch axes, as the kernel's launcher receives them."""
        return tuple(getattr(self, name) for name in self.names("launch"))

    def _json(self, values: Mapping[str, Value]) -> str:
        if absent := self.absent_values():
            values = {k: v for k, v in values.items() if k not in absent or v != absent[k]}
        return json.dumps({"family": self.family, **values}, sort_keys=True, separators=(",", ":"))
