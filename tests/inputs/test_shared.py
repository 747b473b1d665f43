"""Real files, with the answers that were worked out for them independently."""

import pytest

from tiletune import Problem
from tiletune.inputs.reading import Choices, read_problems

gemm = Problem.gemm
LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]


@pytest.mark.parametrize(
    ("name", "count", "skipped", "first"),
    [
        (
            "tunableop_results.csv",
            6,
            0,
            [
                gemm(712, 14336, 4096),
                gemm(48, 11008, 5120, dtype="f16"),
                gemm(1536, 7, 96, dtype="tf32", bias=True),
                gemm(24, 640, 3072, dtype="f32", layout="cr"),
                gemm(200, 128, 64, dtype="f16", layout="rr", batch=96),
                gemm(90, 5120, 13824, dtype="e4m3", scales="row", bias=True),
            ],
        ),
        (
            "cublaslt.log",
            2,
            1,
            [gemm(24, 6144, 4096), gemm(200, 384, 80, dtype="f16", layout="rr", bias=True)],
        ),
        ("cutlass_profiler_2x.gemm.csv", 10, 0, [gemm(1024, 2048, 1024, dtype="f16")]),
        (
            "cutlass_heuristics_problems.json",
            2,
            0,
            [
                gemm(4096, 4096, 4096, dtype="f16"),
                gemm(4096, 4096, 4096, dtype="e5m2", scales="tensor", fast_accum=True),
            ],
        ),
        (
            "cutlass_grouped_problems.txt",
            1,
            0,
            [Problem.grouped([(768, 320, 1032), (264, 512, 640), (72, 96, 2048)])],
        ),
        ("infersim_gemm_h800.csv", 110, 0, [gemm(16, 1536, 7168)]),
        ("typed_by_hand.csv", 2, 0, [gemm(1, 4096, 4096), gemm(16, 28672, 4096)]),
    ],
)
def test_files_of_shapes(shared, name, count, skipped, first):
    reading = read_problems([shared / "inputs" / name])
    assert reading.problems[: len(first)] == first
    assert (len(reading.problems), len(reading.skipped)) == (count, skipped)


@pytest.mark.parametrize(
    ("name", "dense", "routed", "experts", "chosen"),
    [
        ("hf_llama-3.1-8b.config.json", LLAMA_8B, [], 0, 0),
        ("nanoflow_llama3-8b_1024.json", LLAMA_8B, [], 0, 0),
        (
            "hf_llama-3.1-70b.config.json",
            [(10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672), (128256, 8192)],
            [],
            0,
            0,
        ),
        ("hf_mixtral-8x7b.config.json", [*LLAMA_8B[:2], (32000, 4096)], LLAMA_8B[2:4], 8, 2),
        (
            "hf_qwen3-30b-a3b.config.json",
            [(5120, 2048), (2048, 4096), (151936, 2048)],
            [(1536, 2048), (2048, 768)],
            128,
            8,
        ),
        (
            "hf_deepseek-v3.config.json",
            [
                *[(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384)],
                *[(36864, 7168), (7168, 18432), (4096, 7168), (7168, 2048), (129280, 7168)],
            ],
            [(4096, 7168), (7168, 2048)],
            256,
            8,
        ),
    ],
)
def test_models(shared, name, dense, routed, experts, chosen):
    overrides = {"dtype": "bf16"} if "deepseek" in name else {}  # its fp8 is block-scaled
    reading = read_problems([shared / "inputs" / name], Choices((16,), overrides=overrides))
    assert set(reading.problems) == {gemm(16, n, k) for n, k in dense} | {
        Problem.experts(16 * chosen, n, k, experts) for n, k in routed
    } | {Problem.moe(16, *down, experts, chosen) for down in routed[1:]}
