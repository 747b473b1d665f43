"""Time the rows that `fit_cost.py` learns from: plausible `wgmma` kernels, on varied problems.

python benchmarks/record_fitting.py FILE.json.xz

Their n and k are in neither the suites nor the recordings on which the search is judged.
"""

import random
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from tiletune import Problem
from tiletune.space.config import Config
from tiletune.space.enumeration import Space
from tiletune.space.families import legal_spaces
from tiletune.space.ranking import rank
from tiletune.studies.machine import Machine, find_machine
from tiletune.studies.plain_samplers import ListSampler
from tiletune.studies.progress import Progress
from tiletune.studies.recordings import write_recording
from tiletune.studies.search import Search, run_searches
from tiletune.studies.site import live_evaluators
from tiletune.studies.store import Store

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
PROBLEMS = [
    *(Problem.gemm(m, n, k) for (n, k), ms in DENSE.items() for m in ms),
    *(Problem.experts(m, n, k, count) for (count, n, k), ms in EXPERTS.items() for m in ms),
    *(Problem.trmm(*size, dtype=dtype) for dtype, sizes in TRIANGLES.items() for size in sizes),
]
OWN_KERNELS, ROWS = 34, 150  # of a problem; its other rows are kernels that others brought
DOUBT = 0.04  # in the model's estimates


def choose_rows(spaces: dict[Problem, Space], machine: Machine) -> dict[Problem, list[Config]]:
    rng, orders, shared = random.Random(0), {}, defaultdict(set)
    for problem, space in spaces.items():
        ranked = rank([space], machine.hardware, 4000)
        ranked[1:] = sorted(ranked[1:], key=lambda c: c.predicted_us * rng.lognormvariate(0, DOUBT))
        orders[problem] = [candidate.config for candidate in ranked]
        shared[problem.kind] |= {config.kernel_name for config in orders[problem][:OWN_KERNELS]}
    rows = {}
    for problem, order in orders.items():
        first, *rest = (config for config in order if config.kernel_name in shared[problem.kind])
        launched = (rng.choice([c, rng.choice(spaces[problem].launches(c))]) for c in rest[:ROWS])
        rows[problem] = [first, *launched]
    return rows


def main(file: str) -> None:
    machine = find_machine("sm90", require_gpu=True)
    environment = machine.environment(machine.toolchain())
    spaces = {problem: legal_spaces(problem, machine.target, ["wgmma"])[0] for problem in PROBLEMS}
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(Path(folder)) as store,
        live_evaluators(machine, print) as evaluators,
    ):
        searches = [
            Search(
                store.study(problem, environment, machine.hardware.roofline_us(problem)),
                partial(ListSampler, [spaces[problem]], rows),
                len(rows),
            )
            for problem, rows in choose_rows(spaces, machine).items()
        ]
        try:
            run_searches(searches, evaluators, Progress(note=print))
        finally:
            write_recording([h for h in store.histories if h.screened], Path(file))


if __name__ == "__main__":
    main(*sys.argv[1:])
