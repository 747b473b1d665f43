"""What a table keeps for running its bundle."""

import itertools
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

from tiletune.serving.library import Library
from tiletune.serving.missed import Misses

OUTCOMES = ("tiletune", "vendor", "untuned", "unsuitable")

# An operator's arguments can hold a name, but no object.
BY_NAME: "WeakValueDictionary[str, Dispatcher]" = WeakValueDictionary()
_numbers = itertools.count(1)


class Dispatcher:
    """A bundle's library, and a record of the calls so far.

    Attributes:
        calls: What was decided for each form of call, so that a repeat costs one look-up.
        counts: The calls by outcome.
        misses: The problems of the calls that were `untuned`.
    """

    def __init__(self, folder: Path) -> None:
        self.library = Library(folder)
        self.library.check_architecture()
        self.calls: dict[Hashable, Any] = {}
        self.counts = dict.fromkeys(OUTCOMES, 0)
        self.misses = Misses()
        self.name = f"bundle{next(_numbers)}"
        BY_NAME[self.name] = self

    def __deepcopy__(self, memo: object) -> Self:  # a copy of a model shares the loaded kernels
        return self
