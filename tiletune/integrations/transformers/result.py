"""What `Table.swap` returns: the layers that it took, and what was tuned but not taken."""

import re
from collections import defaultdict
from collections.abc import Iterable

from tiletune.space.problem import Problem


class SwapResult(list[str]):
    """The names of the modules that were swapped.

    Attributes:
        left_alone: The modules that have a tuned size but were not swapped, with the reasons.
        unused: The tuned problems that no swapped module runs, with one m for each.
    """

    def __init__(
        self, names: Iterable[str], left_alone: dict[str, str], unused: list[Problem]
    ) -> None:
        super().__init__(names)
        self.left_alone, self.unused = left_alone, unused

    def describe_not_taken(self) -> str:
        """Lists `left_alone` and `unused`, with one line for a module that every layer has."""
        groups = defaultdict(list)
        for name, reason in self.left_alone.items():
            groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), reason].append(name)
        lines = [f"table.swap took {len(self)} modules. Tuned but not taken:"]
        for (pattern, reason), names in groups.items():
            shown = f"{pattern} ({len(names)} modules)" if len(names) > 1 else names[0]
            lines.append(f"{shown or 'the model'}: {reason}")
        for problem in self.unused:
            shown = f"{problem.name} ({problem})" if problem.name else str(problem)
            lines.append(f"{shown}: no swapped module runs this product")
        return "\n  ".join(lines)
