"""Another program on the same GPU."""

import subprocess
import sys
import time

import pytest
from harness import bench_for, open_kernels

import tiletune
from tiletune.runner.device import find_device
from tiletune.runner.machine import find_machine
from tiletune.space.families import legal_spaces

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


@pytest.fixture
def other_load():
    pytest.importorskip("torch")
    with subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            yield
        finally:
            other.kill()


def test_trials_beside_another_programs_load_are_marked(tmp_path, other_load):
    result = tiletune.tune(tiletune.Problem.gemm(64, 512, 512), trials=6, out=tmp_path)
    for table in (result.trials, result.best):
        assert table["throttle"].str.contains("other_load").mean() > 0.8


def test_no_block_leaves_its_cluster_too_early(other_load):
    """Time slices pull a cluster's blocks apart, and a late signal to one that has left faults."""
    if find_device().capability != 90:
        pytest.skip("needs an sm90 GPU")
    problem = tiletune.Problem.gemm(16, 28672, 4096, dtype="e4m3", scales="row", fast_accum=True)
    labels = (
        "64x32x256_c2_s4_exchange_pingpong_cluster2x1",
        "128x32x256_c2_s4_exchange_cluster2x1",
    )
    (space,) = legal_spaces(problem, find_machine().target, ["wgmma"])
    configs = [c.changed({"l2_hint": 1}) for c in space.kernels if c.label.endswith(labels)]
    kernels = open_kernels(configs)
    with bench_for(problem) as bench:
        launches, end = [bench.bind(kernel) for kernel in kernels], time.monotonic() + 6
        while time.monotonic() < end:
            bench.timer.interleave(launches)
        assert [bench.verify(launch).ok for launch in launches] == [True, True]
