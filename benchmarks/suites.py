"""The problems that the benchmarks measure."""

from typing import Any

from tiletune import Problem

# The n and k of Llama-3-8B's four projections.
DENSE_LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))

# Experts, experts a token, n, k: Qwen3-30B-A3B, Mixtral-8x7B, and an eighth of DeepSeek-V3.
EXPERT_LAYERS = (
    (128, 8, 1536, 2048),
    (128, 8, 2048, 768),
    (8, 2, 28672, 4096),
    (8, 2, 4096, 14336),
    (32, 8, 4096, 7168),
)


def dense_suite(**options: Any) -> list[Problem]:
    return [
        Problem.gemm(m, n, k, **options)
        for n, k in DENSE_LAYERS
        for m in (1, 16, 64, 128, 328, 1024, 4096)
    ]


def trmm_suite(dtype: str, orders: tuple[int, ...] = (2048, 4096, 8192)) -> list[Problem]:
    """Left, lower, non-unit and column-major."""
    return [Problem.trmm(order, order, dtype=dtype, layout="ccc") for order in orders]


def grouped_suite(tokens: tuple[int, ...] = (16, 128, 1024, 4096), **options: Any) -> list[Problem]:
    return [
        Problem.experts(count * top_k, n, k, experts, name=f"{count} tokens", **options)
        for experts, top_k, n, k in EXPERT_LAYERS
        for count in tokens
    ]


def block_dense_suite() -> list[Problem]:
    """DeepSeek-V3's projections."""
    return [
        Problem.gemm(m, n, k, **BLOCK)
        for n, k in ((2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168))
        for m in (1, 16, 128, 1024, 4096)
    ]


def layer_suite(**options: Any) -> list[Problem]:
    """The whole expert layers of Qwen3-30B-A3B and Mixtral-8x7B."""
    return [
        Problem.moe(tokens, hidden, width, experts, top_k, **options)
        for experts, top_k, hidden, width in ((128, 8, 2048, 768), (8, 2, 4096, 14336))
        for tokens in (1, 16, 128, 1024, 4096)
    ]


def int4_suite(tokens: tuple[int, ...]) -> list[Problem]:
    layers = (layer for layer in DENSE_LAYERS if layer != (4096, 4096))
    return [Problem.gemm(m, n, k, weight_format="int4g128") for n, k in layers for m in tokens]


def mxfp4_suite() -> list[Problem]:
    """gpt-oss-20b's gate and up, with 4 experts for each token."""
    return [
        Problem.experts(4 * tokens, 5760, 2880, 32, weight_format="mxfp4")
        for tokens in (1, 16, 128, 1024, 4096)
    ]


BLOCK = {"dtype": "e4m3", "scales": "block"}
FP8 = {"dtype": "e4m3", "scales": "row", "fast_accum": True}
SUITES = {
    "dense-bf16": dense_suite(),
    "dense-capped": [Problem.gemm(1024, 4096, 4096), Problem.gemm(2500, 8192, 7168)],
    "dense-e4m3": dense_suite(**FP8),
    "grouped-bf16": grouped_suite(),
    "grouped-e4m3": grouped_suite(**FP8),
    "block-dense": block_dense_suite(),
    "block-grouped": [each for each in grouped_suite(**BLOCK) if each.groups > 8],
    "moe-bf16": layer_suite(),
    "moe-block": layer_suite(**BLOCK),
    "int4-decode": int4_suite((1, 16, 64, 128)),
    "int4-prefill": int4_suite((1024,)),
    "mxfp4-experts": mxfp4_suite(),
    "trmm-f64": trmm_suite("f64"),
    "trmm-f32": trmm_suite("f32"),
    "trmm-bf16": trmm_suite("bf16", (4096, 8192)),
}
