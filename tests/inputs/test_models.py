"""Models as the built-in reader sees them, with Transformers absent."""

import sys

import pytest
from input_samples import DENSE, LATENT, SPARSE, read, save

from tiletune import TiletuneError
from tiletune.inputs.model.size_keys import possible_sizes
from tiletune.inputs.reading import read_problems
from tiletune.space.problem import SCALES

NOVEL = DENSE | {"model_type": "novel"}


@pytest.fixture(autouse=True)
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def layers(config, *fields, **options):
    """By name: n, k and the weight, or the given fields."""
    problems = read(config, tokens=(10,), **options).problems
    assert len({p.name for p in problems}) == len(problems)
    return {p.name: tuple(getattr(p, f) for f in fields or ("n", "k", "weight")) for p in problems}


@pytest.mark.parametrize(
    ("name", "more", "absent"),
    [
        ("LlamaForSequenceClassification", {}, {"lm_head"}),
        ("LlamaModel", {}, {"lm_head"}),
        ("LlamaLMHeadModel", {}, set()),
        ("ChatGLMModel", {"auto_map": {"AutoModel": "modeling.ChatGLMModel"}}, set()),
    ],
)
def test_classifiers_and_embedding_models_have_no_output_head(name, more, absent):
    assert set(layers(DENSE)) - set(layers(DENSE | {"architectures": [name]} | more)) == absent


def test_a_dense_model():
    assert layers(DENSE) == {
        "qkv": (768, 512, 6),
        "o": (512, 512, 6),
        "gate_up": (2560, 512, 6),
        "down": (512, 1280, 6),
        "lm_head": (1001, 512, 1),
    }
    assert set(layers(DENSE, "kind", "m", "dtype", "layout").values()) == {
        ("gemm", 10, "f16", "rc")
    }
    assert {problem.m for problem in read(DENSE).problems} == {1, 16, 128, 1024}


def test_tensor_parallelism_copies_kv_heads_once_ranks_outnumber_them():
    assert layers(DENSE, "n", "k", tp=4) == {
        "qkv": ((2 + 1 + 1) * 64, 512),
        "o": (512, 128),
        "gate_up": (640, 512),
        "down": (512, 320),
        "lm_head": (251, 512),
    }


def test_latent_attention_with_dense_routed_and_shared_blocks():
    config = LATENT | {"quantization_config": None}
    assert layers(config, "m", "n", "k", "groups", "weight", tp=2, ep=2) == {
        "qkv_a": (10, 96 + 40, 512, None, 6),
        "q_b": (10, 4 * 24, 96, None, 6),
        "kv_b": (10, 4 * 36, 32, None, 6),
        "o": (10, 512, 4 * 20, None, 6),
        "dense_gate_up": (10, 1280, 512, None, 1),
        "dense_down": (10, 512, 640, None, 1),
        "gate_up": (20, 384, 512, 2, 5),
        "down": (20, 512, 192, 2, 5),
        "moe": (10, 192, 512, 2, 5),
        "shared_gate_up": (10, 384, 512, None, 5),
        "shared_down": (10, 512, 192, None, 5),
        "lm_head": (10, 501, 512, None, 1),
    }


def test_experts_are_divided_by_one_kind_of_parallelism_and_never_both():
    assert layers(SPARSE, "k", "groups", tp=2)["down"] == (96, 4)
    assert layers(SPARSE, "k", "groups", tp=2, ep=2)["down"] == (192, 2)


def test_weights_have_the_layout_in_which_transformers_stores_them():
    config = SPARSE | {"model_type": "gpt_oss"}
    assert layers(config, "layout")["down"] == ("rr",)
    assert layers(config, "layout")["o"] == ("rc",)
    assert layers(config, "layout", layout="rc")["down"] == ("rc",)
    assert layers(config, "layout", dtype="e4m3")["down"] == ("rc",)


