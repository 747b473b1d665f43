"""Verifies and times the binaries of a bundle, with the launch options that it ships.

Nothing is built, and no template or family is consulted, so any release's bundle can be checked.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tiletune.codegen.artifact import Artifact
from tiletune.errors import TiletuneError
from tiletune.export.routes import RoutedProblem
from tiletune.formats.abi import flags
from tiletune.formats.fleet import Gpu
from tiletune.formats.run_folder import BEST_FILE
from tiletune.formats.table_reading import read_winners
from tiletune.runner.device import Device
from tiletune.runner.libraries import require_libraries
from tiletune.runner.process.client import Worker
from tiletune.runner.result import Comparison
from tiletune.serving.bundle import DISPATCH_FILE, check_bundle
from tiletune.space.config import MOST_LAUNCH_AXES
from tiletune.space.problem import Problem
from tiletune.studies.replay.remeasure import Remeasured, require_devices
from tiletune.studies.search.sizes import resized

Row = Mapping[str, Any]


class _Plan(NamedTuple):
    """A `plan` record. A span is a first size, a last size, and the multiple that it serves."""

    product: Sequence[str]
    kernel: str
    options: tuple[int, ...]
    span: tuple[int, ...]
    span_of_n: tuple[int, ...]  # only for a TRMM whose n varies apart from its m


@dataclass
class _Section:
    """One GPU model's part of dispatch.txt, and its rows of the bundle's table."""

    device: str
    rows: Sequence[Row]
    builds: dict[str, dict[int, Sequence[str]]] = field(default_factory=dict)
    plans: list[_Plan] = field(default_factory=list)


def remeasure_bundle(folder: Path, note: Callable[[str], None]) -> tuple[str, list[Remeasured]]:
    """Return the GPU's name, and the outcome of each kernel that the bundle would give it.

    Each winner runs on its problem, and each other kernel at the first size that it serves.

    Raises:
        TiletuneError: The bundle is damaged, or has no code for any GPU here.
    """
    check_bundle(folder)
    try:
        sections = _read_sections(folder)
        device, section = _choose(sections, require_devices(), folder)
        launches = _launches(section)
    except (ValueError, LookupError, ArithmeticError, StopIteration):
        raise TiletuneError(
            f"the bundle {folder} is damaged: {DISPATCH_FILE} does not fit {BEST_FILE}; copy or "
            f"export it again"
        ) from None
    require_libraries(device)
    if other_model := section.device != device.name:
        note(f"{folder} was timed on the {section.device}, so its times are not compared.")
    found = []
    with Worker(device, note) as worker:
        for problem, plan, row in launches:
            library, image = section.builds[plan.kernel][device.capability]
            cubin = None if image == "-" else str(folder.resolve() / image)
            files = Artifact(plan.kernel, "", str(folder.resolve() / library), None, None, 0, cubin)
            now = Comparison((worker.trial(problem, (files, plan.options)),))
            if now.finalists[0].ok:
                now = worker.compare(problem, [(files, plan.options)])
            then, (result,) = {} if other_model else row, now.finalists
            recorded = plan.kernel, then.get("time_us"), then.get("speedup")
            found.append(Remeasured(problem, *recorded, result, now.speedup(result)))
    return device.name, found


def _read_sections(folder: Path) -> list[_Section]:
    rows = read_winners(folder / BEST_FILE).to_pylist()
    gpus = list(dict.fromkeys(map(Gpu.of, rows)))  # in the order of the sections
    sections: list[_Section] = []
    product: Sequence[str] = ()
    for word, *fields in map(str.split, (folder / DISPATCH_FILE).read_text().splitlines()):
        if word == "device":
            own = [row for row in rows if Gpu.of(row) == gpus[len(sections)]]
            sections.append(_Section(" ".join(fields), own))
        elif word == "kernel":
            sections[-1].builds[fields[0]] = {}
        elif word == "build":
            next(reversed(sections[-1].builds.values()))[int(fields[0])] = fields[1:3]
        elif word == "product":
            product = fields
        elif word == "plan":
            kernel, span = list(sections[-1].builds)[int(fields[3])], tuple(map(int, fields[:3]))
            rest = tuple(map(int, fields[5:]))
            options, span_of_n = rest[:MOST_LAUNCH_AXES], rest[MOST_LAUNCH_AXES:]
            sections[-1].plans.append(_Plan(product, kernel, options, span, span_of_n))
    return sections


def _choose(
    sections: Sequence[_Section], devices: Sequence[Device], folder: Path
) -> tuple[Device, _Section]:
    """As `tiletune_open` does: a section of the GPU's own model, or the first with code for it."""
    able = [
        (device, section)
        for device in devices
        for section in sections
        if all(device.capability in builds for builds in section.builds.values())
    ]
    if not able:
        built = {each for s in sections for builds in s.builds.values() for each in builds}
        raise TiletuneError(
            f"{folder} holds code for {' and '.join(f'sm{each}' for each in sorted(built))}, and "
            f"the {devices[0].name} is sm{devices[0].capability}; run this on a GPU that it is for"
        )
    return min(able, key=lambda pair: pair[0].name != pair[1].device)


def _launches(section: _Section) -> list[tuple[Problem, _Plan, Row]]:
    """Return each problem to run, its plan, and its recorded row if it was tuned."""
    launches = []
    tuned = [Problem.from_row(row) for row in section.rows]
    for problem, row in zip(tuned, section.rows, strict=True):
        plans = (
            plan
            for plan in section.plans
            if plan.kernel == row["kernel"]
            and plan.span[0] <= problem.m <= plan.span[1]
            and not plan.span_of_n
            and _is_for(plan, problem)
        )
        launches.append((problem, next(plans), row))
    seen = {row["kernel"] for row in section.rows}
    for plan in section.plans:
        if plan.kernel in seen or (m := _first_size(*plan.span)) is None:
            continue
        like = next(each for each in tuned if _is_for(plan, each))
        if not plan.span_of_n:
            problem = resized(like, m)
        elif n := _first_size(*plan.span_of_n):
            problem = replace(like.row_major, m=m, n=n, k=m if like.row_major.side == "left" else n)
        else:
            continue
        seen.add(plan.kernel)
        launches.append((problem, plan, {}))
    return launches


def _first_size(first: int, last: int, multiple: int) -> int | None:
    return size if (size := first + -first % multiple) <= last else None


def _is_for(plan: _Plan, problem: Problem) -> bool:
    """Whether the plan's `product` record is that of the problem, at some size."""
    one = problem.row_major
    extents = plan.product[4:7] if plan.span_of_n else RoutedProblem(problem, ()).extents
    words = [one.kind, one.dtype, one.layout, flags(one), *extents, one.groups or one.batch]
    words += [*plan.product[8:10], *chain(*one.sizes)]  # after the sizes of elements
    return list(map(str, words)) == plan.product[: len(words)]
