"""The keys of one pasted kernel, and the means to take them from its template arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tiletune.space.check.cpp.library import CUDA_HALVES, UNBOUND, element_of
from tiletune.space.check.cpp.terms import Value, as_term
from tiletune.space.elements import ELEMENTS
from tiletune.space.keys import spell_extents
from tiletune.space.rules import Reason

KERNEL = "the kernel"  # in `Reading.unread`, for a reason that rules out any verdict
# For each key that is a choice, CUTLASS's names for its values and ours.
CHOICES: dict[str, Mapping[str, str]] = {
    **{f"layout_{x}": {"RowMajor": "row", "ColumnMajor": "col"} for x in "abc"},
    "op_class": {
        "OpClassTensorOp": "tensorop",
        "OpClassSimt": "simt",
        "OpClassWmmaTensorOp": "wmma",
    },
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

    def take(self, key: str, value: Value, choices: Mapping[str, Mapping[str, str]]) -> None:
        """Set a key from a template argument, or record that the argument was not understood."""
        term = as_term(value)
        found: object
        if key in choices:
            found, covered = choices[key].get(term.name), ", ".join(choices[key])
        elif key.startswith(("dtype", "epilogue_")):
            found, covered = element_of(term) or CUDA_HALVES.get(term.name), ", ".join(ELEMENTS)
            if term.name in CUDA_HALVES:
                self.refuse(f"{key}'s name", term, "half_t and bfloat16_t, and not CUDA's own")
        elif key in ("tile", "warp", "instruction", "cluster"):
            sides = [side for side in term.args if isinstance(side, int)]
            kinds = ("Shape", "tuple") if "api" in self.keys else ("GemmShape",)
            whole = term.name in kinds and len(sides) == len(term.args) == 3
            found, covered = spell_extents(sides) if whole else None, f"{kinds[0]}<M, N, K>"
        else:
            found, covered = value if isinstance(value, int) else None, "whole numbers"
        if found is None or term.members:  # a struct of the text is not CUTLASS's of that name
            self.refuse(key, term, covered)
        else:
            self.keys[key] = found

    def fault(self, rule: str, message: str) -> None:
        self.faults.append(Reason(rule, message))

    def refuse(self, what: str, value: Value, covered: str) -> None:
        """Record that the argument `value` was not understood."""
        term = as_term(value)
        if unbound := [part.name for part in term.parts() if part.owner == UNBOUND]:
            why = f"depends on the parameter {unbound[0]}; paste a line that instantiates it too"
        elif term.name in CUDA_HALVES or (term.is_from_cutlass and "Shape" not in term.name):
            why = f"is {str(term)[:80]!r}; the rules cover {covered}"
        else:
            why = (
                f"is {str(term)[:80]!r}. If that is an alias or uses one, paste its definition "
                f"too; the rules cover {covered}"
            )
        self.unread.setdefault(what, f"{what} {why}")
