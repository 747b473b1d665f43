"""`table.swap` with a bundle that has whole expert layers."""

import warnings

import pytest

from tiletune import Problem

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from cpu_bundle import launches  # noqa: E402
from cpu_layers import layer_table  # noqa: E402
from layer_samples import assert_near  # noqa: E402
from tiny_models import tiny_model  # noqa: E402

PRODUCTS = [Problem.experts(20, n, k, 4, dtype="f16") for n, k in ((80, 64), (64, 40))]


def layer(activation="silu"):
    return Problem.moe(10, 64, 40, 4, 2, dtype="f16", activation=activation)


@torch.no_grad()
def swapped(table, model):
    """The problems that the model runs after a swap, which must keep its results."""
    tokens = torch.arange(3, 13).view(2, 5)
    stock = model(tokens).logits
    with warnings.catch_warnings(action="error"):
        table.swap(model)
    assert_near(model(tokens).logits, stock, 4e-3)
    return set(launches(table))


@pytest.mark.parametrize(
    ("named", "ours"), [("silu", "silu"), ("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh")]
)
def test_a_tuned_layer_runs_whole(monkeypatch, named, ours):
    table = layer_table(monkeypatch, [layer(ours), *PRODUCTS])
    assert swapped(table, tiny_model("qwen3_moe", torch.float16, hidden_act=named)) == {layer(ours)}


@pytest.mark.parametrize("named", ["gelu", "relu"])
def test_another_activation_runs_as_two_products(monkeypatch, named):
    table = layer_table(monkeypatch, [layer(), layer("gelu_tanh"), *PRODUCTS])
    assert swapped(table, tiny_model("qwen3_moe", torch.float16, hidden_act=named)) == {*PRODUCTS}


def test_a_layer_whose_forward_does_more_is_left_alone(monkeypatch):
    model = tiny_model("qwen3_moe", torch.float16)
    experts = model.model.layers[0].mlp.experts

    class Doubled(type(experts)):
        def forward(self, x, ids, shares):
            return 2 * super().forward(x, ids, shares)

    experts.__class__ = Doubled
    with pytest.warns(UserWarning, match="computes something else"):
        assert layer_table(monkeypatch, [layer()]).swap(model) == ["model.layers.1.mlp.experts"]
