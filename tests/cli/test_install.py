"""The README's first command. Its two tests are in one file, to share their builds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import tiletune
from tiletune import TiletuneError

ROOT = Path(__file__).parents[2]


@pytest.mark.compiler
def test_the_headline_command_runs_from_a_wheel(tmp_path):
    """The links become real folders in the wheel, and the templates travel with them."""
    source = tmp_path / "source"
    source.mkdir()
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for name in ("tiletune", "space", "codegen", "runner", "studies"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True)
    shutil.rmtree(source)

    def files(package):
        walked = os.walk(package, followlinks=True)
        paths = (Path(folder, name) for folder, _, names in walked for name in names)
        return {path.relative_to(package) for path in paths if path.suffix != ".pyc"}

    assert files(tmp_path / "site/tiletune") == files(ROOT / "tiletune")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
    command = [tmp_path / "site/bin/tune", "run", "--problem", "grouped", "--arch", "sm80"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert (tmp_path / "tune-out/grouped-sm80/best.predicted.parquet").is_file()


@pytest.mark.compiler
def test_without_a_gpu_the_headline_command_predicts_and_says_so(tune, tmp_path):
    done = tune("run", "--problem", "grouped", "--arch", "sm80")
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("No usable GPU")
    assert "Qwen3-30B-A3B" in done.stderr
    assert "\x1b" not in done.stderr
    assert "predicted, never run" in done.stdout

    out = tmp_path / "tune-out/grouped-sm80"
    assert [path.name for path in out.glob("*.parquet")] == ["best.predicted.parquet"]
    best = pd.read_parquet(out / "best.predicted.parquet")
    assert list(best["family"]) == ["mma"] * 4
    assert not best["measured"].any()
    assert best[["time_us", "tflops", "speedup", "error", "device"]].isna().all(axis=None)
    assert (best["registers"] > 0).all()
    with pytest.raises(TiletuneError, match="allow_predicted"):
        tiletune.load(out)
    assert len(tiletune.load(out, allow_predicted=True)) == 4

    assert "Built 0 kernels" in tune("run", "--problem", "grouped", "--arch", "sm80").stderr
    assert "tuned without a GPU" in tune("replay", out).stderr
    emitted = tune("emit", best["config"][0])
    assert f"{best['kernel'][0]}(" in emitted.stdout
