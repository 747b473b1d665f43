"""What a family gives `tune check`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tiletune.space.check.fixes import Move, axis_moves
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
    """

    parse: Callable[[Mapping[str, object]], tuple[Any, Target]]
    rules: Sequence[Rule]
    moves: Callable[[Any, Target], Iterable[Move]] = axis_moves
    note: Callable[[Any, Target], str | None] = lambda config, target: None
