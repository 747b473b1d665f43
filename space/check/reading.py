"""The keys of one pasted kernel, and the means to take them from its template arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tiletune.space.check.cpp.library import UNBOUND, element_of
from tiletune.space.check.cpp.terms import Term, as_term
from tiletune.space.elements import ELEMENTS
from tiletune.space.keys import spell_extents
from tiletune.space.rules import Reason

KERNEL = "the kernel"  # in `Reading.unread`, for a reason that rules out any verdict
LAYOUTS = {"RowMajor": "row", "ColumnMajor": "col"}
OP_CLASS_NAMES = {
    "OpClassTensorOp": "tensorop",
    "OpClassSimt": "simt",
    "OpClassWmmaTensorOp": "wmma",
}


@dataclass
class Reading:
    """What was understood of one kernel.

    Attributes:
        name: Its template, or the profiler's name for it.
        unread: For each key or other argument that was not understood, the reason.
        faults: Arguments that contradict each other, in a way that keys cannot express.
        notes: What the user should know about how it was read.
        is_inner: Whether CUTLASS instantiates this template on behalf of the user's own.
        is_other_kind: Whether it is no plain GEMM or TRMM at all, but a convolution, for example.
    """

    name: str
    line: int = 0
    keys: dict[str, object] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)
    faults: list[Reason] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_inner: bool = False
    is_other_kind: bool = False

    def put(self, key: str, found: object, value: Term | int, expected: str) -> None:
        """Set a key, or if `found` is None, record that the argument `value` was not understood."""
        if found is not None:
            self.keys[key] = found
            return
        term = as_term(value)
        if unbound := [part.name for part in term.parts() if part.owner == UNBOUND]:
            why = f"depends on the parameter {unbound[0]}; paste a line that instantiates it too"
        elif term.is_from_cutlass and "Shape" not in term.name:
            why = f"is {str(term)[:80]!r}; the rules cover {expected}"
        else:
            why = (
                f"is {str(term)[:80]!r}. If that is an alias or uses one, paste its definition "
                f"too; the rules cover {expected}"
            )
        self.unread.setdefault(key, f"{key} {why}")

    def choice(self, key: str, value: Term | int, meanings: Mapping[str, object]) -> None:
        self.put(key, meanings.get(as_term(value).name), value, ", ".join(meanings))

    def element(self, key: str, value: Term | int) -> None:
        self.put(key, element_of(value), value, ", ".join(ELEMENTS))

    def number(self, key: str, value: Term | int) -> None:
        self.put(key, value if isinstance(value, int) else None, value, "whole numbers")

    def shape(self, key: str, value: Term | int, *templates: str) -> None:
        term = as_term(value)
        sides = [side for side in term.args if isinstance(side, int)]
        whole = term.name in templates and len(sides) == len(term.args) == 3
        self.put(key, spell_extents(sides) if whole else None, term, f"{templates[0]}<M, N, K>")
