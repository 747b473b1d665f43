"""Models as Transformers builds them, and the built-in reader held against that."""

import json
import random
from importlib.util import find_spec

import pytest
from input_samples import read, save

from tiletune import TiletuneError
from tiletune.inputs.model.architectures import KNOWN, MISLEADING
from tiletune.inputs.model.linear import Sharding
from tiletune.inputs.reading import read_problems

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("transformers"), reason="needs Transformers"),
]


@pytest.fixture(scope="module")
def sweep():
    import model_configs

    return model_configs


def small(sweep, model_type):
    """The type's default configuration with four layers, and sizes that no default has."""
    config = sweep.transformers.AutoConfig.for_model(model_type).to_dict()
    text = config.get("text_config", config)
    for name, value in list(text.items()):
        if name in ("num_hidden_layers", "n_layer"):
            text[name] = 4
        elif name in ("layer_types", "moe_layers", "no_rope_layers"):
            del text[name]
        elif name in ("num_attention_heads", "n_head"):
            text[name] = 64
        elif name in ("hidden_size", "n_embd"):
            text[name] = 64 * 48
        elif "intermediate_size" in name and value:
            text[name] = value + 64
        elif name == "num_key_value_heads" and model_type.startswith("deepseek"):
            text[name] = 64
    return json.loads(json.dumps(config)), text is not config


@pytest.mark.parametrize("model_type", KNOWN)
def test_a_known_architecture_is_read_as_transformers_builds_it(sweep, model_type):
    config, nested = small(sweep, model_type)
    text = config["text_config"] if nested else config
    flipped = {name: not x for name, x in text.items() if "bias" in name and isinstance(x, bool)}
    required = ("type", "hidden_size", "n_embd", "layer", "attention_heads", "n_head", "vocab")
    required += ("per_tok", "qk_", "v_head")
    bare = {
        name: value
        for name, value in text.items()
        if any(word in name for word in required) or name == "intermediate_size"
    }
    exempt = {"quant_method": "fp8", "ignored_layers": ["1.mlp", "re:.*2.*(o_proj|dense|c_attn)"]}
    compared = 0
    for variant, tp in (
        (text | {"quantization_config": exempt}, 1),
        (text | flipped, 16),
        (bare, 1),
    ):
        variant = config | {"text_config": variant} if nested else variant
        options = {"sharding": Sharding(tp)}
        built_in = sweep.read(variant, sweep.without_transformers, **options)
        if built_in is None:
            continue
        full = sweep.read(variant, sweep.only_transformers, **options)
        compared += 1
        if built_in.skipped:
            assert all("layers" in skip.place for skip in built_in.skipped)
            assert set(built_in.problems) <= set(full.problems)
        else:
            assert sweep.products(built_in) == sweep.products(full)
    assert compared >= 2


def test_no_model_of_a_sample_is_read_wrongly(sweep):
    misleading = [name for name in sweep.MODEL_TYPES if name.removesuffix("_text") in MISLEADING]
    chosen = random.Random(0).sample(sweep.MODEL_TYPES, 20) + misleading
    outcomes = {name: pair for name in chosen if (pair := sweep.judge(name))}
    assert {name: pair for name, pair in outcomes.items() if "wrong" in pair} == {}
    assert sum(full == "whole" for full, _ in outcomes.values()) >= 0.85 * len(outcomes) > 0


HYBRID = {
    "model_type": "falcon_h1",
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 640,
    "mamba_d_ssm": 128,
    "mamba_n_heads": 16,
    "mamba_d_head": 8,
    "mamba_n_groups": 1,
    "mamba_d_state": 24,
    "time_step_limit": [0.0, {"__float__": "Infinity"}],
}


def test_a_state_space_layer_is_divided_with_its_one_group_copied():
    found = {p.name: (p.n, p.k) for p in read(HYBRID, tp=4).problems}
    assert found["mamba.in_proj"] == ((2 * 128 + 16) // 4 + 2 * 24, 256)
    assert found["mamba.out_proj"] == (256, 128 // 4)
    assert found["qkv"] == (3 * 64, 256)


def test_a_size_that_transformers_ignores_is_named():
    assert [skip.place for skip in read(HYBRID | {"side_ffn_size": 77}).skipped] == [
        "side_ffn_size"
    ]


def test_a_model_without_a_type_is_built_as_the_class_that_it_names():
    named = HYBRID | {"model_type": None, "architectures": ["FalconH1ForCausalLM"]}
    assert read(named).problems == read(HYBRID).problems


def test_no_code_of_the_models_folder_runs(tmp_path, monkeypatch):
    save(tmp_path / "custom.py", "open('ran', 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "config.json", HYBRID | {"auto_map": classes})
    assert read_problems([tmp_path]).problems == read(HYBRID).problems
    save(tmp_path / "config.json", HYBRID | {"auto_map": classes, "model_type": "custom"})
    with pytest.raises(TiletuneError, match=r"mamba_d_ssm.* does not know custom"):
        read_problems([tmp_path])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (HYBRID | {"mamba_n_heads": 7}, "cannot build it"),
        (HYBRID | {"num_hidden_layers": 10**9}, "more than 2,048 layers"),
        ({"model_type": "t5"}, "an encoder-decoder model is not read"),
    ],
    ids=range(3),
)
def test_what_transformers_cannot_build_is_refused(config, complaint):
    with pytest.raises(TiletuneError, match=complaint):
        read(config)
