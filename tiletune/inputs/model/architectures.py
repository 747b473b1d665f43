"""What an architecture's code fixes, and its configuration therefore does not say."""


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Every projection has a bias, unless the configuration says otherwise.
BIASED = _types(
    "albert bert biogpt bloom camembert distilbert electra gpt2 gpt_bigcode gpt_neox opt "
    "persimmon phi roberta starcoder2 xglm xlm-roberta"
)
# The feed-forward block is up and down, with no gate.
UNGATED = BIASED | _types(
    "apertus arcee codegen falcon gpt_neo gptj jais2 mpt nanochat nemotron nemotron_h"
)
# Without an intermediate size, it is four times the hidden size.
FOUR_TIMES_WIDE = _types("bloom codegen falcon gpt2 gpt_bigcode gpt_neo gptj mpt")
QKV_BIASED = _types("qwen qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen2_5_omni")
# `attention_bias` does not reach the output projection.
O_UNBIASED = _types("glm glm4 glm4_moe glm4v glm4v_moe seed_oss")
# The query projection also yields a gate for the attention's output.
OUTPUT_GATED = _types("qwen3_next qwen3_5 qwen3_5_moe")
# Each layer of experts also has one shared expert of their size.
ALWAYS_SHARED = _types("llama4")
# `intermediate_size` counts the gate and the up projection together.
DOUBLED_WIDTH = _types("qwen")
HEAD_DIMS = {"gemma": 256, "gemma2": 256, "gemma3": 256, "qwen3": 128}
