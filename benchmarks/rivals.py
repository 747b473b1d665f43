"""What a tuned kernel is measured against, as launches on the bench's own buffers."""

import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch_views import matrices, view

from tiletune.runner.bench import Bench
from tiletune.runner.operands import Launch

LT_ANSWERS = 8


def rivals(bench: Bench) -> dict[str, Launch]:
    """By name. Each has run once, and can be captured."""
    problem = bench.problem
    if problem.kind == "trmm" and problem.dtype != "bf16":
        return {name: launch for name, (launch, _) in bench.baselines.items()}
    if problem.kind == "moe":
        return _layer_peers(bench)
    if problem.weight_format:
        peers = import_module("peer_4bit").PEERS[problem.kind]
        return {name: _fastest_peer(bench, contenders) for name, contenders in peers.items()}
    if problem.scales == "block":
        vendor = {name: launch for name, (launch, _) in bench.baselines.items()}
        return {
            "DeepGEMM": _fastest_peer(bench, import_module("peer_deepgemm").contenders),
            **vendor,
        }
    fp8 = {"out_dtype": torch.bfloat16, "use_fast_accum": problem.fast_accum}
    if problem.has_experts and problem.scales:
        found = {"torch._scaled_grouped_mm": partial(torch._scaled_grouped_mm, **fp8)}
    elif problem.has_experts:
        found = {"torch._grouped_mm": torch._grouped_mm}
    elif problem.scales:
        found = {"torch._scaled_mm": partial(torch._scaled_mm, **fp8)}
    else:
        found = {"torch.mm": lambda a, b, d: torch.mm(a, b, out=d)}
    launches = {name: torch_launch(bench, function) for name, function in found.items()}
    if problem.kind == "gemm" and not problem.scales:
        launches["best cuBLASLt"] = _best_heuristic(bench)
    return launches


def inductor(bench: Bench) -> Launch:
    """Inductor's own search over its Triton kernels, for a grouped problem."""
    torch.compiler.reset()
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    compiled = torch.compile(
        lambda a, b, offsets: torch._grouped_mm(a, b, offsets), options=options, dynamic=False
    )
    return torch_launch(bench, compiled)


def torch_launch(bench: Bench, function: Callable[..., Any]) -> Launch:
    stream = torch.cuda.ExternalStream(bench.gpu.stream.handle)
    tensors, cycle = cache(partial(_tensors, bench)), bench.operands.placement.cycle

    def launch(iteration: int) -> None:
        with torch.cuda.stream(stream):
            function(*tensors(iteration % cycle))

    # After this, PyTorch's allocator holds every block that a captured call will ask for.
    for iteration in range(cycle):
        launch(iteration)
    bench.gpu.stream.synchronize()
    return launch


def _layer_peers(bench: Bench) -> dict[str, Launch]:
    vllm = import_module("peer_vllm")
    found = {"vLLM's Triton": _fastest_peer(bench, vllm.contenders)}
    if bench.problem.scales == "block":
        try:
            found["vLLM's DeepGEMM"] = _fastest_peer(bench, vllm.deepgemm_contenders)
        except Exception as error:  # it needs a DeepGEMM that suits both vLLM and this nvcc
            print(f"{bench.problem}: vLLM's DeepGEMM is left out: {error!r}", file=sys.stderr)
    return found


def _tensors(bench: Bench, iteration: int) -> list[torch.Tensor]:
    """The arguments of PyTorch's operator for the problem."""
    problem, operands = bench.problem, bench.operands
    call, (m, n, k) = operands.arguments(iteration), (problem.m, problem.n, problem.k)
    addresses, groups = {"a": call.product.a, "b": call.product.b}, problem.groups or 1
    if name := operands.triangle:
        addresses[name] = operands.address("dense", iteration, operands.placement.wholes[0].a)
    left, right = problem.factor_layouts
    a = matrices(addresses["a"], (1, m, k), left, problem.dtype)[0]
    b = matrices(addresses["b"], (groups, k, n), right, problem.dtype)
    scales = []
    if problem.scales:
        scale_a = view(call.scale_a, m, torch.float32)
        scale_b = view(call.scale_b, groups * n, torch.float32).view(groups, n)
        scales = [scale_a if problem.has_experts else scale_a[:, None], scale_b]
    if problem.has_experts:
        return [a, b, *scales, view(call.offsets, groups, torch.int32)]
    return [a, b[0], *(scales or [matrices(call.product.d, (1, m, n), "r", problem.dtype)[0]])]


def _best_heuristic(bench: Bench) -> Launch:
    """The fastest of cuBLASLt's heuristic answers, each of them timed."""
    operands, (whole,) = bench.operands, bench.operands.placement.wholes
    vectors = operands.vectors(whole, 0)
    answers = bench.gpu.cublas.matmuls(
        bench.problem, operands.product(whole, 0), vectors, LT_ANSWERS
    )
    return _fastest(bench, [partial(_matmul, bench, answer) for answer in answers])


def _fastest_peer(bench: Bench, contenders: Callable[[Bench], dict[str, Any]]) -> Launch:
    """The fastest of a library's settings, each of which must agree with our reference."""
    stream, launches = torch.cuda.ExternalStream(bench.gpu.stream.handle), []
    cycle, whole = bench.operands.placement.cycle, bench.operands.placement.wholes[0]

    def launch(run: Callable[[int], object], iteration: int) -> None:
        with torch.cuda.stream(stream):
            run(iteration % cycle)

    for name, run in contenders(bench).items():
        with torch.cuda.stream(stream):
            got = run(0)().flatten()
            expected = view(bench.verifier.references[0] + 8 * whole.d, len(got), torch.float64)
            error = ((got - expected).norm() / expected.norm()).item()
        assert error < 2 * bench.tolerance.overall, f"{contenders.__module__}, {name}: {error}"
        launches.append(partial(launch, run))
        for iteration in range(cycle):  # fills PyTorch's allocator, as in `torch_launch`
            launches[-1](iteration)
    return _fastest(bench, launches)


def _fastest(bench: Bench, launches: list[Launch]) -> Launch:
    for launch in launches:
        launch(0)
    medians = [sorted(samples)[1] for samples in bench.timer.interleave(launches, rounds=3)]
    return launches[medians.index(min(medians))]


def _matmul(bench: Bench, answer: Callable[..., None], iteration: int) -> None:
    (whole,) = bench.operands.placement.wholes
    answer(bench.operands.product(whole, iteration), bench.operands.vectors(whole, iteration))
