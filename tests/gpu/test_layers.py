"""Whole expert layers, and quantizing for block scales, against PyTorch's arithmetic."""

import itertools
from dataclasses import replace

import pytest
from harness import bench_for, open_kernels
from samples import fused_layers

from tiletune import Problem
from tiletune.runner.machine import find_machine
from tiletune.space.families import legal_spaces
from tiletune.space.ranking import rank

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

LAYERS = [
    Problem.moe(5, 272, 208, 7, 3),
    Problem.moe(900, 272, 208, 7, 3, dtype="f16", activation="gelu"),
    Problem.moe(5, 400, 224, 7, 3, dtype="e4m3", scales="block", activation="gelu_tanh"),
    Problem.moe(70, 400, 224, 40, 9, dtype="e4m3", activation="swiglu_oai", bias=True),
    Problem.moe(70, 400, 224, 3, 2, dtype="e4m3", scales="block", activation="swiglu_oai"),
]
CLAMPED = Problem.moe(
    700, 496, 208, 3, 2, dtype="e4m3", scales="row_tensor", activation="swiglu_oai", out_dtype="f16"
)
FUSED = list(fused_layers())
BLOCK_SCALED = [
    Problem.gemm(77, 400, 1104, dtype="e4m3", scales="block"),
    Problem.experts(900, 400, 528, 40, dtype="e4m3", scales="block", out_dtype="f16"),
]


def variants(problem, machine):
    """The model's favourite; for a layer with and without gathering, sorting and overlap."""
    separate = {"fused_quantize": (False,), "fused_combine": (False,)}
    (space,) = legal_spaces(problem, machine.target, narrowed=separate if problem.top_k else None)
    best = rank([space], machine.hardware, 1)[0].config
    if problem.kind != "moe":
        return [best]
    names = ("gather", "sort", "dependent_launch")
    every = itertools.product((True, False), (1, 0), (1, 0))
    return [best.changed(dict(zip(names, values, strict=True))) for values in every]


@pytest.fixture(scope="module")
def kernels():
    machine = find_machine()
    if machine.device.capability != 90:
        pytest.skip("needs an sm90 GPU")
    problems = (*LAYERS, CLAMPED, *BLOCK_SCALED)
    configs = {problem: variants(problem, machine) for problem in problems}
    opened = iter(open_kernels([config for each in configs.values() for config in each]))
    return {problem: [next(opened) for _ in each] for problem, each in configs.items()}


