"""DeepGEMM on a bench's block-scaled operands. Its own layouts are made beforehand, untimed."""

from collections.abc import Callable
from functools import cache, partial

import deep_gemm
import torch
from torch_views import tensor_of

from tiletune.runner.bench import Bench
from tiletune.space.workload import routings

# The sizes that are compiled in, and whether launches overlap. This wheel's default, no sizes,
# is up to three times slower on some shapes.
DENSE_SETTINGS = [("nk", False), ("nk", True), ("", False)]


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _by_columns(scales: torch.Tensor) -> torch.Tensor:
    """Neighbouring rows' scales lie together, and each column starts at a multiple of 16 bytes."""
    *stack, rows, blocks = scales.shape
    padded = scales.new_zeros(*stack, blocks, _round_up(rows, 4))
    return padded.mT[..., :rows, :].copy_(scales)


def contenders(bench: Bench) -> dict[str, Callable[[int], Callable[[], torch.Tensor]]]:
    """For each layout, a function that runs an iteration and returns a getter of the output."""
    if not bench.problem.has_experts:
        return {f"dense {dims}, {pdl}": _dense(bench, dims, pdl) for dims, pdl in DENSE_SETTINGS}
    found = {f"contiguous {step}": _grouped(bench, step, masked=False) for step in (64, 128)}
    return found | {"masked": _grouped(bench, 128, masked=True)}


def _dense(bench: Bench, compiled_dims: str, pdl: bool):
    @cache
    def arguments(iteration: int):
        a, scale_a, b, scale_b, d = (
            tensor_of(bench.operands, name, iteration)[0]
            for name in ("a", "scale_a", "b", "scale_b", "d")
        )
        return (a, _by_columns(scale_a)), (b.t(), scale_b), d

    def run(iteration: int):
        deep_gemm.set_pdl(pdl)
        deep_gemm.fp8_gemm_nt(*arguments(iteration), compiled_dims=compiled_dims)
        deep_gemm.set_pdl(False)
        return lambda: arguments(iteration)[2]

    return run


def _grouped(bench: Bench, step: int, masked: bool):
    problem, every = bench.problem, routings(bench.problem)

    @cache
    def arguments(iteration: int):
        of = partial(tensor_of, bench.operands, iteration=iteration)
        counts = torch.tensor([size[0] for size in every[iteration % len(every)]], device="cuda")
        room = _round_up(counts, step)
        if masked:
            room = room.max().expand_as(room)
        experts = torch.repeat_interleave(counts)
        padding = (room - counts).cumsum(0) - (room - counts)
        places, rows = torch.arange(problem.m, device="cuda") + padding[experts], int(room.sum())

        def spread(values: torch.Tensor, empty: int = 0) -> torch.Tensor:
            padded = values.new_full((rows, *values.shape[1:]), empty)
            padded[places] = values
            return padded.unflatten(0, (problem.groups, -1)) if masked else padded

        a = spread(of("a")[0].view(torch.uint8)).view(torch.float8_e4m3fn)
        d = torch.empty(*a.shape[:-1], problem.n, dtype=torch.bfloat16, device="cuda")
        groups = counts.int() if masked else spread(experts.int(), -1)
        operands = (a, _by_columns(spread(of("scale_a")[0]))), (of("b").mT, of("scale_b"))
        return places, *operands, d, groups

    def run(iteration: int):
        places, *rest = arguments(iteration)
        if masked:
            deep_gemm.fp8_m_grouped_gemm_nt_masked(*rest, -(-problem.m // problem.groups))
        else:
            deep_gemm.set_mk_alignment_for_contiguous_layout(step)
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*rest)
        return lambda: rest[2].view(-1, problem.n)[places]

    return run
