"""Writes the CUTLASS winners as a C++ header, for engines that build their own CUTLASS."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tiletune.codegen.render import TEMPLATES, render_text
from tiletune.errors import TiletuneError
from tiletune.export.routes import Route, RoutedProblem, plan_products
from tiletune.export.winners import Tuned
from tiletune.space.config import Config
from tiletune.space.families import FAMILIES, find_family, legal_spaces
from tiletune.space.problem import MAX_EXTENT, Problem
from tiletune.space.target import Target

FAMILY_TEMPLATE = "header.j2"  # beside the template of a family whose kernels are C++ types


def cutlass_header(tuned: Tuned) -> tuple[bytes, list[str]]:
    """Return the header, and a reason for each winner that is not in it."""
    templates = {w.config.family: _template(w.config.family) for w in tuned.winners}
    others = [winner for winner in tuned.winners if not templates[winner.config.family]]
    left_out = [f"{w.problem}: {w.config.family} kernels are no CUTLASS types" for w in others]
    remedy = _remedy([winner.problem for winner in others], tuned.target)
    if len(left_out) == len(tuned.winners):
        retune = f"{remedy}, or " if remedy else ""
        raise TiletuneError(
            f"no winner can go in a header ({left_out[0]}); {retune}export a bundle"
        )
    if remedy:
        left_out[-1] += f"; {remedy}"
    functions: dict[str, list[tuple[str, list[tuple[str, Config]]]]] = defaultdict(list)
    used: dict[Config, None] = {}
    kept = tuned.keeping(winner for winner in tuned.winners if templates[winner.config.family])
    for product in plan_products(kept):
        branches = list(_branches(product))
        functions[product.problem.row_major.signature].append((_shape(product), branches))
        used |= dict.fromkeys(config for _, config in branches)

    launches: Counter[str] = Counter()
    choices, families = {}, defaultdict(list)
    for config in used:
        launches[config.kernel_name] += 1
        choices[config] = f"{config.kernel_name}_{launches[config.kernel_name]}"
        families[templates[config.family]].append(config)
    text = render_text(
        "bundle/kernels.cuh.j2",
        arch=tuned.target.arch,
        templates=templates,
        families=families,
        choices=choices,
        functions=functions,
    )
    return text.encode(), left_out


def _remedy(problems: Sequence[Problem], target: Target) -> str:
    """Say how to tune these problems for a header, if a family of CUTLASS types serves any."""
    able = []
    for name in sorted(filter(_template, FAMILIES)):
        for problem in {each.series: each for each in problems}.values():
            with suppress(TiletuneError):  # it has no legal kernel
                able += [space.family.name for space in legal_spaces(problem, target, [name])]
                break
    return f"tune with --family {' or '.join(able)} and another --out" if able else ""


def _template(family: str) -> str | None:
    name = Path(find_family(family).template).with_name(FAMILY_TEMPLATE)
    return str(name) if not name.is_absolute() and (TEMPLATES / name).is_file() else None


def _shape(product: RoutedProblem) -> str:
    return " && ".join(
        f"{side} == {extent or product.free_side}"
        for side, extent in zip("mnk", product.extents, strict=True)
        if side != product.free_side
    )


def _branches(product: RoutedProblem) -> Iterator[tuple[str, Config]]:
    size = product.free_side
    if size is None:
        yield "true", product.routes[0].config
        return
    buckets = [route for route in product.routes if not route.timing]
    for route in product.routes:
        bucket = next((each for each in buckets if each.holds(route.last)), None)
        if not (route.timing and bucket and bucket.config == route.config):
            yield _condition(size, route), route.config


def _condition(size: str, route: Route) -> str:
    if route.first == route.last:
        return f"{size} == {route.last}"
    terms = {
        f"{size} >= {route.first}": True,
        f"{size} <= {route.last}": route.last < MAX_EXTENT,
        f"{size} % {route.multiple} == 0": route.multiple > 1,
    }
    return " && ".join(filter(terms.get, terms))
