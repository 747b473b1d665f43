"""Whole runs that are signalled, starved and crowded. Real kernels' faults: gpu/test_planted.py."""

import itertools
import shutil
import signal
import subprocess
from collections import defaultdict

import pandas as pd
import pytest
from runs import (
    SHAPES,
    SPACE,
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

from tiletune import TiletuneError
from tiletune.codegen.toolchain import find_cutlass

pytestmark = pytest.mark.compiler


def in_own_mounts(script):
    """The start of a command that sees file systems which only it has."""
    words = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*words, "mount -t tmpfs x /mnt"]).returncode:
        pytest.skip("needs a mount namespace")
    return [*words, script, "sh"]


def test_each_signal_leaves_no_process_and_the_same_command_resumes(tmp_path, tune):
    out, gpus = tmp_path / "out", fake_gpus(tmp_path, "H", seconds=0.2)
    kept = []
    for number, status in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        run, goal = Run(out, gpus), len(gpu_log(tmp_path)) + 3
        run.wait_until(lambda: len(gpu_log(tmp_path)) >= goal)  # noqa: B023
        started = children(run.pid)
        run.send_signal(number)
        said = run.finish(status)
        wait_until(lambda: not alive(started), 10)  # noqa: B023
        trials = saved_trials(out)
        assert all(trial in trials for trial in kept)
        assert len(trials) >= len(kept) + 2
        kept = trials
        if number == signal.SIGKILL:
            assert tune("show", out).returncode == 0
        else:
            assert "the same command resumes" in said
        assert len(pd.read_parquet(out / "trials.parquet")) == len(kept)
        assert len(pd.read_parquet(out / "best.parquet")) >= 1

    before = len(gpu_log(tmp_path, "trial"))
    run_here(out, gpus | {"FAKE_GPU_SECONDS": "0"})
    assert set(assert_complete(out)["status"]) == {"ok"}, "a stop is no kernel's fault"
    assert len(gpu_log(tmp_path, "trial")) - before == 2 * TRIALS - len(kept)


def test_a_signal_during_the_builds_leaves_no_compiler(tmp_path):
    variables = fake_gpus(tmp_path, "H") | {"TILETUNE_CACHE": str(tmp_path / "cache")}
    run = Run(tmp_path / "out", variables, "--family", "cutlass2x", shapes=SHAPES[:1])
    run.wait_until(lambda: children(run.pid, "kernels.cu"))
    started = children(run.pid)
    run.send_signal(signal.SIGINT)
    run.wait(15)
    run.finish(130)
    wait_until(lambda: not alive(started), 10)
    assert not list(tmp_path.glob("cache/kernels/*")), "nothing is held against the kernels"


def test_a_killed_compiler_is_run_again(tmp_path):
    variables = fake_gpus(tmp_path, "H") | {"TILETUNE_CACHE": str(tmp_path / "cache")}
    run = Run(tmp_path / "out", variables, shapes=SHAPES[:1])
    for compiler in ("tiletune.codegen.nvrtc", "bin/nvcc -std"):
        run.wait_until(lambda: children(run.pid, compiler))[0].kill()  # noqa: B023
    run.finish()
    assert set(assert_complete(tmp_path / "out", 1)["status"]) == {"ok"}


def test_a_hang_and_a_crash_are_the_kernels_but_a_killed_worker_is_not(tmp_path):
    run_here(tmp_path / "out", fake_gpus(tmp_path, "H", defects="hang,crash,killed"))
    statuses = assert_complete(tmp_path / "out")["status"].value_counts().to_dict()
    assert statuses == {"ok": 2 * TRIALS - 2, "timeout": 1, "fault": 1}
    assert (tmp_path / "killed").exists()


