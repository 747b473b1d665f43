"""Whole runs on a GPU."""

import json

import pytest
from harness import bench_for, open_kernels

import tiletune
from tiletune.runner.device import find_device
from tiletune.space.families import config_from_key

pytestmark = pytest.mark.gpu


def test_a_run_measures_resumes_and_agrees_with_pytorch(tune, tmp_path):
    words = ("run", "--problem", "grouped", "--shape", "256x1024x1024", "--groups", "16")
    words += ("--arch", "sm80", "--trials", "6", "--out", "out", "--json")
    first = tune(*words, gpu=True)
    assert first.returncode == 0, first.stderr
    row = json.loads(first.stdout)
    assert row["measured"]
    assert (row["arch"], row["family"]) == ("sm80", "mma")
    assert row["device"] == find_device().name
    assert row["baseline"].startswith("cublas")
    assert row["target_hash"]

    again = tune(*words, gpu=True)
    assert "Built 0 kernels" in again.stderr
    assert "ran 0 trials" in again.stderr
    assert json.loads(again.stdout) == row

    problem = tiletune.Problem.experts(256, 1024, 1024, 16)
    assert tiletune.load(tmp_path / "out").lookup(problem) == row

    pytest.importorskip("torch")
    from torch_agreement import error_against_torch, times_us

    (kernel,) = open_kernels([config_from_key(row["config"])])
    with bench_for(problem) as bench:
        ours, theirs = times_us(bench, kernel)
        assert ours == pytest.approx(theirs, rel=0.03)
        assert error_against_torch(problem, bench, kernel) == pytest.approx(row["error"], rel=0.05)


def test_an_architecture_newer_than_the_gpu_is_refused(tune):
    if find_device().capability >= 120:
        pytest.skip("no architecture is newer")
    done = tune("run", "--problem", "gemm", "--arch", "sm120", gpu=True)
    assert done.returncode == 2
    assert "sm120 is newer than this" in done.stderr


def test_a_problem_larger_than_the_memory_is_refused(tune, tmp_path):
    done = tune("run", "--problem", "gemm", "--shape", "500000x500000x4096", gpu=True)
    assert done.returncode == 2
    assert "GiB for its operands" in done.stderr
    assert not (tmp_path / "tune-out").exists()


def test_a_study_is_remeasured_and_warms_another(tune):
    words = ("run", "--problem", "gemm", "--shape", "16x2048x2048", "--json")
    first = tune(*words, "--trials", "4", "--out", "first", gpu=True)
    again = json.loads(tune("replay", "first", "--remeasure", "--json", gpu=True).stdout)
    assert again["status"] == "ok"
    assert again["recorded_speedup"] == json.loads(first.stdout)["speedup"]
    assert again["drifted"] == (abs(again["speedup"] / again["recorded_speedup"] - 1) > 0.05)

    warm = tune(*words, "--trials", "1", "--sampler", "tpe", "--warm-start", "first", gpu=True)
    assert json.loads(warm.stdout)["config"] == json.loads(first.stdout)["config"]
