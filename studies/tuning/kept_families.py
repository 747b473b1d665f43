"""Keeps a folder's products in their family, where another has become the target's default."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

from tiletune.space.enumeration import Space
from tiletune.space.families import legal_spaces
from tiletune.space.problem import Problem
from tiletune.studies.storage.resume import searched_families
from tiletune.studies.storage.store import Store
from tiletune.studies.tuning.request import Request


def kept_spaces(
    request: Request,
    spaces: Mapping[Problem, Sequence[Space]],
    store: Store,
    note: Callable[[str], None],
) -> dict[Problem, list[Space]]:
    """Return the spaces that replace a leading family's, for the problems that began without it.

    A problem that is new to the folder follows the other sizes of its product, so that an export
    which served those serves it too.
    """
    if request.families:
        return {}
    own = {problem: searched_families(each[-1]) for problem, each in store.generations.items()}
    of_product: dict[Hashable, set[str]] = defaultdict(set)
    for problem, names in own.items():
        of_product[problem.series] |= names
    kept, leaders = {}, set()
    for problem, (first, *_) in spaces.items():
        began = own.get(problem) or of_product[problem.series]
        if began and first.family.leads(first.target) and first.family.name not in began:
            legal = legal_spaces(
                problem, first.target, (), request.narrowed, request.user, leaders_first=False
            )
            if legal[0].family.name in began:
                kept[problem] = legal
                leaders.add(first.family.name)
    if kept:
        names = {legal[0].family.name for legal in kept.values()}
        note(
            f"Going on with {' and '.join(sorted(names))} for {len(kept):,} of the {len(spaces):,} "
            f"problems, as {store.folder} began. Another --out would search "
            f"{' and '.join(sorted(leaders))}."
        )
    return kept
