"""Measures how long the default runs take from an empty cache, and how fast kernels are built.

python benchmarks/tuning_speed.py [OUT [CACHE]]

OUT keeps the runs, and CACHE gets a copy of what they built.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tiletune import Problem
from tiletune.codegen.builder import Builder
from tiletune.codegen.cache import CACHE_VARIABLE, Cache
from tiletune.runner.machine import find_machine
from tiletune.space.families import legal_spaces
from tiletune.space.ranking import rank


def time_default_run(problem: str, out: Path, keep: Path) -> None:
    command = [sys.executable, "-m", "tiletune", "run", "--problem", problem, "--arch", "sm80"]
    command += ["--require-gpu", "--out", str(out / problem)]
    with tempfile.TemporaryDirectory() as cache:
        for attempt in ("empty cache", "again"):
            started = time.monotonic()
            done = subprocess.run(
                command, env=os.environ | {CACHE_VARIABLE: cache}, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(done.stderr)
            summary = done.stderr.splitlines()[-1].partition(" Wrote")[0]
            print(f"{problem}, {attempt}: {time.monotonic() - started:.0f} s. {summary}")
        print(done.stdout)
        shutil.copytree(cache, keep, dirs_exist_ok=True)


def time_builds() -> None:
    """Build one full file for each core, of the headline problem's best-ranked CUTLASS kernels."""
    machine = find_machine("sm80")
    capability = (machine.device or machine.target).capability
    spaces = legal_spaces(Problem.experts(1024, 1536, 2048, 128), machine.target, ["cutlass2x"])
    ranked = rank(spaces, machine.hardware)
    with (
        tempfile.TemporaryDirectory() as cache,
        Builder(machine.toolchain(), Cache(Path(cache))) as builder,
    ):
        configs = [c.config for c in ranked[: builder.jobs * spaces[0].family.kernels_per_file]]
        started = time.monotonic()
        for future in builder.submit(configs, capability):
            future.result()
        elapsed_s, built = time.monotonic() - started, builder.counts().built
    rate = 60 * built / elapsed_s
    print(
        f"built {built} kernels in {elapsed_s:.1f} s on {builder.jobs} cores: {rate:.0f} a minute"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        out, keep, *_ = *map(Path, sys.argv[1:]), Path(scratch), Path(scratch)
        for kind in ("grouped", "gemm", "trmm"):
            time_default_run(kind, out, keep)
    time_builds()
