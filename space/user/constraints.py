"""Users' constraints, such as `tile_m * tile_n <= 32768`.

Python's parser makes the tree, and this module gives meaning to a few of its nodes. The text is
never compiled or run, and every other node is refused.
"""

import ast
import operator
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tiletune.errors import TiletuneError, require_choice

LONGEST = 500  # characters
DEEPEST = 32
LARGEST = 10**18

_Values = Mapping[str, Any]
_Term = tuple[type, Callable[[_Values], Any]]  # `int`, `bool` or `str`, and how to compute it

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_ORDERS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_KINDS = {int: "a number", bool: "true or false", str: "a quoted word"}


@dataclass(frozen=True)
class Constraint:
    """A condition, and the names that it reads."""

    text: str
    names: tuple[str, ...]
    _compute: Callable[[_Values], Any]

    def holds(self, values: _Values) -> bool:
        """Evaluate the condition. A division by zero makes it false."""
        try:
            return bool(self._compute(values))
        except ArithmeticError:
            return False


def parse_constraint(text: str, kinds: Mapping[str, type]) -> Constraint:
    """Parse a constraint. `kinds` has the names that it may read: `int`, `bool` or `str`."""
    reader = _Reader(kinds)
    try:
        compute = reader.expect(_tree(text), bool, 0)
    except TiletuneError as error:
        raise TiletuneError(f"constraint {text[:80]!r}: {error}") from None
    return Constraint(text.strip(), tuple(reader.names), compute)


def _tree(text: str) -> ast.expr:
    if len(text) > LONGEST:
        raise TiletuneError(f"it has over {LONGEST} characters; split it into several")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise TiletuneError(
            "it is malformed; write, for example, tile_m * tile_n <= 32768 and stages != 2"
        ) from None


class _Reader:
    """Turns a tree into a function, and checks the kind of each part."""

    def __init__(self, kinds: Mapping[str, type]) -> None:
        self._kinds = kinds
        self.names: dict[str, None] = {}

    def expect(self, node: ast.expr, kind: type, depth: int) -> Callable[[_Values], Any]:
        found, compute = self._term(node, depth + 1)
        if found is not kind:
            raise TiletuneError(
                f"{ast.unparse(node)} is {_KINDS[found]}; it must be {_KINDS[kind]}"
            )
        return compute

    def _term(self, node: ast.expr, depth: int) -> _Term:
        if depth > DEEPEST:
            raise TiletuneError(f"it is nested more than {DEEPEST} deep; split it into several")
        match node:
            case ast.Constant(bool() | str() as value):
                return type(value), lambda values: value
            case ast.Constant(int() | float() as number) if number <= LARGEST:
                return int, lambda values: number
            case ast.Name("true" | "false" as word):
                return bool, lambda values: word == "true"
            case ast.Name(name):
                require_choice("name", name, self._kinds)
                self.names[name] = None
                return self._kinds[name], lambda values: values[name]
            case ast.UnaryOp(ast.Not(), operand):
                denied = self.expect(operand, bool, depth)
                return bool, lambda values: not denied(values)
            case ast.UnaryOp(ast.USub(), operand):
                negated = self.expect(operand, int, depth)
                return int, lambda values: -negated(values)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                a, b = self.expect(left, int, depth), self.expect(right, int, depth)
                return int, lambda values: _ARITHMETIC[type(op)](a(values), b(values))
            case ast.BoolOp(joint, operands):
                parts = [self.expect(operand, bool, depth) for operand in operands]
                join = all if isinstance(joint, ast.And) else any
                return bool, lambda values: join(part(values) for part in parts)
            case ast.Call(ast.Name("min" | "max" as which), [_, _, *_] as operands, []):
                parts = [self.expect(operand, int, depth) for operand in operands]
                pick = min if which == "min" else max
                return int, lambda values: pick(part(values) for part in parts)
            case ast.Compare(left, ops, rights):
                links = zip([left, *rights], ops, rights, strict=False)
                parts = [self._comparison(*link, depth) for link in links]
                return bool, lambda values: all(part(values) for part in parts)
        raise TiletuneError(
            "it has something other than names, numbers, quoted words, + - * / // %, "
            "comparisons, in [...], and, or, not, min and max"
        )

    def _comparison(
        self, left: ast.expr, op: ast.cmpop, right: ast.expr, depth: int
    ) -> Callable[[_Values], bool]:
        if type(op) in _ORDERS:
            a, b = self.expect(left, int, depth), self.expect(right, int, depth)
            return lambda values: _ORDERS[type(op)](a(values), b(values))
        if isinstance(op, ast.Eq | ast.NotEq):
            others = [right]
        elif isinstance(op, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Tuple):
            others = right.elts
        else:
            raise TiletuneError("compare with == or !=, or with `in` and a list such as [64, 128]")
        kind, subject = self._term(left, depth + 1)
        members = [self.expect(other, kind, depth) for other in others]
        wanted = isinstance(op, ast.Eq | ast.In)
        return lambda values: (subject(values) in [member(values) for member in members]) == wanted
