"""SIGKILL a search at random moments, and check after each kill that nothing is lost or doubled.

python benchmarks/kills.py 50 replay RECORDING --sampler random --trials 80
python benchmarks/kills.py 5 run --problem gemm --shape 16x4096x4096 --trials 60

The words after the number of kills are a `tune` command without its --out.
"""

import math
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tiletune import Problem, TiletuneError
from tiletune.formats.run_folder import BEST_FILE, JOURNAL_FILE, TRIALS_FILE
from tiletune.formats.table_reading import read_table
from tiletune.studies.records import TrialRecord
from tiletune.studies.storage.recovery import catch_up
from tiletune.studies.storage.store import read_histories

EARLY = 0.2  # the share of kills that fall in the start and the resume, and not among the trials

Trials = dict[Problem, list[TrialRecord]]


def start(words: list[str], out: Path) -> psutil.Popen:
    command = [sys.executable, "-m", "tiletune", *words, "--out", str(out)]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(process: psutil.Popen) -> None:
    said = process.communicate()[1]
    assert process.returncode == 0, said


def journal_bytes(out: Path) -> int:
    return (out / JOURNAL_FILE).stat().st_size if (out / JOURNAL_FILE).exists() else 0


def kill(process: psutil.Popen) -> bool:
    """Whether it was still running. No process that it started may stay."""
    started = []
    with suppress(psutil.NoSuchProcess):
        started = process.children(recursive=True)
        process.kill()
    said = process.communicate()[1]
    assert process.returncode in (0, -9), said
    deadline = time.monotonic() + 10
    for child in started:
        with suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{child.cmdline()} was left behind"
                time.sleep(0.01)
    return process.returncode == -9


def check(out: Path, before: Trials) -> Trials:
    """Earlier trials are unchanged, none is there twice, and the tables open and agree."""
    try:
        now = {history.problem: history.screened for history in read_histories(out)}
    except TiletuneError as error:
        assert not before and "holds no" in str(error), error
        return {}
    for problem, trials in before.items():
        assert now[problem][: len(trials)] == trials, f"{problem} lost a trial"
    for problem, trials in now.items():
        assert len({t.kernel.config for t in trials}) == len(trials), f"{problem} doubled a trial"
    if (out / BEST_FILE).exists():
        read_table(out / BEST_FILE)
    catch_up(out)  # as `tune show` does
    assert read_table(out / TRIALS_FILE).num_rows == count(now)
    assert read_table(out / BEST_FILE).num_rows <= len(now)
    return now


def count(trials: Trials) -> int:
    return sum(map(len, trials.values()))


def survive(kills: int, words: list[str], folder: Path, seed: int = 0) -> tuple[Trials, Trials]:
    """The trials of an undisturbed run, and those of the killed one."""
    rng, whole, out = random.Random(seed), folder / "whole", folder / "killed"
    process, started = start(words, whole), time.monotonic()
    while not journal_bytes(whole) and process.poll() is None:
        time.sleep(0.01)
    start_s = time.monotonic() - started
    finish(process)

    trials: Trials = {}
    for left in range(kills, 0, -1):
        process = start(words, out)
        share = (journal_bytes(whole) - journal_bytes(out)) / (left + 2)
        goal = journal_bytes(out) + rng.uniform(0, share * min(2, left))
        deadline = time.monotonic() + rng.uniform(0, start_s) if rng.random() < EARLY else math.inf
        while journal_bytes(out) <= goal and time.monotonic() < deadline and process.poll() is None:
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.005))
        assert kill(process), "the run ended before it could be killed; give it more trials"
        trials = check(out, trials)
        print(f"kill {kills - left + 1}: {count(trials)} trials", flush=True)
    finish(start(words, out))
    expected, trials = check(whole, {}), check(out, trials)
    assert count(trials) == count(expected)
    return expected, trials


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _, killed = survive(int(sys.argv[1]), sys.argv[2:], Path(scratch))
    print(f"After {sys.argv[1]} kills, each of {count(killed)} trials is there once.")
