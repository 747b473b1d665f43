"""`pip install ./serving` brings pyarrow alone, and that is all that an engine needs."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from made_up_runs import kept_bundle

ROOT = Path(__file__).parents[2]

WITH_PYARROW_ALONE = """
import sys

class NotInstalled:
    def find_spec(name, path, target=None):
        if name.partition(".")[0] not in {*sys.stdlib_module_names, "pyarrow", "tiletune"}:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, NotInstalled)
import tiletune

table = tiletune.load(sys.argv[1])
assert table.lookup(tiletune.Problem.gemm(16, 512, 256)) and tiletune.Plan
assert table.missed() == [] and tiletune.pack and tiletune.PackedWeights
try:
    tiletune.tune
except tiletune.TiletuneError as error:
    print(error)
"""

IMPORTS_FOR_PYTORCH = """
import builtins, importlib, pkgutil, sys
import tiletune.integrations, tiletune.serving

found, original = set(), builtins.__import__

def noting(name, globals=None, *more, **options):
    if (globals or {}).get("__name__", "").startswith("tiletune"):
        found.add(name.partition(".")[0])
    return original(name, globals, *more, **options)

builtins.__import__ = noting
for package in (tiletune.integrations, tiletune.serving):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        try:
            importlib.import_module(module.name)
        except ModuleNotFoundError as error:
            assert error.name == "vllm", error
print(*found - sys.stdlib_module_names)
"""


def output_of(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_asks_for_the_tuners_pyarrow_and_python_and_nothing_else():
    whole, serving = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "serving")
    )
    assert serving["dependencies"] == [d for d in whole["dependencies"] if d.startswith("pyarrow")]
    assert serving["requires-python"] == whole["requires-python"]


def test_a_bundle_loads_with_pyarrow_alone_and_the_tuner_says_what_it_lacks(tmp_path):
    assert "run `pip install .`" in output_of(WITH_PYARROW_ALONE, kept_bundle(tmp_path))


@pytest.mark.slow
def test_the_pytorch_side_imports_only_what_the_engine_has():
    pytest.importorskip("torch")
    imported = set(output_of(IMPORTS_FOR_PYTORCH).split())
    assert imported - {"transformers", "vllm"} == {"tiletune", "pyarrow", "torch"}
