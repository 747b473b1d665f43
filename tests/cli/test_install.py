import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
