"""Rules say what compiles, launches and is right. They never judge speed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tiletune.space.config import Config
from tiletune.space.problem import Problem
from tiletune.space.target import Target


@dataclass(frozen=True)
class Rule:
    """A named check that returns the reason for a rejection, with numbers, or None."""

    name: str
    check: Callable[[Any, Any], str | None]
    needs_problem: bool = False


@dataclass(frozen=True)
class Reason:
    """Why a configuration is illegal."""

    rule: str
    message: str


def rule(check: Callable[[Any, Target], str | None]) -> Rule:
    """Make a rule of a function `(config, target)`: about a kernel, whatever it computes.

    The function returns None to accept the kernel, or a sentence that says why not. It must read
    no launch axis, and catch no `AttributeError`: axes are set one at a time.
    """
    return Rule(check.__name__, check)


def problem_rule(check: Callable[[Any, Problem], str | None]) -> Rule:
    """Make a rule of a function `(config, problem)`: about a kernel and its launch on a problem.

    The function answers as for `rule`. The problem arrives with a row-major output.
    """
    return Rule(check.__name__, check, needs_problem=True)


def broken_rules(
    rules: Iterable[Rule], config: Config, target: Target, problem: Problem | None = None
) -> list[Reason]:
    """Return every rule that a configuration breaks. Problem rules need the `problem`."""
    reasons = []
    for each in rules:
        subject = problem if each.needs_problem else target
        if subject is not None and (message := each.check(config, subject)):
            reasons.append(Reason(each.name, message))
    return reasons


def is_power_of_two(number: int) -> bool:
    return number > 0 and not number & (number - 1)


@rule
def sizes_are_aligned(config: Any, target: Target) -> str | None:
    """An access may not straddle the end of a row (`can_implement` in gemm/kernel/*)."""
    m, n, k = config.m, config.n, config.k
    a, b = (("m", m), ("k", k)), (("k", k), ("n", n))
    if side := getattr(config, "side", None):
        order = ("m", m) if side == "left" else ("n", n)
        a, b = (order, order), (("m", m), ("n", n))
    for letter, sides in (("a", a), ("b", b), ("c", (("m", m), ("n", n)))):
        key, extent = sides[getattr(config, f"layout_{letter}") == "row"]
        if extent % (align := getattr(config, f"align_{letter}")):
            return (
                f"{key} is {extent:,}, and is contiguous in {letter.upper()}; it must be a "
                f"multiple of align_{letter}, which is {align}"
            )
    return None


@rule
def fits_shared_memory(config: Any, target: Target) -> str | None:
    """A block's shared memory is limited by the architecture."""
    if config.smem_bytes > target.smem_bytes:
        return (
            f"needs {config.smem_bytes:,} bytes of shared memory; {target.arch} has "
            f"{target.smem_bytes:,}. Use fewer stages or a smaller tile"
        )
    return None


@problem_rule
def every_split_has_work(config: Any, problem: Problem) -> str | None:
    """A block without a step would contribute sums that were never set."""
    if problem.k <= (config.split_k - 1) * config.tile_k:
        return f"k is {problem.k}, too short for {config.split_k} parts of {config.tile_k}"
    return None


@problem_rule
def groups_are_experts(config: Any, problem: Problem) -> str | None:
    """The weights are one stack of equal matrices."""
    if problem.sizes:
        return f"serves experts that share n and k, not a list of {len(problem.sizes)} sizes"
    return None
