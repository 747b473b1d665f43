"""Which tensors reach a kernel, with kernels that run on the CPU."""

import pytest

torch = pytest.importorskip("torch")

from cpu_bundle import cpu_table, launches  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.nn import Parameter  # noqa: E402
from torch.nn.functional import linear  # noqa: E402


class Tagged(Parameter):
    output_dim = 0


class PassingOn(Parameter):
    """Overrides `__torch_function__` to no effect, as the weights of vLLM do."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


class Sharded(PassingOn, Tagged):
    pass


class Doubling(PassingOn):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is linear else result


class Quantized(Parameter):
    """Stands for the subclasses whose operators are their own, as distributed ones' are."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError("its own operator ran")


class Marked(torch.Tensor):
    """Results keep this type, which a kernel's output would lose."""


@pytest.fixture
def table(monkeypatch):
    return cpu_table(monkeypatch)


@pytest.mark.parametrize("cls", [Tagged, PassingOn, Sharded])
def test_subclasses_of_parameter_are_served(table, cls):
    x, weights, bias = torch.randn(6, 8), torch.randn(2, 4, 8), torch.randn(4)
    offsets = torch.tensor([2, 6], dtype=torch.int32)
    found = table.linear(x, cls(weights[0], False), cls(bias, False))
    torch.testing.assert_close(found, linear(x, weights[0], bias))
    found = table.grouped_mm(x, cls(weights.mT, False), offsets)
    torch.testing.assert_close(found, torch.cat([x[:2] @ weights[0].T, x[2:] @ weights[1].T]))
    assert len(launches(table)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Tagged, PassingOn])
def test_subclasses_of_parameter_are_served_when_compiled(table, cls):
    x, weight = torch.randn(6, 8), cls(torch.randn(4, 8), False)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: table.linear(x, weight), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), linear(x, weight))
    assert len(launches(table)) == 1


def test_subclasses_that_change_behaviour_are_not(table):
    x, weight = torch.randn(6, 8), torch.randn(4, 8)
    assert table.linear(x, Doubling(weight, False)).equal(2 * linear(x, weight))
    assert type(table.linear(x, weight.as_subclass(Marked))) is Marked
    mode = torch._subclasses.FakeTensorMode()
    assert table.linear(mode.from_tensor(x), mode.from_tensor(weight)).shape == (6, 4)
    assert table.stats()["unsuitable"] == 3 and not launches(table)


def test_a_parameter_with_operators_of_its_own_is_not(table):
    weight = torch.Tensor._make_subclass(Quantized, torch.randn(4, 8))
    with pytest.raises(LookupError, match="its own operator ran"):
        table.linear(torch.randn(6, 8), weight)
    assert not launches(table)


def test_tangents_and_vmap_stay_with_pytorch(table):
    (x, tangent), weight = torch.randn(2, 3, 6, 8), torch.randn(4, 8)

    def layer(x):
        return table.linear(x, weight)

    torch.testing.assert_close(torch.vmap(layer)(x), linear(x, weight))
    torch.testing.assert_close(torch.func.jvp(layer, (x,), (tangent,))[1], linear(tangent, weight))
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
    torch.testing.assert_close(found, linear(tangent, weight))
    assert table.stats()["unsuitable"] == 3 and not launches(table)
