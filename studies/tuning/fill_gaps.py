"""The last stage of a run: times a few kernels at the sizes between the tuned ones."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from tiletune.runner.evaluator import Evaluator
from tiletune.space.enumeration import Space, enumerate_space
from tiletune.space.families import FAMILIES
from tiletune.space.problem import Problem
from tiletune.space.target import Hardware, Target
from tiletune.studies.search.gaps import gap_searches
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.scheduler import run_searches
from tiletune.studies.storage.resume import describe_spaces
from tiletune.studies.storage.store import Store, Study


def fill_gaps(
    store: Store,
    spaces: Mapping[Problem, Sequence[Space]],
    target: Target,
    hardware: Hardware,
    evaluators: Sequence[Evaluator],
    progress: Progress,
) -> None:
    """Time and store the kernels that an export may then use between the tuned values of m.

    Args:
        spaces: The problems that this run has worked on, each with the spaces that it searched, if
            those are known. Other sizes of the same products in the folder count as tuned too.
    """
    studies = [each[-1] for each in store.generations.values() if each[-1].history.winner]
    products = _products(studies, spaces, target)
    searches = []
    for search, configs in gap_searches(products, (s.history for s in studies), hardware):
        if configs and progress.deadline is not None and time.monotonic() >= progress.deadline:
            progress.note(
                "The time is up before kernels were tried between the tuned sizes. The run can be "
                "exported as it is, and the same command again tries them."
            )
            return
        if configs:
            evaluators[0].prepare(configs)  # they build while the next gap is sought
            searches.append(search)
    if searches:
        progress.note("Trying further kernels for the sizes between the tuned ones.")
        run_searches(searches, evaluators, progress)


def _products(
    studies: Sequence[Study], spaces: Mapping[Problem, Sequence[Space]], target: Target
) -> Iterator[tuple[list[Study], Space]]:
    """Yield the studies of each product that has several sizes, with the space to choose from."""
    products: dict[Hashable, list[Study]] = defaultdict(list)
    for study in sorted(studies, key=lambda study: study.history.problem.m):
        products[study.history.problem.series].append(study)
    for product in products.values():
        problems = [study.history.problem for study in product]
        if problems[0].m == problems[-1].m or not any(problem in spaces for problem in problems):
            continue
        if space := _winners_space(product[-1], spaces.get(problems[-1], ()), target):
            yield product, space


def _winners_space(study: Study, searched: Sequence[Space], target: Target) -> Space | None:
    """Return the space that a study's winner came from, if it is known and builds quickly."""
    winner = study.history.winner
    family = FAMILIES.get(winner.kernel.family) if winner else None
    if family is None or not family.builds_quickly:
        return None
    if searched:
        return next((space for space in searched if space.family.name == family.name), None)
    whole = enumerate_space(family, study.history.problem, target)
    was_whole = (study.header.space or {}).items() <= describe_spaces([whole]).items()
    return whole if was_whole else None