@pytest.mark.parametrize(
    ("config", "name", "expected"),
    [
        (DENSE | {"head_dim": 32}, "qkv", (384, 512, 6)),
        (DENSE | {"head_dim": None, "num_key_value_heads": None}, "qkv", (1536, 512, 6)),
        (DENSE | {"multi_query": True}, "qkv", (640, 512, 6)),
        (DENSE | {"model_type": "gemma3_text"}, "o", (512, 2048, 6)),
        (DENSE | {"model_type": "qwen3_5", "full_attention_interval": 3}, "qkv", (5120, 512, 2)),
        ({"model_type": "gpt2", "n_embd": 64, "n_head": 4, "n_layer": 2}, "up", (256, 64, 2)),
        (LATENT | {"q_lora_rank": None}, "q", (192, 512, 6)),
        (DENSE | {"num_local_experts": 4, "experts_per_token": 1}, "down", (512, 1280, 6)),
        (SPARSE | {"decoder_sparse_step": 2, "mlp_only_layers": [1]}, "down", (512, 192, 2)),
        (SPARSE | {"moe_layer_freq": [0, 0, 1, 1, 1, 1]}, "dense_down", (512, 1280, 2)),
        (SPARSE | {"shared_expert_intermediate_size": 72}, "shared_down", (512, 72, 6)),
        (SPARSE | {"model_type": "llama4_text"}, "shared_down", (512, 192, 6)),
        (
            DENSE | {"model_type": "novel", "rope_theta": 10000, "eos_token_id": 2},
            "o",
            (512, 512, 6),
        ),
    ],
    ids=range(13),
)
def test_what_architectures_vary(config, name, expected):
    assert layers(config)[name] == expected


def test_biases():
    def biased(**changes):
        return {name for name, (bias,) in layers(DENSE | changes, "bias").items() if bias}

    assert biased() == set()
    assert biased(model_type="qwen2") == {"qkv"}
    assert biased(attention_bias=True, mlp_bias=True) == {"qkv", "o", "gate_up", "down"}


@pytest.mark.parametrize("key", ["text_config", "model", "decoder_settings"])
def test_a_nested_model_takes_the_outer_dtype_and_not_the_vision_tower(key):
    vision, text = DENSE | {"hidden_size": 64}, DENSE | {"torch_dtype": None}
    nested = {"model_type": "vlm", "vision_config": vision, key: text, "dtype": "float16"}
    assert read(nested).problems == read(DENSE).problems


def tensors(weights, activations, number="float"):
    operands = {"weights": weights, "input_activations": activations}
    group = {k: v and {"type": number, "num_bits": 8, "strategy": v} for k, v in operands.items()}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("scheme", "scales"),
    [
        ({"quant_method": "fp8", "activation_scheme": "static"}, "tensor"),
        ({"quant_method": "fbgemm_fp8"}, "row"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "tensor"),
        (tensors("channel", "token"), "row"),
        (tensors("tensor", "tensor"), "tensor"),
    ],
)
def test_fp8_replaces_the_dtype_of_all_but_the_head(scheme, scales):
    found = layers(DENSE | {"quantization_config": scheme}, "dtype", "scales")
    assert found.pop("lm_head") == ("f16", None)
    assert set(found.values()) == {("e4m3", scales)}


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "block scales"),
        ({"quant_method": "awq", "bits": 3, "group_size": 128}, "(uint3g128)"),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32, "sym": True}, "(int8g32)"),
        ({"load_in_4bit": True}, "unnamed quantization"),
        (tensors("block", "group"), "block scales"),
        (tensors("channel", None), "weight-only"),
        (tensors("channel", "token", "int"), "int8"),
    ],
)
def test_other_quantization_is_skipped_until_dtype_replaces_it(scheme, reason):
    config = DENSE | {"quantization_config": scheme}
    reading = read(config)
    assert {problem.name for problem in reading.problems} == {"lm_head"}
    assert [skip.place for skip in reading.skipped] == ["qkv", "o", "gate_up", "down"]
    assert reason in reading.skipped[0].reason
    assert read(config, dtype="f16").problems == read(DENSE).problems


@pytest.mark.parametrize(
    ("exceptions", "unquantized"),
    [
        (["model.layers.*.self_attn", "model.layers.*.mlp.gate"], {"qkv": 6, "o": 6}),
        (["language_model.layers.1.mlp.experts.0.down_proj", "visual.blocks"], {"down": 1}),
        ([r"re:.*layers\.[0-2]\..*(o|down)_proj$", "re:.*mlp.gate$"], {"o": 3, "down": 3}),
    ],
)
def test_modules_that_were_left_unquantized_keep_the_dtype(exceptions, unquantized):
    scheme = {"quant_algo": "NVFP4", "modules_to_not_convert": exceptions}
    found = layers(SPARSE | {"quantization_config": scheme}, "weight")
    assert found == {name: (count,) for name, count in (unquantized | {"lm_head": 1}).items()}


FP8 = tensors("channel", "token")["config_groups"]["group_0"]
INT3 = {"weights": {"type": "int", "num_bits": 3, "group_size": 128}}


