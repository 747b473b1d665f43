"""What a family gives `tune check`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tiletune.space.check.cpp.terms import Instantiation
from tiletune.space.check.fixes import Move, axis_moves
from tiletune.space.check.reading import Reading
from tiletune.space.rules import Rule
from tiletune.space.target import Target


@dataclass(frozen=True)
class Checker:
    """How to read, judge and fix a configuration that a user wrote.

    Attributes:
        parse: Turns keys into a configuration and the target to hold it against.
        rules: The rules that need no problem.
        moves: Lists the changes that a fix may be made of.
        note: Returns something worth knowing about a legal configuration, or None.
        templates: A pattern for the names of the C++ templates that `read_types` looks at.
        read_types: Picks the family's kernels from a text's instantiations, and reads their keys.
        read_aliases: Reads the aliases of a text that has no kernel, by their usual names.
        read_name: Reads a kernel's name from CUTLASS's profiler, if it is one of this family's.
    """

    parse: Callable[[Mapping[str, object]], tuple[Any, Target]]
    rules: Sequence[Rule]
    moves: Callable[[Any, Target], Iterable[Move]] = axis_moves
    note: Callable[[Any, Target], str | None] = lambda config, target: None
    templates: str = ""
    read_types: Callable[[list[Instantiation]], Iterable[tuple[Instantiation, Reading]]] = (
        lambda found: ()
    )
    read_aliases: Callable[[Mapping[str, Instantiation]], list[Reading]] = lambda aliases: []
    read_name: Callable[[str], Reading | None] = lambda name: None
