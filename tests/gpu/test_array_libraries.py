"""A plan on arrays of CuPy and JAX, in a process that cannot import PyTorch. It is this script."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import tiletune
from tiletune import Problem

PROBLEM = Problem.gemm(32, 256, 512, dtype="f16", layout="rr")


@pytest.mark.gpu
def test_a_plan_takes_their_arrays(tmp_path):
    if not (find_spec("cupy") and find_spec("jax")):
        pytest.skip("needs CuPy and JAX")
    tiletune.tune(PROBLEM, out=tmp_path, trials=2, require_gpu=True)
    done = subprocess.run(
        [sys.executable, __file__, tiletune.export_bundle(tmp_path)],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert [float(error) < 1e-3 for error in done.stdout.split()] == [True, True], done.stdout


if __name__ == "__main__":
    sys.modules["torch"] = None
    import cupy
    import jax

    plan, random = tiletune.load(sys.argv[1]).prepare(PROBLEM), np.random.default_rng(0)
    workspace = cupy.empty(plan.workspace_bytes, cupy.uint8)
    for to_gpu in (cupy.asarray, jax.device_put):
        a, b = (random.normal(size=shape).astype(np.float16) for shape in ((32, 512), (512, 256)))
        out, expected = cupy.empty((32, 256), cupy.float16), a.astype(float) @ b.astype(float)
        plan(to_gpu(a), to_gpu(b), out=out, workspace=workspace)
        print(np.linalg.norm(out.get() - expected) / np.linalg.norm(expected))
