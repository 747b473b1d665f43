"""Another program on the same GPU."""

import subprocess
import sys

import pytest

import tiletune

pytestmark = pytest.mark.gpu

LOAD = """
import torch
x = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
(x @ x).sum().item()
print(flush=True)
while True:
    for _ in range(50):
        y = x @ x
    torch.cuda.synchronize()
"""


def test_trials_beside_another_programs_load_are_marked(tmp_path):
    pytest.importorskip("torch")
    with subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            result = tiletune.tune(tiletune.Problem.gemm(64, 512, 512), trials=6, out=tmp_path)
        finally:
            other.kill()
    for table in (result.trials, result.best):
        assert table["throttle"].str.contains("other_load").mean() > 0.8
