"""4-bit weights in models, in lists and on the command line."""

import json
import sys

import pytest
from input_samples import DENSE, SPARSE, read, save

from tiletune import Problem, TiletuneError
from tiletune.inputs.reading import Choices, read_problems

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
GPT_OSS = {
    **{"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "num_hidden_layers": 24},
    **{"num_local_experts": 32, "num_experts_per_tok": 4, "vocab_size": 201088},
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
}


@pytest.fixture(autouse=True)
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def tensors(format="pack-quantized", **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def quantized(scheme, model=DENSE):
    return model | {"quantization_config": scheme}


def formats(reading):
    """The type and the weight format of the layers, and of the head."""
    head = {(p.dtype, p.weight_format) for p in reading.problems if p.name == "lm_head"}
    return {(p.dtype, p.weight_format) for p in reading.problems if p.name != "lm_head"}, head


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        (AWQ, "uint4g128"),
        (AWQ | {"zero_point": False}, "int4g128"),
        (GPTQ, "int4g64"),
        (GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, "uint4g64"),
        (GPTQ | {"desc_act": True, "static_groups": True}, "int4g64"),
        (GPTQ | {"quant_method": "auto-round", "data_type": "int"}, "int4g64"),
        (tensors(), "int4g32"),
        (tensors(symmetric=False, actorder="weight"), "uint4g32"),
        (tensors("mxfp4-pack-quantized", type="float"), "mxfp4"),
    ],
)
def test_a_checkpoint_is_tuned_whole_in_its_format(scheme, format):
    reading = read(quantized(scheme, SPARSE | {"moe_intermediate_size": 256}))
    assert formats(reading) == ({("f16", format)}, {("f16", None)})
    assert {problem.kind for problem in reading.problems} == {"gemm", "grouped", "moe"}
    assert not reading.skipped
    assert "cover 100% " in reading.models[0].describe(reading.problems)


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        (GPTQ | {"desc_act": True}, "activation order (desc_act)"),
        (tensors(actorder="group"), "activation order (actorder group)"),
        (GPTQ | {"group_size": -1}, "int4 without groups"),
        (GPTQ | {"group_size": 256}, "int4g256"),
        (GPTQ | {"bits": None}, "gives no bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is marlin"),
        (GPTQ | {"is_marlin_format": True}, "format is marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is int16"),
        (GPTQ | {"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp weights"),
        (GPTQ | {"quant_method": "auto-round", "act_bits": 8}, "8-bit inputs"),
        (AWQ | {"version": "gemv"}, "version is gemv"),
        (tensors("marlin-24"), "format is marlin-24"),
        (tensors(type="float", group_size=16), "float4"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP4"}, "mxfp4 quantization is unsupported"),
    ],
)
def test_what_pack_would_refuse_is_skipped_by_name(scheme, reason):
    reading = read(quantized(scheme))
    assert reading.is_only_a_head
    assert [reason in skip.reason for skip in reading.skipped] == [True] * 4


def test_gpt_oss_has_mxfp4_experts_without_padding():
    reading, mxfp4 = read(GPT_OSS, tokens=(16,)), {"weight_format": "mxfp4"}
    assert {problem for problem in reading.problems if problem.weight_format} == {
        Problem.experts(64, 5760, 2880, 32, **mxfp4),
        Problem.experts(64, 2880, 2880, 32, **mxfp4),
        Problem.moe(16, 2880, 2880, 32, 4, activation="swiglu_oai", bias=True, **mxfp4),
    }
    assert "cover 100% " in reading.models[0].describe(reading.problems)


def test_a_rank_whose_k_the_groups_do_not_divide_is_skipped():
    reading = read(GPT_OSS, tp=4)
    assert [skip.place for skip in reading.skipped] == ["down", "moe"]
    assert all("720, which mxfp4's groups of 32" in skip.reason for skip in reading.skipped)


@pytest.mark.parametrize(
    ("model", "options", "layers", "head"),
    [
        (quantized(AWQ), {"dtype": "bf16"}, ("bf16", None), ("bf16", None)),
        (
            quantized(AWQ),
            {"dtype": "bf16", "weight_format": "uint4g128"},
            ("bf16", "uint4g128"),
            ("bf16", None),
        ),
        (quantized(AWQ), {"dtype": "e4m3"}, ("e4m3", None), ("e4m3", None)),
        (quantized(AWQ), {"weight_format": "none"}, ("f16", None), ("f16", None)),
        (DENSE, {"weight_format": "mxfp4"}, ("f16", "mxfp4"), ("f16", None)),
        (
            quantized(GPTQ | {"desc_act": True}),
            {"weight_format": "int4g32"},
            ("f16", "int4g32"),
            ("f16", None),
        ),
    ],
)
def test_options_replace_the_type_and_the_format_apart(model, options, layers, head):
    assert formats(read(model, **options)) == ({layers}, {head})


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}, "int4g32"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "zero_point": True}, "uint4g64"),
    ],
)
def test_a_quantizers_own_file_is_read_beside_the_configuration(tmp_path, name, content, format):
    save(tmp_path / "config.json", DENSE)
    save(tmp_path / name, content)
    assert formats(read_problems([tmp_path]))[0] == {("f16", format)}


def test_a_list_has_a_column_for_it():
    rows = ["1,8,64,bf16,INT4G32,", "2,8,64,f16,,mxfp4", "3,8,64,,uint4g64,", "4,8,64,f16,none,"]
    rows += ["5,8,64,f16,nf4,", "6,8,64,f16,int4g128,", "7,8,64,f32,mxfp4,"]
    rows += ["8,8,64,f16,int4g32,mxfp4"]
    reading = read("\n".join(["m,n,k,dtype,Weight Format,weight_dtype", *rows]))
    found = [(problem.dtype, problem.weight_format) for problem in reading.problems]
    assert found == [("bf16", "int4g32"), ("f16", "mxfp4"), ("bf16", "uint4g64"), ("f16", None)]
    causes = ["(nf4)", "do not divide", "use one of bf16, f16", "the type mxfp4"]
    assert all(cause in skip.reason for cause, skip in zip(causes, reading.skipped, strict=True))


def test_an_unknown_format_is_refused():
    with pytest.raises(TiletuneError, match=r"unknown weight_format 'awq'; use one of int4g32"):
        Choices(overrides={"weight_format": "awq"})


def test_what_shapes_prints_is_read_back(tune, tmp_path):
    save(tmp_path / "model", GPT_OSS)
    printed = tune("shapes", "model", "--json").stdout
    assert {json.loads(line).get("weight_format") for line in printed.splitlines()} == {
        None,
        "mxfp4",
    }
    assert read(printed).problems == read(GPT_OSS).problems
    assert "mxfp4" not in tune("shapes", "model", "--weight-format", "none").stdout


@pytest.mark.parametrize("command", ["run", "space"])
def test_the_option_reaches_a_problem_given_by_its_shape(tune, command):
    done = tune(command, "--problem", "gemm", "--shape", "8x8x96", "--weight-format", "int4g64")
    assert done.returncode == 2
    assert "k is 96, which int4g64's groups of 64 do not divide" in done.stderr
