"""Time the rows that `fit_cost.py` learns from: plausible kernels, on varied problems.

python benchmarks/record_fitting.py wgmma|mma|cutlass2x FILE.json.xz

Their n and k are in neither the suites nor the recordings on which the search is judged.
"""

import itertools
import random
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tiletune import Problem
from tiletune.runner.backends import live_evaluators
from tiletune.runner.machine import Machine, find_machine
from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.families import legal_spaces
from tiletune.space.ranking import rank
from tiletune.studies.samplers.plain import ListSampler, shuffled_rows
from tiletune.studies.search.plan import Search
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.scheduler import run_searches
from tiletune.studies.storage.archive import write_recording
from tiletune.studies.storage.store import Store

DENSE = {
    (3584, 3584): (2, 48, 200, 768, 3072),
    (4608, 3584): (8, 96, 512),
    (3584, 18944): (24, 160, 640),
    (18432, 2304): (4, 80, 256, 1536),
    (1280, 8192): (16, 128, 448, 2048),
    (2304, 1152): (32, 384, 6144),
}
EXPERTS = {
    (64, 2816, 2048): (96, 1536, 12288),
    (64, 2048, 1408): (24, 4096, 24576),
    (16, 3584, 2560): (64, 768, 6144),
    (8, 5120, 3072): (320, 3072),
    (160, 768, 2560): (512, 9600),
}
TRIANGLES = {
    "bf16": ((1536, 6144), (3072, 3072), (5120, 2560)),
    "f32": ((1536, 1536), (2560, 3072)),
    "f64": ((1536, 2560), (3072, 1280)),
}
PRODUCTS = [
    *(Problem.gemm(m, n, k) for (n, k), ms in DENSE.items() for m in ms),
    *(Problem.experts(m, n, k, count) for (count, n, k), ms in EXPERTS.items() for m in ms),
]
TRMMS = [Problem.trmm(*size, dtype=dtype) for dtype, sizes in TRIANGLES.items() for size in sizes]
SMALL = [each for each in PRODUCTS if each.flops < 1e11]
PACKED = [
    replace(each, weight_format="mxfp4" if each.groups else "int4g128")
    for each in SMALL
    if each.m <= 128 * (each.groups or 1)
]


class Plan(NamedTuple):
    arch: str
    problems: list[Problem]
    own_kernels: int  # each problem's best-ranked, which are built beside the drawn ones
    drawn: int = 1000  # kernels for each kind of problem
    rows: int = 170  # trials for each problem


PLANS = {
    "wgmma": Plan("sm90", PRODUCTS + TRMMS, 34),
    "mma": Plan("sm80", SMALL + PACKED, 6, drawn=50, rows=36),
    "cutlass2x": Plan("sm80", PRODUCTS, 0),
}


def kind_of(problem: Problem) -> tuple:
    """Problems of one kind can run the same kernels."""
    return problem.kind, problem.dtype, problem.weight_format


def choose_rows(
    spaces: dict[Problem, Space], machine: Machine, plan: Plan
) -> dict[Problem, list[Config]]:
    """The best-ranked of the shared kernels, by estimates that are doubted."""
    rng, ranked, shared = random.Random(0), {}, {}
    for problem, space in spaces.items():
        ranked[problem] = rank([space], machine.hardware)
        if (kind := kind_of(problem)) not in shared:
            drawn = itertools.islice(shuffled_rows([space], 0), plan.drawn)
            shared[kind] = {config.kernel_name for config in drawn}
        shared[kind] |= {c.config.kernel_name for c in ranked[problem][: plan.own_kernels]}
    rows = {}
    for problem, space in spaces.items():
        names, doubt = shared[kind_of(problem)], 3 * space.family.model_error
        first, *rest = (c for c in ranked[problem] if c.config.kernel_name in names)
        rest.sort(key=lambda c: c.predicted_us * rng.lognormvariate(0, doubt))
        guessed = [candidate.config for candidate in rest[: plan.rows]]
        launched = (rng.choice([c, rng.choice(space.launches(c))]) for c in guessed)
        rows[problem] = [first.config, *launched]
    return rows


def main(family: str, file: str) -> None:
    plan = PLANS[family]
    machine = find_machine(plan.arch, require_gpu=True)
    environment = machine.environment(machine.toolchain())
    spaces = {each: legal_spaces(each, machine.target, [family])[0] for each in plan.problems}
    chosen = choose_rows(spaces, machine, plan)
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(Path(folder)) as store,
        live_evaluators(machine, print) as evaluators,
    ):
        searches = [
            Search(
                store.study(problem, environment, machine.hardware.roofline_us(problem)),
                (family,),
                partial(ListSampler, [spaces[problem]], rows),
                len(rows),
            )
            for problem, rows in chosen.items()
        ]
        try:
            run_searches(searches, evaluators, Progress(note=print))
        finally:
            write_recording([h for h in store.histories if h.screened], Path(file))


if __name__ == "__main__":
    main(*sys.argv[1:])
