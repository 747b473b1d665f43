"""Runs through Dask and PostgreSQL. `.ci/services pytest` starts both; without them these skip."""

import os
import signal
import socket
import subprocess
import sys
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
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
    saved_trials,
    wait_until,
)

from tiletune import Problem, TiletuneError
from tiletune.codegen.cache import Cache
from tiletune.runner.backends import DaskBackend
from tiletune.space.families import FAMILIES

__all__ = ["database"]
pytestmark = pytest.mark.compiler


@pytest.fixture
def scheduler():
    pytest.importorskip("distributed")
    return os.environ.get("TILETUNE_TEST_SCHEDULER") or pytest.skip("needs a Dask cluster")


def start_dask(stack, log, variables, *words):
    """Starts a scheduler or a worker on loopback, until `stack` closes."""
    command = [sys.executable, "-m", "dask", *map(str, words), "--host", "127.0.0.1"]
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with log.open("w") as file:
        process = subprocess.Popen(command, env=os.environ | variables, stderr=file, cwd=log.parent)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def worker_words(scheduler):
    return ["worker", scheduler, "--no-nanny", "--nthreads", "1", "--local-directory", "."]


def wait_for_workers(scheduler, condition):
    from distributed import Client

    def names():
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        return {worker["name"] for worker in workers}

    with Client(scheduler, set_as_default=False) as client:
        wait_until(lambda: condition(names()))


@pytest.fixture
def add_workers(scheduler, tmp_path):
    """Starts a worker for each fake GPU, or for None one that builds. Each has its own cache."""
    ours = set()

    def start(gpu):
        ours.add(name := uuid.uuid4().hex)
        words = [*worker_words(scheduler), "--name", name, *["--resources", "GPU=1"] * bool(gpu)]
        variables = fake_gpus(tmp_path, *filter(None, [gpu]), seconds=0.1)
        variables["TILETUNE_CACHE"] = str(tmp_path / f"cache-{gpu}")
        return name, start_dask(stack, tmp_path / f"{name}.log", variables, *words)

    def add(*gpus):
        started = dict(map(start, gpus))
        wait_for_workers(scheduler, lambda names: names >= started.keys())
        return list(started.values())

    with ExitStack() as stack:
        yield add
    wait_for_workers(scheduler, ours.isdisjoint)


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


def test_a_stopped_or_killed_run_leaves_nothing_on_the_cluster(scheduler, add_workers, tmp_path):
    from distributed import Client

    (worker,) = add_workers("H")
    for number, status in ((signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        run, goal = Run(tmp_path / "out", {}, "--scheduler", scheduler), len(gpu_log(tmp_path)) + 2
        run.wait_until(lambda: len(gpu_log(tmp_path)) >= goal)  # noqa: B023
        assert children(worker.pid, "tiletune.runner.process.server")
        run.send_signal(number)
        run.finish(status)
        wait_until(lambda: not children(worker.pid), 10)
    assert {trial.result.status for trial in saved_trials(tmp_path / "out")} == {"ok"}

    def leftovers(dask_scheduler):
        names = [*dask_scheduler.plugins, *dask_scheduler.worker_plugins, *dask_scheduler.tasks]
        return [name for name in names if name.startswith("tiletune")]

    with Client(scheduler) as client:
        wait_until(lambda: not client.run_on_scheduler(leftovers), 10)


def test_a_run_waits_for_a_new_gpu_worker_and_ends_if_none_comes(scheduler, add_workers, tmp_path):
    from tiletune.runner.cluster import connection

    def disturb(first):
        wait_until(lambda: len(gpu_log(tmp_path)) >= 2)
        first.terminate()  # as a batch system ends a job
        first.wait()
        (second,) = add_workers("H#1")
        wait_until(lambda: sum(entry["gpu"][:3] == "H#1" for entry in gpu_log(tmp_path)) >= 3)
        patch.setattr(connection, "PATIENCE_S", 1.0)
        second.kill()

    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        disturbed = pool.submit(disturb, *add_workers("H#0"))
        with pytest.raises(TiletuneError, match=r"no worker with the same GPU \(H\) for 1 s"):
            run_here(tmp_path / "out", {}, "--scheduler", scheduler)
        disturbed.result()
    trials = saved_trials(tmp_path / "out")
    assert len(trials) >= 3, "of 5, each worker's last answer may have died with it"
    assert {trial.result.status for trial in trials} == {"ok"}


def assert_trials_overtake_a_build(address, worker):
    """The worker has one thread, and its compiler is held stopped."""
    quick, _ = FAMILIES["wgmma"].parse({"tile_m": 64, "tile_n": 16, "tile_k": 64})
    slow, _ = FAMILIES["cutlass2x"].parse({"tile": "64x64x32", "warp": "32x32x32", "stages": 11})
    with ExitStack() as stack:
        backend, cache = DaskBackend(stack, print, address), Cache()
        machine = backend.machine("auto", True, None)
        builder = backend.builder(cache, *machine.builds_for)
        (gpu,) = backend.workers(machine, cache)
        kernel = builder.submit([quick], 90)[0].result(), quick.launch_options
        (building,) = builder.submit([slow], 90)
        wait_until(lambda: children(worker.pid, "bin/nvcc -std"))[0].suspend()
        assert gpu.trial(Problem.gemm(64, 512, 512), kernel).ok
        assert not building.done()
    wait_until(lambda: not children(worker.pid), 10)


def test_a_lone_worker_builds_and_times_until_the_scheduler_dies(tmp_path):
    pytest.importorskip("distributed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    variables = fake_gpus(tmp_path, "H", seconds=0.1)
    with ExitStack() as stack:
        head = start_dask(stack, tmp_path / "head.log", {}, "scheduler", "--port", port)
        worker = start_dask(stack, tmp_path / "worker.log", variables, *worker_words(address))
        wait_for_workers(address, lambda workers: workers)
        assert_trials_overtake_a_build(address, worker)
        run, goal = Run(tmp_path / "out", {}, "--scheduler", address), len(gpu_log(tmp_path)) + 3
        run.wait_until(lambda: len(gpu_log(tmp_path)) >= goal)
        head.kill()
        assert "lost the Dask scheduler" in run.finish(2)
    assert len(saved_trials(tmp_path / "out")) >= 2


def test_a_cluster_without_a_gpu_only_predicts(scheduler, tmp_path):
    said = run_here(tmp_path, {}, "--scheduler", scheduler, "--arch", "sm90")
    assert said.startswith("No usable GPU: no worker of the cluster has one")
    assert not pd.read_parquet(tmp_path / "best.predicted.parquet")["measured"].any()


def test_a_scheduler_that_is_not_there_is_named(monkeypatch, tmp_path):
    pytest.importorskip("distributed")
    import tiletune
    from tiletune.runner.cluster import connection

    monkeypatch.setattr(connection, "CONNECT_S", 0.3)
    problem = tiletune.Problem.gemm(8, 64, 64)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        for address in (f"tcp://127.0.0.1:{port}", f"nonsense://127.0.0.1:{port}", ""):
            with pytest.raises(TiletuneError, match="cannot reach a Dask scheduler"):
                tiletune.tune(problem, scheduler=address, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())
