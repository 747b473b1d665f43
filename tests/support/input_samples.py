"""A small file of each format, and a way to read one from a string."""

import json
import tempfile
from pathlib import Path

from tiletune.inputs.model.linear import Sharding
from tiletune.inputs.reading import Choices, read_problems


def read(content, *, tokens=(), tp=1, ep=1, kind=None, counts=None, **overrides):
    """The file has no extension, so that only its content can tell its format."""
    with tempfile.TemporaryDirectory() as folder:
        path = save(Path(folder, "input"), content)
        recorded = None if counts is None else save(Path(folder, "counts"), counts)
        return read_problems([path], Choices(tokens, Sharding(tp, ep), kind, recorded, overrides))


def save(path, content):
    text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def lt_line(a, b, d, compute="", dtype="R_16BF", level="Trace", function="cublasLtMatmul", beta=0):
    """A line of cuBLASLt's log. Each matrix is its rows, its columns and any further settings."""
    matrices = " ".join(
        f"{name}=0X7A00 {name}desc=[type={dtype if name in 'AB' else 'R_16BF'} "
        f"rows={rows} cols={columns} {' '.join(rest)}]"
        for name, (rows, columns, *rest) in zip("ABCD", (a, b, d, d), strict=True)
    )
    return (
        f"[2025-03-04 05:06:07][cublasLt][77][{level}][{function}] {matrices} "
        f"computeDesc=[computeType=COMPUTE_32F scaleType=R_32F {compute}] "
        f"workSpace=0X0 beta={beta} stream=0X0\n"
    )


LINEAR = ((64, 96), (64, 8), (96, 8), "transa=OP_T")  # 8 tokens through a weight [96,64]
LOG = lt_line(*LINEAR, level="Api") + "loading weights\n" + lt_line(*LINEAR)
LIST = "name,m,n,k,dtype,count\nqkv,16,6144,4096,f16,32\nhead,2000,32000,4096,bf16,1\n"
TUNABLEOP = (
    "Validator,PT_VERSION,2.7.0\n"
    "GemmTunableOp_Half_TN,tn_96_8_64_ld_64_64_96,Default,0.01\n"
    "ScaledGemmTunableOp_Float8_e5m2_Float8_e5m2_BFloat16_TN,tn_32_48_16_rw_0_bias_None\n"
)
PROFILER = (
    "Problem,Provider,OperationKind,Operation,m,n,k,A,B,C,D,alpha,beta,batch_count,op_class,Runtime\n"
    "1,CUTLASS,gemm,k,96,8,64,bf16:row,bf16:column,void:column,bf16:column,1,0,1,tensorop,0.1\n"
)
HEURISTICS = [
    {
        "m": 96,
        "n": 8,
        "k": 64,
        "layout": "tnn",
        "dtype_a": "f16",
        "dtype_b": "f16",
        "dtype_d": "f16",
    }
]
GROUPS = "0 24x32x64\n1 0x32x64\n2 1024x16x8\n"
DENSE = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1280,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 6,
    "vocab_size": 1001,
    "torch_dtype": "float16",
}
SPARSE = DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192}
LATENT = SPARSE | {
    "q_lora_rank": 96,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
    "quantization_config": {"quant_method": "fp8", "ignored_layers": ["re:.*(q_a|q_b)_proj$"]},
}
SAMPLES = {
    "list": LIST,
    "json": json.dumps({"dtype": "f16", "shapes": [{"m": 8, "n": 96, "k": 64}, "1x2x3"]}),
    "log": LOG,
    "tunableop": TUNABLEOP,
    "profiler": PROFILER,
    "heuristics": json.dumps(HEURISTICS, indent=1),
    "groups": GROUPS,
    "model": json.dumps({"text_config": LATENT}, indent=1),
}
