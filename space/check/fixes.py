"""Searches for the legal configuration nearest to an illegal one."""

import heapq
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tiletune.space.config import Config, Value
from tiletune.space.elements import ELEMENTS
from tiletune.space.rules import Rule
from tiletune.space.target import Target

POWERS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
MOST_TRIES = 4000  # about a tenth of a second
# Each rule that is still broken counts as this much distance, which leads the search downhill.
RULE_COST = 2.0


class Move(NamedTuple):
    """One change to a configuration.

    Attributes:
        cost: How far it takes the user from what they wrote.
        knob: What it changes, such as `stages`. A fix has at most one move for each.
    """

    cost: float
    knob: str
    changes: Mapping[str, Value]


def resize_cost(old: int, new: int) -> float:
    """Return the cost of changing a number: 1, and a little for each doubling."""
    return 0 if old == new else 1 + abs(math.log2(max(1, new) / max(1, old))) / 8


def numbers(config: Config, key: str, values: Iterable[int]) -> Iterator[Move]:
    old = getattr(config, key)
    return (Move(resize_cost(old, new), key, {key: new}) for new in values if new != old)


def choices(config: Config, key: str, values: Iterable[Value], cost: float) -> Iterator[Move]:
    return (Move(cost, key, {key: new}) for new in values if new != getattr(config, key))


def axis_moves(config: Config, target: Target) -> Iterator[Move]:
    """Change any axis to any usual value. It serves families that list no moves of their own."""
    for key, value in config.values("axis").items():
        if isinstance(value, bool):
            yield from choices(config, key, [not value], 1.2)
        elif isinstance(value, int):
            yield from numbers(config, key, POWERS)


def operand_moves(config: Any) -> Iterator[Move]:
    """Change a CUTLASS kernel's operands. Changes to the user's data cost the most."""
    for key in ("align_a", "align_b", "align_c"):
        for move in numbers(config, key, POWERS[:5]):
            stricter = move.changes[key] > getattr(config, key)
            yield move._replace(cost=move.cost + stricter)
    element = ELEMENTS[config.dtype_a]
    yield from choices(config, "dtype_acc", element.accumulators[:1], 3)
    yield from choices(config, "layout_a", ["row"], 5)
    yield from choices(config, "layout_b", ["col"], 5)
    yield from choices(config, "dtype_b", [element.name], 6)
    yield from choices(config, "dtype_c", [element.output], 6)


class _Point(NamedTuple):
    """An illegal configuration that the search has reached, with its first broken rule."""

    values: dict[str, Value]
    cost: float
    knobs: frozenset[str]
    rule: Rule
    message: str
    broken: int


def nearest_legal(
    config: Config, target: Target, rules: Sequence[Rule], moves: Iterable[Move]
) -> Config | None:
    """Return the nearest legal configuration that a bounded search finds, or None.

    A schedule, an instruction or a type is chosen on purpose. So each such change that a fix makes
    is withdrawn in turn, to see whether other sizes can do without it.
    """
    moves = list(moves)
    fixed = _search(config, target, rules, moves)
    kept: set[str] = set()
    while fixed:
        made = [move.knob for move in moves if _changes_a_choice(move, config, fixed)]
        if not (untried := [knob for knob in made if knob not in kept]):
            break
        kept.add(untried[0])
        allowed = {*made, *(move.knob for move in moves if _is_a_size(move))} - {untried[0]}
        fixed = _search(config, target, rules, [m for m in moves if m.knob in allowed]) or fixed
    return fixed


def _is_a_size(move: Move) -> bool:
    return all(re.fullmatch(r"(tile|warp|cluster)_[mnk]|stages|carveout", k) for k in move.changes)


def _changes_a_choice(move: Move, old: Config, new: Config) -> bool:
    taken = all(getattr(new, key) == value for key, value in move.changes.items())
    differs = any(getattr(old, key) != value for key, value in move.changes.items())
    return taken and differs and not _is_a_size(move)


def _search(
    config: Config, target: Target, rules: Sequence[Rule], moves: Iterable[Move]
) -> Config | None:
    """Search best-first from an illegal configuration. Returns None after `MOST_TRIES`.

    Each step must answer the first broken rule: a move that leaves its message as it was is
    dropped after that one check. So few configurations meet all the rules.
    """
    ordered = sorted(moves, key=lambda move: move.cost)
    queue: list[tuple[float, int, _Point, int]] = []
    arrival = itertools.count()

    def offer(point: _Point, index: int) -> None:
        """Queue the point's cheapest move from `index` on."""
        while index < len(ordered) and ordered[index].knob in point.knobs:
            index += 1
        if index < len(ordered):
            promise = point.cost + ordered[index].cost + RULE_COST * point.broken
            heapq.heappush(queue, (promise, next(arrival), point, index))

    def is_legal(candidate: Config, values: dict[str, Value], cost: float, knobs: Any) -> bool:
        broken = [(rule, said) for rule in rules if (said := rule.check(candidate, target))]
        if broken:
            offer(_Point(values, cost, knobs, *broken[0], len(broken)), 0)
        return not broken

    if is_legal(config, config.values(), 0, frozenset()):
        return config
    seen = set()
    for _ in range(MOST_TRIES):
        if not queue:
            break
        _, _, point, index = heapq.heappop(queue)
        offer(point, index + 1)
        move = ordered[index]
        values = {**point.values, **move.changes}
        candidate = object.__new__(type(config))  # a frozen dataclass's own __init__ is slow
        vars(candidate).update(values)
        if point.rule.check(candidate, target) == point.message:
            continue
        if (identity := tuple(values.values())) not in seen:
            seen.add(identity)
            if is_legal(candidate, values, point.cost + move.cost, point.knobs | {move.knob}):
                return candidate
    return None
