"""`mma`, every family's 4-bit kernels, and cuBLAS on widened weights as their baseline."""

import os

import pytest
from harness import bench_for, open_kernels
from samples import mma_problems, sample_configs

from tiletune.runner.machine import find_machine
from tiletune.space.families import FAMILIES

pytestmark = pytest.mark.gpu

SAMPLES = int(os.environ.get("TILETUNE_TEST_SAMPLES", "2"))


@pytest.mark.parametrize("family", ["mma", "wgmma", "moe"])
@pytest.mark.parametrize("problem", list(mma_problems()), ids=str)
def test_sampled_configurations_pass_all_that_a_finalist_must(problem, family):
    configs = sample_configs(FAMILIES[family], problem, find_machine().target, SAMPLES)
    if not configs:
        pytest.skip(f"{family} has no kernel for it on this GPU")
    kernels = open_kernels(configs)
    with bench_for(problem) as bench:
        if problem.weight_format and problem.kind != "moe":
            assert bench.baselines, "cuBLAS must agree with our reference"
            assert all(name.endswith("on widened weights") for name in bench.baselines)
        results = bench.verify_fully(list(map(bench.bind, kernels)), [100.0] * len(kernels))
    assert {c.key: r.message for c, r in zip(configs, results, strict=True) if not r.ok} == {}
