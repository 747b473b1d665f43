"""Runs through Dask and PostgreSQL. `.ci/services pytest` starts both; without them these skip."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from collections import Counter
from urllib.parse import urlsplit

import optuna
import pandas as pd
import pytest
from databases import database
from runs import (
    TRIALS,
    Run,
    alive,
    assert_complete,
    children,
    fake_gpus,
    gpu_log,
    run_here,
    wait_until,
)

__all__ = ["database"]
pytestmark = pytest.mark.compiler


@pytest.fixture
def scheduler():
    pytest.importorskip("distributed")
    return os.environ.get("TILETUNE_TEST_SCHEDULER") or pytest.skip("needs a Dask cluster")


@pytest.fixture
def add_workers(scheduler, tmp_path):
    """Starts a worker for each fake GPU, or for None one that builds. Each has its own cache."""
    from distributed import Client

    started = []

    def add(*gpus):
        names = [uuid.uuid4().hex for _ in gpus]
        for name, gpu in zip(names, gpus, strict=True):
            command = [sys.executable, "-m", "dask", "worker", scheduler, "--name", name]
            command += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
            command += ["--no-dashboard", "--no-nanny", "--nthreads", "1"]
            command += ["--local-directory", str(tmp_path), *["--resources", "GPU=1"] * bool(gpu)]
            variables = fake_gpus(tmp_path, *filter(None, [gpu]), seconds=0.1)
            variables["TILETUNE_CACHE"] = str(tmp_path / f"cache-{gpu}")
            with (tmp_path / f"{name}.log").open("w") as log:
                started.append(subprocess.Popen(command, env=os.environ | variables, stderr=log))
        with Client(scheduler) as client:

            def joined():
                workers = client.scheduler_info(n_workers=-1)["workers"].values()
                return set(names) <= {worker["name"] for worker in workers}

            wait_until(joined)
        return started[-len(gpus) :]

    yield add
    for worker in started:
        worker.kill()
        worker.wait()


def test_killed_workers_lose_no_trial(scheduler, add_workers, database, tmp_path):
    first, _, _, builder = add_workers("H#0", "H#1", "Other", None)
    out = tmp_path / "out"
    variables = {"TILETUNE_NVCC": "/no/nvcc", "TILETUNE_CACHE": str(tmp_path / "cache")}
    run = Run(out, variables, "--scheduler", scheduler, "--storage", database)
    run.wait_until(lambda: children(builder.pid, "tiletune.codegen.nvrtc"))
    builder.kill()
    run.wait_until(lambda: sum(entry["gpu"][:3] == "H#0" for entry in gpu_log(tmp_path)) >= 2)
    orphans = children(first.pid)
    first.kill()
    said = run.finish()

    assert "on 2 x H." in said
    assert "Lost the worker" in said
    assert not alive(orphans)
    trials = assert_complete(out)
    assert set(zip(trials["status"], trials["device"], strict=True)) == {("ok", "H")}
    timed = Counter((entry["problem"], entry["kernel"]) for entry in gpu_log(tmp_path, "trial"))
    assert len(timed) == 2 * TRIALS
    assert timed.total() <= 2 * TRIALS + 1, "only an answer that died on its way is asked again"
    for entry in gpu_log(tmp_path):
        assert entry["gpu"].startswith("H#")
        assert entry["library"].startswith(str(tmp_path / f"cache-{entry['gpu'][:3]}"))

    url = database.replace("postgresql:", "postgresql+psycopg:")
    storage = optuna.storages.RDBStorage(url)
    values = [
        t.value for s in storage.get_all_studies() for t in storage.get_all_trials(s._study_id)
    ]
    storage.engine.dispose()
    assert sorted(values) == sorted(trials["time_us"])

    password = urlsplit(database).password
    assert password not in said
    for path in tmp_path.rglob("*"):
        assert not path.is_file() or password.encode() not in path.read_bytes()


def test_a_stopped_run_leaves_nothing_on_the_workers(scheduler, add_workers, tmp_path):
    (worker,) = add_workers("H")
    run = Run(tmp_path / "out", {}, "--scheduler", scheduler, "--sampler", "grid")
    run.wait_until(lambda: len(gpu_log(tmp_path)) >= 2)
    assert children(worker.pid, "tiletune.runner.process.server")
    run.send_signal(signal.SIGTERM)
    run.finish(143)
    wait_until(lambda: not children(worker.pid), 10)
    assert set(pd.read_parquet(tmp_path / "out/trials.parquet")["status"]) == {"ok"}


def test_a_session_ends_when_its_run_falls_silent(monkeypatch):
    pytest.importorskip("distributed")
    from tiletune.codegen.toolchain import find_toolchain
    from tiletune.runner.cluster import remote

    def open_builder(session):
        with session.builder(find_toolchain(90), 0):
            return children(os.getpid(), "read line")

    before = children(os.getpid())
    started = set(remote.answer("killed", open_builder).value) - set(before)
    assert started
    monkeypatch.setattr(remote, "LEASE_S", 0.0)
    wait_until(lambda: not alive(started), 10)


def test_a_cluster_without_a_gpu_only_predicts(scheduler, tmp_path):
    said = run_here(tmp_path, {}, "--scheduler", scheduler, "--arch", "sm90")
    assert said.startswith("No usable GPU: no worker of the cluster has one")
    assert not pd.read_parquet(tmp_path / "best.predicted.parquet")["measured"].any()


def test_a_scheduler_that_is_not_there_is_named(monkeypatch, tmp_path):
    pytest.importorskip("distributed")
    import tiletune
    from tiletune.runner.cluster import crew

    monkeypatch.setattr(crew, "CONNECT_S", 0.3)
    problem = tiletune.Problem.gemm(8, 64, 64)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        for address in (f"tcp://127.0.0.1:{port}", f"nonsense://127.0.0.1:{port}", ""):
            with pytest.raises(tiletune.TiletuneError, match="cannot reach a Dask scheduler"):
                tiletune.tune(problem, scheduler=address, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())