def captured(kernel, call):
    """A graph of one launch, and the workspace that it needs."""
    workspace = torch.randint(256, (kernel.workspace_bytes(call),), dtype=torch.uint8).cuda()
    call.workspace, graph = workspace.data_ptr(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernel.launch(call, torch.cuda.current_stream().cuda_stream)
    return graph, workspace


@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_the_reference_is_pytorchs_layer(problem):
    from torch_views import expected_layer, view

    with bench_for(problem) as bench:
        ids = view(
            bench.operands.arguments(0).layer.expert_ids, problem.m * problem.top_k, torch.int32
        )
        expected = expected_layer(bench.operands, ids.view(problem.m, -1)).flatten()
        start = bench.verifier.references[0] + 8 * bench.operands.placement.wholes[0].d
        ours = view(start, len(expected), torch.float64)
        assert (ours - expected).norm() < 1e-13 * expected.norm()
        assert 1e-4 < bench.tolerance.overall < (0.1 if problem.scales else 0.02)


def test_the_rare_large_errors_of_a_clamped_layer_are_allowed(kernels):
    with bench_for(CLAMPED) as bench:
        result = bench.verify(bench.bind(kernels[CLAMPED][0]))
        assert result.ok, result.message


@pytest.mark.parametrize("id_type", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("problem", LAYERS, ids=str)
def test_a_captured_layer_follows_any_routing(problem, id_type, kernels):
    from torch_views import expected_layer, tensor_of

    shape, experts = (problem.m, problem.top_k), problem.groups
    routings = {
        "random": torch.randint(experts, shape),
        "one expert": torch.full(shape, experts - 1),
        "some foreign": torch.randint(-2, 2 * experts, shape),
        "all foreign": torch.full(shape, torch.iinfo(id_type).min + 1),
    }
    with bench_for(problem) as bench:
        output = tensor_of(bench.operands, "d")[0]
        ids = torch.zeros(shape, dtype=id_type, device="cuda")
        expected = {k: expected_layer(bench.operands, v.cuda()) for k, v in routings.items()}
        first = {}
        for kernel in kernels[problem]:
            call = bench.operands.arguments(0)
            call.layer.expert_ids, call.layer.id_bytes = ids.data_ptr(), ids.element_size()
            graph, _workspace = captured(kernel, call)
            for name, routing in routings.items():
                ids.copy_(routing)
                output.fill_(torch.nan)
                graph.replay()
                error = (output - expected[name]).norm()
                assert error <= bench.tolerance.overall * expected[name].norm(), name
                assert torch.equal(first.setdefault(name, output.clone()), output), name


@pytest.fixture(scope="module")
def fused(kernels):
    """Each fused kernel in several launches, after the same with separate kernels."""
    launches = [{"persistent": order, "dependent_launch": order % 2} for order in (1, 2, 0)]
    launches.append({"persistent": 2, "dependent_launch": 1})
    separate = {"fused_quantize": False, "fused_combine": False}
    configs = {c: [c.changed(each) for each in (separate, *launches)] for _, c in FUSED}
    opened = iter(open_kernels([config for each in configs.values() for config in each]))
    return {config: [next(opened) for _ in each] for config, each in configs.items()}


@pytest.mark.parametrize(("problem", "config"), FUSED, ids=[config.label for _, config in FUSED])
def test_a_fused_layer_gives_the_bits_of_the_separate_kernels(problem, config, fused):
    from torch_views import tensor_of

    if config.sort:  # so many tiles that each block has several
        problem = replace(problem, m=problem.m * 60)
    shape, experts = (problem.m, problem.top_k), problem.groups
    routings = [torch.randint(experts, shape), torch.randint(-2, 2 * experts, shape)]
    routings += [torch.full(shape, experts - 1), torch.full(shape, -1)]
    with bench_for(problem) as bench:
        result = bench.verify(bench.bind(fused[config][1]))
        assert result.ok, result.message
        output, first = tensor_of(bench.operands, "d")[0], {}
        ids = torch.zeros(shape, dtype=torch.int64, device="cuda")
        for kernel in fused[config]:
            call = bench.operands.arguments(0)
            call.layer.expert_ids, call.layer.id_bytes = ids.data_ptr(), ids.element_size()
            graph, _workspace = captured(kernel, call)
            for number, routing in 5 * list(enumerate(routings)):
                ids.copy_(routing)
                output.fill_(torch.nan)
                graph.replay()
                assert torch.equal(first.setdefault(number, output.clone()), output), number


@pytest.mark.parametrize("problem", BLOCK_SCALED, ids=str)
def test_a_block_scaled_product_quantizes_16_bit_activations(problem, kernels):
    from torch_views import outputs_and_expected, tensor_of

    with bench_for(problem) as bench:
        a, scales, output = (tensor_of(bench.operands, name)[0] for name in ("a", "scale_a", "d"))
        x = torch.randn(problem.m, problem.k, device="cuda").to(output.dtype)
        x[1, :128] = 0
        for block, part in enumerate(x.float().split(128, 1)):
            scales[:, block] = part.abs().amax(1).clamp(min=1e-10) / 448
            a[:, 128 * block : 128 * block + 128] = part / scales[:, block, None]
        call = bench.operands.arguments(0)
        call.product.a, call.scale_a = x.data_ptr(), None
        graph, _workspace = captured(kernels[problem][0], call)
        graph.replay()
        got, expected = outputs_and_expected(problem, bench.operands)
        assert (got - expected).norm() < 6e-3 * expected.norm()  # a few ties round the other way
