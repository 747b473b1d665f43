"""C++ types and constants after every alias has been replaced by its meaning."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Term:
    """A name that the text does not define further, such as `gemm::GemmShape<64, 64, 32>`.

    A pointer has the name `*` and one argument. An expression that has no value here keeps its
    text as its name.

    Attributes:
        owner: What stands before its `::`.
        members: For a struct or a namespace of the text, the scope in which to find its members.
        origin: The text that spelled it.
    """

    name: str
    args: tuple["Term | int", ...] = ()
    owner: "Term | None" = None
    members: object = field(default=None, compare=False)
    origin: str = field(default="", compare=False)

    def __str__(self) -> str:
        owner = f"{self.owner.name}<...>::" if self.owner and self.owner.args else ""
        args = ", ".join(term.name + "<...>" * bool(term.args) for term in map(as_term, self.args))
        return owner + self.name + f"<{args}>" * bool(args)

    @property
    def is_from_cutlass(self) -> bool:
        """Whether it is written as a name in one of CUTLASS's namespaces."""
        owner = self.owner
        return bool(owner and (owner.name in ("cutlass", "cute") or owner.is_from_cutlass))

    def is_in(self, *path: str) -> bool:
        """Whether its qualifiers, as far as they are written, end with `path`."""
        if not path or self.owner is None:
            return True
        return self.owner.name == path[-1] and self.owner.is_in(*path[:-1])

    def parts(self) -> Iterator["Term"]:
        """Yield this term, and those among its arguments at any depth."""
        yield self
        for argument in self.args:
            yield from as_term(argument).parts()


Value = Term | int
OMITTED = Term("__omitted")  # where a user wrote `...` for some arguments


def as_term(value: Value) -> Term:
    return value if isinstance(value, Term) else Term(str(value))


@dataclass(frozen=True)
class Instantiation:
    """A template that the text instantiates.

    Attributes:
        line: Where it stands, counted from 1.
        failure: Why its arguments could not be read at all, or None.
        meanings: The meaning taken for each alias that has several, as `Name = text`.
        nearby: Returns the value of a name such as `Config::kStages`, as seen from that line.
    """

    term: Term
    line: int
    failure: str | None = None
    meanings: tuple[str, ...] = ()
    nearby: Callable[[str], Value] = field(default=Term, compare=False)
