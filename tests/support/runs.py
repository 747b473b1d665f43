"""Whole runs in processes of their own, on fake GPUs, to be disturbed from outside."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
from typer.testing import CliRunner

from tiletune.cli import app
from tiletune.runner import device, rates
from tiletune.runner.process import client
from tiletune.studies.storage.store import read_histories

TESTS = Path(__file__).parent
SHAPES = ("64x512x512", "64x1024x512")
TRIALS = 6
SPACE = TESTS / "fake_gpu/space.toml"


def fake_gpus(folder, *names, **settings):
    """The variables that give a process these GPUs. They are this folder's alone."""
    path = [str(TESTS / "fake_gpu"), str(TESTS.parents[1]), os.environ.get("PYTHONPATH", "")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "CUDA_VISIBLE_DEVICES": "",
        "FAKE_GPUS": ",".join(f"{name}#{folder}" for name in names),
        "FAKE_GPU_LOG": str(folder / "gpu.log"),
    } | {f"FAKE_GPU_{key.upper()}": str(value) for key, value in settings.items()}


def gpu_log(folder, request=None):
    path = folder / "gpu.log"
    entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
    return [entry for entry in entries if request in (None, entry["request"])]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != "zombie")
    return found


def children(pid, word=""):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * (word in " ".join(child.cmdline()))
    return found


def saved_trials(out):
    return [trial for history in read_histories(out) for trial in history.screened]


def assert_complete(out, problems=2):
    trials = pd.read_parquet(out / "trials.parquet")
    assert len(trials) == len(trials.drop_duplicates(["n", "config"])) == problems * TRIALS
    assert len(pd.read_parquet(out / "best.parquet")) == problems
    return trials


@contextmanager
def gpus_here(variables):
    """Gives this process, and its children, the fake GPUs of these variables."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.syspath_prepend(TESTS / "fake_gpu")  # for the worker
        patch.setattr(device, "call", device.call)  # so that these three are put back
        patch.setattr(rates, "run_probe", rates.run_probe)
        patch.setattr(client, "TRIAL_TIMEOUT_S", client.TRIAL_TIMEOUT_S)
        runpy.run_path(str(TESTS / "fake_gpu/sitecustomize.py"))
        yield


def run_here(out, variables, *words):
    """As `Run` and `finish`, but quicker: in this process, so that errors are raised."""
    with gpus_here(variables):
        done = CliRunner().invoke(app, _words(out, words, SHAPES), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def _words(out, words, shapes):
    given = [word for shape in shapes for word in ("--shape", shape)]
    if "--space" not in words and "--family" not in words:
        given += ["--space", SPACE]
    return [
        *map(str, ["run", "--problem", "gemm", "--out", out, "--trials", TRIALS, *given, *words])
    ]


class Run(subprocess.Popen):
    """`tune run` on two small problems."""

    def __init__(self, out, variables, *words, before=(), shapes=SHAPES):
        super().__init__(
            [*before, sys.executable, "-m", "tiletune", *_words(out, words, shapes)],
            env=os.environ | variables,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            # A shell ignores Ctrl-C in its background jobs, and their children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def wait_until(self, condition):
        def reached():
            if not (found := condition()) and self.poll() is not None:
                raise AssertionError(f"it ended too soon: {self.stderr.read()}")
            return found

        return wait_until(reached)

    def finish(self, status=0):
        """What it said."""
        try:
            said = self.communicate(timeout=300)[1]
        finally:
            self.kill()
        assert "Traceback" not in said, said
        assert self.returncode == status, said
        return said
