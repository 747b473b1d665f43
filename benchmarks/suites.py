"""The problems that the benchmarks measure."""

from tiletune import Problem

# Experts, experts a token, n, k: Qwen3-30B-A3B, Mixtral-8x7B, and an eighth of DeepSeek-V3.
EXPERT_LAYERS = (
    (128, 8, 1536, 2048),
    (128, 8, 2048, 768),
    (8, 2, 28672, 4096),
    (8, 2, 4096, 14336),
    (32, 8, 4096, 7168),
)


def grouped_suite(tokens: tuple[int, ...] = (16, 128, 1024, 4096)) -> list[Problem]:
    return [
        Problem.experts(count * top_k, n, k, experts, name=f"{count} tokens")
        for experts, top_k, n, k in EXPERT_LAYERS
        for count in tokens
    ]
