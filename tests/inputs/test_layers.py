"""Whole expert layers, block and mixed scales, and f16 outputs, from files and from options."""

import json
from dataclasses import replace

import pytest
from input_samples import LINEAR, SPARSE, lt_line, read, save

from tiletune import Problem, TiletuneError
from tiletune.cli.options import make_problems

MODEL = SPARSE | {"model_type": "qwen3_moe", "torch_dtype": "bfloat16"}
LAYER = Problem.moe(16, 512, 192, 4, 2)
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}


def layers(config, **options):
    return [each for each in read(config, tokens=(16,), **options).problems if each.kind == "moe"]


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({}, {}, {}),
        ({}, {"tp": 2}, {"n": 96}),
        ({}, {"tp": 2, "ep": 4}, {"groups": 1}),
        ({}, {"layout": "rr", "alpha": 2}, {}),
        ({}, {"counts": [[1, 2, 3, 4]]}, {"expert_counts": ((1, 2, 3, 4),)}),
        ({"hidden_act": "gelu_pytorch_tanh"}, {}, {"activation": "gelu_tanh"}),
        (
            {"model_type": "gpt_oss", "num_local_experts": 4},
            {},
            {"activation": "swiglu_oai", "bias": True},
        ),
        ({"quantization_config": BLOCKS}, {}, {"dtype": "e4m3", "scales": "block"}),
        (
            {"quantization_config": STATIC, "torch_dtype": "float16"},
            {},
            {"dtype": "e4m3", "scales": "row_tensor", "out_dtype": "f16"},
        ),
    ],
)
def test_a_model_gives_its_expert_layer(changes, options, expected):
    (layer,) = layers(MODEL | changes, **options)
    assert (layer, layer.weight) == (replace(LAYER, **expected), 6)


def test_a_layer_that_no_kernel_computes_is_left_to_its_products():
    assert layers(MODEL | {"hidden_act": "relu2"}) == []
    reading = read(MODEL, dtype="f32")
    assert {each.kind for each in reading.problems} == {"gemm", "grouped"}
    assert not reading.skipped


def test_a_layer_and_its_products_are_counted_once():
    reading = read(MODEL)
    for left_out in ("trmm", "moe", "grouped"):
        kept = [each for each in reading.problems if each.kind != left_out]
        assert "cover 100%" in reading.models[0].describe(kept)


def test_deepseek_v3_is_listed_whole(shared):
    reading = read((shared / "inputs/hf_deepseek-v3.config.json").read_text(), tokens=(16,))
    assert not reading.skipped
    assert {each.name for each in reading.problems if each.scales != "block"} == {"lm_head"}
    assert Problem.moe(16, 7168, 2048, 256, 8, dtype="e4m3", scales="block") in reading.problems


@pytest.mark.parametrize(
    ("of_weights", "of_tokens", "scales"),
    [
        ("BLK128x128_32F", "VEC128_32F", "block"),
        ("SCALAR_32F", "OUTER_VEC_32F", "row_tensor"),
        ("OUTER_VEC_32F", "SCALAR_32F", "tensor_row"),
        ("VEC128_32F", "BLK128x128_32F", None),
        ("VEC128_32F", "VEC128_32F", None),
    ],
)
def test_a_cublaslt_log_has_the_weights_scales_first(of_weights, of_tokens, scales):
    compute = f"transa=OP_T aScaleMode={of_weights} bScaleMode={of_tokens}"
    reading = read(lt_line(*LINEAR[:3], compute, "R_8F_E4M3").replace("R_16BF", "R_16F"))
    expected = Problem.gemm(8, 96, 64, dtype="e4m3", scales=scales, out_dtype="f16")
    assert (reading.problems, len(reading.skipped)) == (([expected], 0) if scales else ([], 1))


def test_tunableop_does_not_log_block_scales_so_the_user_names_them():
    line = "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_32_48_16_rw_0_bias_None\n"
    reading = read(line, scales="block")
    assert reading.problems == [
        Problem.gemm(48, 32, 16, dtype="e4m3", scales="block", out_dtype="f16")
    ]
    assert "--scales" in " ".join(reading.notes)


def test_a_list_has_the_new_columns():
    text = "problem,m,n,k,groups,top_k,activation,dtype,scales,out_dtype\n"
    assert read(
        text + "moe,16,192,512,4,2,gelu,e4m3,block,\ngemm,1,16,32,,,,e4m3,tensor_row,f16\n"
    ).problems == [
        replace(LAYER, activation="gelu", dtype="e4m3", scales="block"),
        Problem.gemm(1, 16, 32, dtype="e4m3", scales="tensor_row", out_dtype="f16"),
    ]
    with pytest.raises(TiletuneError, match="top_k"):
        read(text + "moe,16,192,512,4,,,,,\n")
    (named,) = read("op,m,n,k,experts,activation\nmoe,16,192,512,4,f16\n").problems
    assert (named, named.name) == (Problem.experts(16, 192, 512, 4, dtype="f16"), "moe")


def test_options_describe_a_layer():
    assert make_problems("moe", ["16x192x512"], 4, top_k=2) == [LAYER]
    assert {(each.groups, each.top_k) for each in make_problems("moe", None, None)} == {(128, 8)}
    with pytest.raises(TiletuneError, match="--top-k"):
        make_problems("moe", ["16x192x512"], 4)


@pytest.mark.slow
def test_the_json_of_tune_shapes_reads_back(tune, tmp_path):
    save(tmp_path / "config.json", MODEL)
    options = {"dtype": "e4m3", "scales": "block", "out_dtype": "f16"}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    lines = tune("shapes", "config.json", "--json", *words).stdout
    assert json.loads(lines.splitlines()[-1])["top_k"] == 2
    assert read(lines).problems == read(MODEL, **options).problems
