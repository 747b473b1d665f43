"""Grouped `wgmma` kernels with the dynamic scheduler, whose tile counter is in the workspace."""

import pytest
from harness import bench_for, open_kernels
from samples import SHORT_TILES, dynamic_scheduler_configs

from tiletune import Problem
from tiletune.runner.device import find_device
from tiletune.runner.machine import find_machine

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

PROBLEMS = [SHORT_TILES, Problem.experts(6000, 1296, 1104, 37, dtype="e4m3", scales="row")]


@pytest.fixture(scope="module", params=PROBLEMS, ids=str)
def case(request):
    """A bench, and pairs of one kernel's launches: with the dynamic and the static scheduler."""
    if find_device().capability != 90:
        pytest.skip("needs an sm90 GPU")
    configs = dynamic_scheduler_configs(request.param, find_machine().target)
    if not configs:
        pytest.skip(f"wgmma has no kernel for {request.param}")
    static = open_kernels([config.changed({"persistent": 1}) for config in configs])
    pairs = list(zip(open_kernels(configs), static, strict=True))
    with bench_for(request.param) as bench:
        yield bench, pairs


def product(bench, kernel, workspace, offsets=None):
    """On the current stream, into an output of its own."""
    call, problem = bench.operands.arguments(0), bench.problem
    assert kernel.workspace_bytes(call) <= workspace.nbytes
    output = torch.full((problem.m, problem.n), -1, dtype=torch.int16, device="cuda")
    call.product.d, call.workspace = output.data_ptr(), workspace.data_ptr()
    if offsets is not None:
        call.offsets = offsets.data_ptr()
    kernel.launch(call, torch.cuda.current_stream().cuda_stream)
    return output


def dirty_workspace():
    return torch.randint(256, (16,), dtype=torch.uint8, device="cuda")


def test_dynamically_scheduled_tiles_are_right(case):
    bench, pairs = case
    for dynamic, _ in pairs:
        result = bench.verify(bench.bind(dynamic))
        assert result.ok, result


def test_a_workspace_may_be_overwritten_in_part_between_launches(case):
    bench, pairs = case
    workspace = dirty_workspace()
    for dynamic, static in pairs:
        expected = product(bench, static, workspace)
        for first in range(17):
            workspace[first:] = dirty_workspace()[first:]
            assert torch.equal(product(bench, dynamic, workspace), expected)


def test_launches_with_few_tiles_or_none_leave_the_counter_usable(case):
    bench, pairs = case
    workspace, problem = dirty_workspace(), bench.problem
    for dynamic, static in pairs:
        for rows in (0, 1, problem.m, 0, 300):
            offsets = torch.zeros(problem.groups, dtype=torch.int32, device="cuda")
            offsets[-2:] = rows
            got, expected = (product(bench, k, workspace, offsets) for k in (dynamic, static))
            assert torch.equal(got, expected)


def test_one_kernel_runs_on_several_streams_at_once(case):
    bench, pairs = case
    streams = [(torch.cuda.Stream(), dirty_workspace()) for _ in range(4)]
    for dynamic, static in pairs:
        expected, outputs = product(bench, static, dirty_workspace()), []
        torch.cuda.synchronize()
        for stream, workspace in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**7)  # until all streams have their launches
                outputs += [product(bench, dynamic, workspace) for _ in range(5)]
        torch.cuda.synchronize()
        assert all(torch.equal(output, expected) for output in outputs)
