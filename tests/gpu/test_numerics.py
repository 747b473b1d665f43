"""The contract of every family on a GPU: a legal configuration builds, launches and is right."""

import os

import pytest
from harness import bench_for, build, gpu
from samples import awkward_problems, sample_configs

from tiletune.codegen.artifact import Artifact
from tiletune.runner.launch import Kernel
from tiletune.runner.machine import find_machine
from tiletune.space.dtypes import DTYPES
from tiletune.space.families import FAMILIES

pytestmark = pytest.mark.gpu

PROBLEMS = list(awkward_problems())
SAMPLES = int(os.environ.get("TILETUNE_TEST_SAMPLES", "2"))


@pytest.fixture(scope="module", params=[name for name in FAMILIES if name != "moe"])
def kernels(request):
    """Gives a problem's sampled configurations with their builds, and skips if it has none."""
    target = find_machine().target
    sampled = {p: sample_configs(FAMILIES[request.param], p, target, SAMPLES) for p in PROBLEMS}
    built = iter(build([config for configs in sampled.values() for config in configs]))
    gpu()
    pairs = {p: [(config, next(built)) for config in configs] for p, configs in sampled.items()}
    return lambda p: pairs[p] or pytest.skip(f"{request.param} has no kernel for {p}")


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_sampled_configurations_are_right(problem, kernels):
    sampled = kernels(problem)
    with bench_for(problem) as bench:
        dtype = DTYPES[problem.dtype]
        # cuBLAS takes only some 8-bit problems, and adds no complex bias.
        if dtype.size > 1 and not (dtype.is_complex and problem.bias):
            assert bench.baselines, "cuBLAS must have a routine that agrees with our reference"
        failures = []
        for config, built in sampled:
            assert isinstance(built, Artifact), built
            result = bench.verify(bench.bind(Kernel(built, config.launch_options)))
            if not result.ok:
                failures.append(f"{config.key}: {result.status}, {result.message}")
        assert not failures, "\n".join(failures)


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_pytorch_reads_the_problem_as_we_do(problem, kernels):
    pytest.importorskip("torch")
    from torch_agreement import error_against_torch

    config, built = kernels(problem)[0]
    with bench_for(problem) as bench:
        error = error_against_torch(problem, bench, Kernel(built, config.launch_options))
        assert error <= 2 * bench.tolerance.overall


def test_a_captured_graph_follows_the_offsets(kernels):
    torch = pytest.importorskip("torch")
    from torch_views import outputs_and_expected, view

    problem = next(p for p in PROBLEMS if p.has_experts)
    for config, built in kernels(problem):
        with bench_for(problem) as bench:
            launch = bench.bind(Kernel(built, config.launch_options))
            bench.gpu.stream.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                launch(0, torch.cuda.current_stream().cuda_stream)
            offsets = view(bench.operands.arguments(0).offsets, problem.groups, torch.int32)
            for busy in ([0], [problem.groups - 1], [3, 17, 40, 41]):
                rows = torch.zeros(problem.groups, dtype=torch.int32)
                rows[busy] = problem.m // len(busy)
                offsets.copy_(rows.cumsum(0))
                graph.replay()
                got, expected = outputs_and_expected(problem, bench.operands)
                assert (got - expected).norm() < bench.tolerance.overall * expected.norm()
