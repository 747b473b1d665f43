"""The operators, and the few helpers of the standard library and CUTLASS, that types are made with.

Each function returns None, or its input, where it cannot tell the value.
"""

import operator
import re
from collections.abc import Callable, Sequence

from tiletune.space.check.cpp.terms import Term, Value, as_term
from tiletune.space.elements import ELEMENTS

UNBOUND = Term("template parameter")  # the owner of a parameter that has no argument

ELEMENT_NAMES = {e.cpp.split("::")[-1]: e.name for e in ELEMENTS.values()} | {
    "int": "s32",
    "signed char": "s8",
}
CUDA_HALVES = {"half": "f16", "__half": "f16", "nv_bfloat16": "bf16", "__nv_bfloat16": "bf16"}
_OPERATORS: dict[str, Callable[..., int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: int(a / b),
    "%": operator.mod,
    "<<": lambda a, b: a << min(b, 64),
    ">>": operator.rshift,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
    "!": operator.not_,
    "min": min,
    "max": max,
}
_SPELLINGS = {"and": "&&", "or": "||", "not": "!", "const_min": "min", "const_max": "max"}
_TRANSPOSED = {"RowMajor": "ColumnMajor", "ColumnMajor": "RowMajor"}


def element_of(value: Value) -> str | None:
    """Return our name for an element type, such as `f16`."""
    term = as_term(value)
    inner = f"<{as_term(term.args[0]).name}>" if term.args else ""
    return ELEMENT_NAMES.get(term.name + inner)


def literal(text: str) -> int | None:
    digits = {"true": "1", "false": "0"}.get(text, text.lower().replace("'", "").rstrip("ul"))
    return int(digits, 0) if re.fullmatch(r"0|[1-9]\d{0,17}|0x[\da-f]{1,15}", digits) else None


def operate(symbol: str, values: Sequence[Value]) -> Value | None:
    symbol = _SPELLINGS.get(symbol, symbol)
    if symbol == "+" and any(as_term(value).name == "sizeof" for value in values):
        return max(values, key=lambda value: isinstance(value, Term))  # a size and some slack
    if symbol in ("==", "!=") and all(re.match("k[A-Z]", as_term(each).name) for each in values):
        first, second = map(as_term, values)
        if first.owner and second.owner and UNBOUND != first.owner == second.owner:  # enumerators
            return int((first == second) == (symbol == "=="))
    try:
        found = int(_OPERATORS[symbol](*values)) if all(type(v) is int for v in values) else None
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return None
    return found if found is None or abs(found) < 1 << 63 else None


def call(function: Value, args: Sequence[Value]) -> Value | None:
    match as_term(function), args:
        case Term("sizeof"), [type_]:
            element = "f16" if as_term(type_).name in CUDA_HALVES else element_of(type_)
            return ELEMENTS[element].size if element else Term("sizeof", (type_,))
        case Term("make_shape"), _:
            return Term("Shape", tuple(args))
        case Term("size" | "get", (int(index),)), [Term("Shape" | "tuple", sides)]:
            return sides[index] if 0 <= index < len(sides) else None
    return operate(as_term(function).name, args)


def simplify(term: Term) -> Value:
    """Return the value of a name from outside the text."""
    if number := re.fullmatch(r"_(\d{1,9})", term.name):
        return int(number[1])
    trait = term
    if term.owner and term.name in ("value", "type"):
        trait = term.owner
    elif term.name.endswith(("_v", "_t")):
        trait = Term(term.name[:-2], term.args)
    match trait:
        case Term("Int" | "C", (int(value),)):
            return value
        case Term("sizeof_bits", (type_,)) if (
            trait is not term and type(size := call(Term("sizeof"), [type_])) is int
        ):
            return 8 * size
        case Term("conditional", (int(condition), yes, no)) if trait is not term:
            return yes if condition else no
        case Term("is_same", (first, second)) if trait is not term:
            names = [element_of(each) or as_term(each).name.lstrip("_") for each in (first, second)]
            if all(map(is_known, (first, second))):
                return int(names[0] == names[1] and as_term(first).args == as_term(second).args)
        case Term("LayoutTranspose", (Term(order),)) if trait is not term:
            return Term(_TRANSPOSED[order]) if order in _TRANSPOSED else term
        case Term("TagToStrideA" | "TagToStrideB" | "TagToStrideC", (layout,)) if trait is not term:
            return layout  # a builder takes either
        case Term("kM" | "kN" | "kK" as side, (), Term("GemmShape", (_, _, _) as sides)):
            return sides["MNK".index(side[1])]
        case Term("kCount", (), Term(functor, (_, int(count), *_))) if "LinearComb" in functor:
            return count
    return term


def is_known(value: Value) -> bool:
    """Whether a type is surely itself, and not an alias whose definition is missing."""
    term = as_term(value)
    from_a_namespace = term.owner not in (None, UNBOUND) and not as_term(term.owner or 0).args
    builtin = isinstance(value, int) or term.name in ("void", *_TRANSPOSED, *CUDA_HALVES)
    return bool(from_a_namespace or element_of(term) or builtin or term.members)