@pytest.mark.parametrize(
    ("scheme", "dtypes"),
    [
        (
            {
                "config_groups": {
                    "a": FP8 | {"targets": ["re:.*self_attn.*"]},
                    "b": INT3 | {"targets": ["Linear"]},
                }
            },
            {"qkv": "e4m3", "o": "e4m3"},
        ),
        (
            {
                "config_groups": {
                    "a": INT3 | {"targets": [r"re:.*block_sparse_moe\.experts\.\d+\."]}
                }
            },
            {"qkv": "f16", "o": "f16"},
        ),
        ({"store_dtype": "nvfp4", "quant_method": "fp8"}, {"qkv": "e4m3", "o": "e4m3"}),
        (
            {"quant_algo": "NVFP4", "ignore": ["re:.*(vision_tower|o_proj)", "mtp.layers.*"]},
            {"o": "f16"},
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.language_model.layers.*.self_attn.o_proj": {"quant_algo": "FP8"},
                    "*.experts": {"quant_algo": "NVFP4"},
                },
            },
            {"qkv": "f16", "o": "e4m3"},
        ),
        (
            {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn.*": {}}},
            {"qkv": "f16", "o": "f16"},
        ),
        (
            {"quant_method": "gptq", "bits": 4, "ignore": ["q_proj"]},
            {"q": "f16"},
        ),
    ],
    ids=range(7),
)
def test_each_module_has_the_format_that_the_checkpoint_gives_it(scheme, dtypes):
    config = SPARSE | {"quantization_config": scheme, "head_dim": 32}
    found = layers(config, "dtype")
    assert found == {name: (dtype,) for name, dtype in (dtypes | {"lm_head": "f16"}).items()}


def test_block_scaled_fp8_is_listed_if_a_problem_can_have_block_scales():
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    found = layers(DENSE | {"quantization_config": scheme}, "dtype", "scales")
    assert found.get("qkv") == (("e4m3", "block") if "block" in SCALES else None)


def test_the_covered_share_of_the_arithmetic():
    def described(config, **options):
        reading = read(config, **options)
        return reading.models[0].describe(reading.problems)

    assert "cover 100% " in described(SPARSE, tp=2, counts=[1, 2, 3, 4])
    experts, others = 6 * 2 * 3 * 192, 6 * (768 + 512) + 1001
    assert f"cover {1000 * experts // (experts + others) / 10}% " in described(
        SPARSE, kind="grouped"
    )
    assert "whose sizes are known" in described(DENSE | {"layer_types": ["mamba", "attention"]})


def test_a_size_that_a_known_architecture_does_not_have_is_named():
    reading = read(DENSE | {"expert_total": 8})
    assert [skip.place for skip in reading.skipped] == ["expert_total"]


def test_a_folder_gives_its_config_and_the_quantization_beside_it(tmp_path):
    save(tmp_path / "config.json", DENSE)
    save(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    assert read_problems([tmp_path]).problems[0].dtype == "e4m3"


def test_layers_of_unknown_size_are_listed():
    reading = read(DENSE | {"layer_types": ["mamba", "mamba", "attention"] * 2})
    assert [skip.place for skip in reading.skipped] == ["4 mamba layers"]


@pytest.mark.parametrize(
    ("config", "options", "complaint"),
    [
        (DENSE, {"tp": 3}, "--tp 3 does not divide the 8 attention heads; .* 1, 2, 4, 8"),
        (DENSE, {"tp": 0}, "--tp is 0"),
        (SPARSE, {"ep": 8}, "--ep 8 does not divide the 4 experts"),
        (DENSE | {"intermediate_size": None}, {}, "gives no intermediate_size"),
        (DENSE | {"hidden_size": "wide"}, {}, "hidden_size is 'wide'"),
        (DENSE | {"intermediate_size": [1, 2]}, {}, "differs by layer"),
        (DENSE | {"num_hidden_layers": 10**9}, {}, "more than 2,048 layers"),
        (
            NOVEL | {"wings": 8, "use_gate": True},
            {},
            r"sizes: wings, use_gate; .*\.\[transformers\]",
        ),
        (NOVEL | {"hidden_act": "gelu"}, {}, "may be a gate or none"),
        (DENSE | {"quantization_config": {"ignore": ["re:("]}}, {}, "cannot be matched"),
        (DENSE | {"is_encoder_decoder": True}, {}, "encoder-decoder"),
        (SPARSE | {"num_experts_per_tok": 5}, {}, "5 of 4 experts"),
        ({"text_config": {"model_type": "novel"}}, {}, "gives no hidden_size"),
    ],
    ids=range(13),
)
def test_a_model_that_cannot_be_read_is_refused(config, options, complaint):
    with pytest.raises(TiletuneError, match=complaint):
        read(config, **options)


@pytest.mark.parametrize(("name", "value"), [("use_gated_mlp", False), ("width_factor", 1.5)])
def test_a_gate_that_is_off_and_a_fractional_factor_may_be_sizes(name, value):
    assert possible_sizes({name: value, "mlp_bias": False, "rope_factor": 2.5}) == [name]
