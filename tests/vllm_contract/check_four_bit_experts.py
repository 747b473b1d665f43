"""4-bit expert layers, loaded and repacked by real vLLM."""

from dataclasses import replace

import pytest
from cpu_engine import LLAMA, MOE, STEPS, Setup, assert_same_logits, recorded, run
from cpu_four_bit import install, install_triton
from four_bit_models import write_checkpoint, write_gpt_oss
from vllm import __version__ as release

GPT_OSS = LLAMA | {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}
# Like gpt-oss's 2,880, these sizes are odd multiples of 64.
GPT_OSS |= {"hidden_size": 320, "intermediate_size": 192, "sliding_window": 64}
GPT_OSS |= {"num_local_experts": 4, "num_experts_per_tok": 2}
ONLY_OLDER = pytest.mark.skipif(release != "0.26.0", reason="it is served only in 0.26")


def integer_setup(folder, kind, format, **settings):
    config = write_checkpoint(folder, MOE, kind, format, **settings)
    return Setup(config, prepare=install, load_format="safetensors", moe_backend="marlin")


def expert_calls(outcome):
    return [problem for problem in outcome.launched if problem.kind == "moe"]


def record_and_serve(folder, setup):
    """Returns what the first rank does with a bundle, and the expert problems that it recorded."""
    stock, *_ = run(folder, replace(setup, record=folder / "seen"))
    problems = recorded(folder / "seen")
    served, *_ = run(folder, replace(setup, bundle="bundle", problems=problems))
    assert "takes 9 of 9" in served.text and len(expert_calls(served)) == 2 * len(STEPS), (
        served.text
    )
    assert_same_logits(served, stock, typical=0.03)
    assert served.workspace_bytes == stock.workspace_bytes
    return served, {(p.weight_format, p.groups, p.n, p.k) for p in problems if p.kind == "moe"}


@pytest.mark.parametrize(
    ("kind", "format"),
    [("gptq", "int4g128"), ("awq", "uint4g64"), ("compressed-tensors", "int4g32")],
)
def test_integer_experts_are_recorded_and_served(tmp_path, kind, format):
    _, layers = record_and_serve(tmp_path, integer_setup(tmp_path, kind, format))
    assert layers == {(format, 8, 256, 256)}


@pytest.mark.parametrize("experts", [8, 4], ids=["tensor parallel", "expert parallel"])
def test_ranks_serve_their_parts(tmp_path, experts):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": experts == 4}
    setup = replace(integer_setup(tmp_path, "gptq", "int4g64"), options=options)
    assert record_and_serve(tmp_path, setup)[1] == {("int4g64", experts, 1024 // experts, 256)}


@pytest.mark.parametrize(
    ("backend", "prepare", "sizes"),
    [
        ("marlin", install, (256, 512)),
        pytest.param("triton", install_triton, (192, 320), marks=ONLY_OLDER),
    ],
)
def test_gpt_oss_is_served_as_its_kernel_pads_it(tmp_path, backend, prepare, sizes):
    config = write_gpt_oss(tmp_path, GPT_OSS)
    setup = Setup(config, prepare=prepare, load_format="safetensors", moe_backend=backend)
    assert record_and_serve(tmp_path, setup)[1] == {("mxfp4", 4, *sizes)}


def test_experts_are_served_from_a_compiled_graph(tmp_path):
    setup = integer_setup(tmp_path, "gptq", "int4g128")
    (stock,) = run(tmp_path, setup)
    (served,) = run(tmp_path, replace(setup, bundle="bundle", compiled=True))
    assert served.graphs_compiled == 1 and len(expert_calls(served)) == 2 * len(STEPS)
    assert_same_logits(served, stock)


@ONLY_OLDER
def test_experts_in_activation_order_are_left_alone(tmp_path):
    setup = integer_setup(tmp_path, "gptq", "int4g128", desc_act=True)
    (served,) = run(tmp_path, replace(setup, bundle="bundle"))
    assert "takes 3 of 9" in served.text and served.weights_kept
    assert "routed_experts (6): left to vLLM, because its weights are in activation" in served.text
