"""Compares the winners of a run through Dask with those of a local run, on this GPU.

python benchmarks/cluster.py [--trials N] [--kill]

It starts a scheduler, a build worker and a GPU worker on loopback, each with an empty cache of
its own. With --kill there is a second GPU worker, and the busy one is killed in mid-run.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from distributed import Client, LocalCluster

import tiletune
from tiletune import Problem
from tiletune.formats.run_folder import JOURNAL_FILE
from tiletune.runner.backends import live_evaluators
from tiletune.runner.machine import find_machine
from tiletune.space.families import config_from_key
from tiletune.system.resources import usable_cores

PROBLEMS = [
    Problem.gemm(16, 4096, 4096),
    Problem.gemm(328, 6144, 4096),
    Problem.gemm(4096, 4096, 4096),
    Problem.experts(1024, 1536, 2048, 128),
]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def cluster(folder: Path, gpu_workers: int) -> Iterator[tuple[str, list[psutil.Process]]]:
    """Start a cluster, and provide the scheduler's address and the GPU workers."""
    with ExitStack() as stack:
        empty = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        address = stack.enter_context(empty).scheduler_address

        def worker(name: str, *words: str, **variables: str) -> psutil.Process:
            command = [sys.executable, "-m", "dask", "worker", address, "--no-nanny", *LOOPBACK]
            variables |= {"TILETUNE_CACHE": str(folder / name)}
            variables |= {"DASK_LOGGING__DISTRIBUTED": "warning"}
            process = subprocess.Popen([*command, *words], env=os.environ | variables)
            stack.callback(process.wait)
            stack.callback(process.kill)
            return psutil.Process(process.pid)

        worker("build", "--nthreads", str(usable_cores()), CUDA_VISIBLE_DEVICES="")
        timing = [worker(f"gpu{n}", "--resources", "GPU=1") for n in range(gpu_workers)]
        with Client(address) as client:
            client.wait_for_workers(1 + gpu_workers, timeout=60)
        yield address, timing


def kill_the_busy_one(workers: list[psutil.Process], journal: Path, trials: int) -> None:
    while not journal.exists() or journal.read_bytes().count(b'"record"') < trials:
        time.sleep(0.02)
    next(worker for worker in workers if worker.children()).kill()
    print("Killed the GPU worker that was timing.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=80)
    parser.add_argument("--kill", action="store_true")
    options = parser.parse_args()

    def tune(out: Path, scheduler: str | None = None) -> list[str]:
        started = time.monotonic()
        result = tiletune.tune(
            PROBLEMS, out=out, trials=options.trials, scheduler=scheduler, require_gpu=True
        )
        trials = result.trials
        assert len(trials.drop_duplicates(["m", "config"])) == len(PROBLEMS) * options.trials
        print(
            f"{out.name}: {len(trials)} trials, {(trials['status'] != 'ok').sum()} failed, "
            f"{trials['throttle'].fillna('').str.contains('other_load').sum()} beside other load, "
            f"{time.monotonic() - started:.1f} s"
        )
        return list(result.best["config"])

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["TILETUNE_CACHE"] = str(folder / "cache")
        local = tune(folder / "local")
        with cluster(folder, 1 + options.kill) as (address, timing):
            if options.kill:
                when = folder / "dask" / JOURNAL_FILE, options.trials
                threading.Thread(
                    target=kill_the_busy_one, args=(timing, *when), daemon=True
                ).start()
            remote = tune(folder / "dask", address)

        print("\n| Problem | Local us | Dask us | Dask / local |\n|---|---|---|---|")
        ratios = []
        with live_evaluators(find_machine(require_gpu=True), print) as (evaluator, *_):
            for problem, *keys in zip(PROBLEMS, local, remote, strict=True):
                timed = evaluator.compare(problem, [config_from_key(key) for key in keys])
                ours, theirs = (result.score_us for result in timed.finalists)
                ratios.append(theirs / ours)
                print(f"| {problem} | {ours:.1f} | {theirs:.1f} | {ratios[-1]:.3f} |")
        print(f"\nMean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")


if __name__ == "__main__":
    main()
