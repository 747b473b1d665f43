"""Holding what was read from a file against the annotations of its dataclass."""

import dataclasses
from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

_PLAIN: dict[Any, Callable[[Any], bool]] = {
    int: lambda value: type(value) is int and abs(value) < 2**53,
    float: lambda value: type(value) is float or _PLAIN[int](value),
    NoneType: lambda value: value is None,
}


def conforms(value: Any) -> bool:
    """Whether each field, and everything inside it, has its declared type."""
    kind: Any = type(value)
    return _test(kind)(value)


@cache
def _test(hint: Any) -> Callable[[Any], bool]:
    if dataclasses.is_dataclass(hint):
        hints = get_type_hints(hint)
        fields = [
            (each.name, _test(hints[each.name]))
            for each in dataclasses.fields(hint)
            if each.name != "earlier"
        ]
        return lambda value: (
            type(value) is hint and all(test(getattr(value, name)) for name, test in fields)
        )
    origin, tests = get_origin(hint), [_test(each) for each in get_args(hint) if each is not ...]
    if origin is UnionType:
        return lambda value: any(test(value) for test in tests)
    if origin is dict:
        return lambda value: type(value) is dict and all(map(tests[1], value.values()))
    if origin in (list, tuple):
        return lambda value: type(value) is origin and all(map(tests[0], value))
    return _PLAIN.get(hint, lambda value: not isinstance(hint, type) or isinstance(value, hint))