def test_two_runs_share_a_gpu_in_turns_but_not_a_folder(tmp_path):
    gpus = fake_gpus(tmp_path, "H", seconds=0.08)
    runs = [Run(tmp_path / name, gpus) for name in "ab"]
    wait_until(lambda: (tmp_path / "a/study.journal").exists())
    runs[0].send_signal(signal.SIGSTOP)  # it keeps its folder, and must not keep the GPU
    with pytest.raises(TiletuneError, match="another run is using"):
        run_here(tmp_path / "a", gpus)
    wait_until(lambda: gpu_log(tmp_path))
    runs[0].send_signal(signal.SIGCONT)
    for run, name in zip(runs, "ab", strict=True):
        run.finish()
        assert_complete(tmp_path / name)
    requests = sorted(gpu_log(tmp_path), key=lambda entry: entry["start"])
    assert all(a["end"] <= b["start"] for a, b in itertools.pairwise(requests))


def test_every_gpu_of_one_model_is_used_and_a_problem_stays_on_one(tmp_path):
    gpus = fake_gpus(tmp_path, "Other", "H#0", "H#1", seconds=0.05)
    said = run_here(tmp_path / "out", gpus)
    assert "on 2 x H." in said
    assert "Not using 1 x Other" in said
    assert set(assert_complete(tmp_path / "out")["device"]) == {"H"}
    places = defaultdict(set)
    for entry in gpu_log(tmp_path):
        places[entry["problem"]].add(entry["gpu"][:3])
    assert sorted(map(sorted, places.values())) == [["H#0"], ["H#1"]]

    with pytest.raises(TiletuneError, match="device was H and is Other"):
        run_here(tmp_path / "out", gpus, "--device", "other")


def test_another_space_is_refused_and_other_headers_are_timed_again(tmp_path):
    out, gpus = tmp_path / "out", fake_gpus(tmp_path, "H")
    run_here(out, gpus)
    journal = (out / "study.journal").read_bytes()
    (tmp_path / "space.toml").write_text('constraints = ["tile_k == 64"]\n' + SPACE.read_text())
    with pytest.raises(TiletuneError, match=r"on wgmma was \[\] and is \['tile_k == 64'\]"):
        run_here(out, gpus, "--space", tmp_path / "space.toml")
    assert (out / "study.journal").read_bytes() == journal

    edited = tmp_path / "cutlass/cutlass/version.h"
    edited.parent.mkdir(parents=True)
    shutil.copy(find_cutlass().include / "cutlass/version.h", edited)
    before = len(gpu_log(tmp_path, "trial"))
    said = run_here(out, gpus | {"CUTLASS_PATH": str(tmp_path / "cutlass")})
    assert "are out of date" in said
    assert len(gpu_log(tmp_path, "trial")) > before
    assert len(pd.read_parquet(out / "trials.earlier.parquet")) == 2 * TRIALS


def test_a_full_disk_loses_nothing_and_a_read_only_cache_still_serves(tmp_path, cache_folder):
    small, out, gpus = tmp_path / "small", tmp_path / "out", fake_gpus(tmp_path, "H")
    small.mkdir()
    script = f'mount -t tmpfs -o size=24k x {small}; "$@"; s=$?; cp -r {small} {out}; exit $s'
    said = Run(small, gpus, before=in_own_mounts(script)).finish(2)
    assert "No space left on device" in said
    assert "the same command resumes" in said
    kept = len(saved_trials(out))
    assert 0 < kept == len(gpu_log(tmp_path, "trial")) - 1

    entries = list((cache_folder / "kernels").iterdir())
    script = f'mount --bind -o ro {cache_folder} {cache_folder} && exec "$@"'
    said = Run(out, gpus, "--shape", "8x64x64", before=in_own_mounts(script)).finish()
    assert "new builds will not be kept" in said
    assert f"ran {3 * TRIALS - kept} trials" in said
    assert "(0 cached" not in said
    assert_complete(out, 3)
    assert list((cache_folder / "kernels").iterdir()) == entries


def test_a_full_cache_is_named(tmp_path):
    (cache := tmp_path / "cache").mkdir()
    before = in_own_mounts(f'mount -t tmpfs -o size=8k x {cache} && exec "$@"')
    variables = fake_gpus(tmp_path, "H") | {"TILETUNE_CACHE": str(cache)}
    said = Run(tmp_path / "out", variables, before=before).finish(2)
    assert "No space left on device; set TILETUNE_CACHE" in said
