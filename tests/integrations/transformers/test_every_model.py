"""The swap leaves the outputs unchanged, for every causal language model of Transformers."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from cpu_bundle import cpu_table, launches  # noqa: E402
from tiny_models import CAUSAL_MODELS, tiny_model  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NOT_BUILT = {
    "gemma3n": "it needs timm; gemma3n_text is its language model",
    "gemma4_assistant": "it runs only on another model's hidden states",
    "gemma4_unified_assistant": "it runs only on another model's hidden states",
}
# Their own forward does more than the product.
LEFT_ALONE = {
    *("DeepseekV4GroupedLinear", "DoryLMHead", "Llama4Router", "PhimoeTopKRouter"),
    "ErgoExperts",
    "LongcatFlashExperts",  # in the releases where it holds the identity experts too
}


def prefill_and_decode(model):
    tokens = torch.arange(3, 19).view(2, 8)
    if codebooks := getattr(model.config, "num_codebooks", 0):
        tokens = tokens.repeat(codebooks, 1)
    return [
        model(input_ids=each, use_cache=False).logits for each in (tokens, tokens[:, :1].clone())
    ]


def is_product(module):
    stacked = isinstance(getattr(module, "down_proj", None), torch.nn.Parameter)
    routed = stacked and (hasattr(module, "gate_up_proj") or hasattr(module, "has_gate"))
    return routed or isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


@pytest.mark.parametrize("kind", CAUSAL_MODELS)
@torch.no_grad()
def test_the_outputs_are_unchanged(kind, monkeypatch):
    if kind in NOT_BUILT:
        pytest.skip(NOT_BUILT[kind])
    try:
        model = tiny_model(kind)
        stock = prefill_and_decode(model)
    except Exception as error:  # a release may add a model that tiny_models.py cannot shrink
        pytest.skip(f"cannot be built tiny: {error!r}")
    table = cpu_table(monkeypatch)
    taken = table.swap(model)

    for found, expected in zip(prefill_and_decode(model), stock, strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm()
    assert table.stats() == {"tiletune": len(launches(table))} | dict.fromkeys(
        ("vendor", "untuned", "unsuitable"), 0
    )
    assert launches(table)
    missed = {name: m for name, m in model.named_modules() if is_product(m) and name not in taken}
    assert missed.keys() == taken.left_alone.keys()
    assert {type(module).__name__ for module in missed.values()} <= LEFT_ALONE


def test_nearly_every_model_can_be_built_tiny():
    """Otherwise a fault in the builder would turn the test above into skips."""
    built = 0
    for kind in CAUSAL_MODELS[::8]:
        try:
            prefill_and_decode(tiny_model(kind))
        except Exception:
            continue
        built += 1
    assert built >= 0.9 * len(CAUSAL_MODELS[::8])
