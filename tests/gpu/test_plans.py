"""Plans, DLPack, near TRMM sizes and missed problems, on a real bundle."""

from dataclasses import replace

import pytest

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.runner.machine import find_machine

torch = pytest.importorskip("torch")

from layer_samples import assert_near  # noqa: E402
from plan_samples import BLOCK, Exported, plan_call  # noqa: E402

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
GEMM, TRMM = Problem.gemm(32, 256, 256, beta=1), Problem.trmm(256, 256)
LIMITS = {GEMM: 6e-3, BLOCK: 6e-3, Problem.moe(16, 256, 128, 8, 2): 0.015, TRMM: 2e-5}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    if find_machine().device.capability != 90:
        pytest.skip("needs an sm90 GPU")
    folder = tmp_path_factory.mktemp("plans")
    tiletune.tune(LIMITS, out=folder, trials=2, require_gpu=True)
    return tiletune.export_bundle(folder)


@pytest.fixture
def table(bundle):
    torch.manual_seed(0)
    return tiletune.load(bundle)


def workspace_for(plan):
    return torch.full((plan.workspace_bytes,), 255, dtype=torch.uint8, device=DEVICE)


def allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


@pytest.mark.parametrize("problem", LIMITS, ids=str)
def test_a_plan_is_right_allocates_nothing_and_can_be_captured(table, problem):
    plan, (given, out, expected) = table.prepare(problem), plan_call(problem, DEVICE)
    workspace = workspace_for(plan)
    before = allocations()
    plan(*given.values(), out=out, workspace=workspace)
    assert allocations() == before
    assert_near(out, expected, LIMITS[problem])

    first, graph = out.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which fails if anything synchronises
        plan(**given, out=out, workspace=workspace)
    out.zero_()
    graph.replay()
    assert out.equal(first)


@pytest.mark.parametrize("problem", [each for each in LIMITS if not each.scales], ids=str)
def test_dlpack_arrays_are_awaited_on_the_given_stream(table, problem):
    plan, (given, out, expected) = table.prepare(problem), plan_call(problem, DEVICE)
    exported = {name: Exported(each) for name, each in given.items()}
    exported |= {"out": Exported(out), "workspace": Exported(workspace_for(plan))}
    side = torch.cuda.Stream()
    for stream in (0, side.cuda_stream):
        torch.cuda._sleep(20_000_000)
        out.fill_(torch.nan)  # a launch that did not wait for this would be overwritten
        plan(**exported, stream=stream)
        torch.cuda.synchronize()
        assert_near(out, expected, LIMITS[problem])


def test_the_output_may_be_c_and_a_plan_quantizes(table):
    plan, (given, _, expected) = table.prepare(GEMM), plan_call(GEMM, DEVICE)
    assert_near(plan(**given, out=given["c"], workspace=workspace_for(plan)), expected, 6e-3)

    plan, (given, out, expected) = table.prepare(BLOCK), plan_call(BLOCK, DEVICE)
    a, b, scale_a, scale_b = given.values()
    wide = (a.float() * scale_a.repeat_interleave(128, 1)).bfloat16()
    plan(wide, b, None, scale_b, out=out, workspace=workspace_for(plan))
    assert_near(out, expected, 0.05)


def test_a_misaligned_array_is_refused(table):
    plan, (given, out, _) = table.prepare(GEMM), plan_call(GEMM, DEVICE)
    given["a"] = torch.zeros(32, 264, dtype=torch.bfloat16, device=DEVICE)[:, 1:257]
    with pytest.raises(TiletuneError, match="multiples of 16 bytes"):
        plan(**given, out=out, workspace=workspace_for(plan))


@pytest.mark.parametrize(("m", "n"), [(256, 258), (200, 257), (132, 511), (512, 128)])
def test_a_trmm_near_the_tuned_size_runs_a_kernel(table, m, n):
    problem = replace(TRMM, m=m, n=n, k=m)
    plan, (given, out, expected) = table.prepare(problem), plan_call(problem, DEVICE)
    assert_near(plan(**given, out=out, workspace=workspace_for(plan)), expected, LIMITS[TRMM])
    assert_near(table.trmm(*given.values()), expected, LIMITS[TRMM])
    assert (table.stats()["tiletune"], table.missed()) == (2, [])


def test_what_had_no_kernel_is_listed(table):
    x = torch.randn(120, 64, dtype=torch.bfloat16, device=DEVICE)
    for rows in (100, 110, 120):
        table.linear(x[:rows], x[:32])
    assert [(each, each.weight) for each in table.missed()] == [(Problem.gemm(128, 32, 64), 3)]
