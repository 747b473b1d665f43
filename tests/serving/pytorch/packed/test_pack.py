"""`pack` and `widen`, on plain codes and on what each checkpoint's own library stored."""

import lzma
from dataclasses import replace
from functools import cache
from io import BytesIO
from pathlib import Path

import pytest

import tiletune
from tiletune import TiletuneError
from tiletune.space.weight_formats import PACKED_LAYOUT, WEIGHT_FORMATS

torch = pytest.importorskip("torch")

from packed_samples import codes_in, plain_weights, values_of  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from tiletune.serving.pytorch.packed import codes  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@cache
def stored():
    """tests/fixtures/checkpoints/make.py made them."""
    path = Path(__file__).parents[3] / "fixtures/checkpoints/samples.pt.xz"
    return torch.load(BytesIO(lzma.decompress(path.read_bytes())))


def sample(name, change=lambda tensor: tensor):
    """The arguments of `pack`, and the library's own weights."""
    given = (stored()["samples"] | stored()["refused"])[name]
    arguments = {key: change(x) if torch.is_tensor(x) else x for key, x in given.items()}
    return arguments, arguments.pop("weights", None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stack", [(), (1,), (3,)])
@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_plain_codes_get_the_described_layout(format, stack, device):
    plain = plain_weights((*stack, 13, 384), format, torch.float16, device)
    packed = tiletune.pack(*plain, format=format)
    assert (packed.shape, packed.format, packed.layout) == (plain[0].shape, format, PACKED_LAYOUT)
    assert codes_in(packed.words, packed.format).equal(plain[0])
    for found, given in zip((packed.scales, packed.zeros), plain[1:], strict=True):
        assert found is given is None or (found.is_contiguous() and found.equal(given.mT))
    assert tiletune.widen(packed, torch.float64).equal(values_of(*plain, format))
    assert tiletune.widen(packed).dtype == (torch.bfloat16 if format == "mxfp4" else torch.float16)
    assert tiletune.widen(packed.to("cpu")).equal(tiletune.widen(packed).cpu())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", stored()["samples"])
def test_a_checkpoint_widens_to_exactly_what_its_library_makes_of_it(monkeypatch, name, device):
    arguments, weights = sample(name, lambda tensor: tensor.to(device))
    assert tiletune.widen(tiletune.pack(**arguments)).equal(weights)
    monkeypatch.setattr(codes, "_SLAB_CODES", 1)  # 8 rows at a time
    assert tiletune.widen(tiletune.pack(**arguments)).equal(weights)


@pytest.mark.parametrize("name", [name for name in stored()["samples"] if "gpt-oss" not in name])
def test_a_stack_of_a_checkpoints_experts_is_packed_as_each_alone(name):
    one, weights = sample(name)
    other = one | {key: one[key].flip(0) for key in ("codes", "scales")}
    both = {k: torch.stack([x, other[k]]) if torch.is_tensor(x) else x for k, x in one.items()}
    first, second = tiletune.widen(tiletune.pack(**both))
    assert first.equal(weights)
    assert second.equal(tiletune.widen(tiletune.pack(**other)))


def test_one_ranks_half_of_a_gptq_matrix_is_packed():
    arguments, weights = sample("AutoGPTQ")
    halves = {key: x.chunk(2)[1] if torch.is_tensor(x) else x for key, x in arguments.items()}
    assert tiletune.widen(tiletune.pack(**halves)).equal(weights.chunk(2, 1)[1])


def test_the_result_shares_no_memory_with_the_checkpoint():
    arguments, weights = sample("AutoAWQ", torch.clone)
    packed = tiletune.pack(**arguments | {"scales": torch.nn.Parameter(arguments["scales"])})
    for name in ("codes", "scales", "zeros"):
        arguments[name].zero_()
    assert tiletune.widen(packed).equal(weights)
    assert not packed.scales.requires_grad


def test_exponents_may_be_e8m0_and_255_is_nan():
    ones = torch.full((1, 96), 2, dtype=torch.uint8)
    exponents = torch.tensor([[0, 254, 255]], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    least, most, nan = tiletune.widen(tiletune.pack(ones, exponents, format="mxfp4"))[0, ::32]
    assert (least.item(), most.item(), nan.isnan()) == (2.0**-127, 2.0**127, True)


@pytest.mark.parametrize("name", ["AutoGPTQ symmetric", "AutoAWQ"])
def test_no_step_takes_more_memory_than_a_slab(monkeypatch, name):
    sizes = []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            if torch.is_tensor(result) and not operator.is_view and "copy_" not in str(operator):
                sizes.append(result.nbytes)
            return result

    arguments, _ = sample(name, lambda tensor: tensor.repeat(1, 64) if tensor.ndim > 1 else tensor)
    monkeypatch.setattr(codes, "_SLAB_CODES", 1 << 14)
    with Allocations():
        packed = tiletune.pack(**arguments)
    assert [size for size in sizes if size > 1 << 14] == [packed.words.nbytes]


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("desc_act", {}, r"Activation order \(desc_act"),
        ("zero of 0 in v1", {}, "stored as 15"),
        ("AutoGPTQ", {"g_idx": None}, "only g_idx tells"),
        ("AutoGPTQ", {"g_idx": torch.arange(8)}, r"g_idx is \[8\]"),
        ("AutoGPTQ", {"format": "int4g32"}, "use uint4g32"),
        ("AutoGPTQ", {"format": "uint4g64"}, "group size"),
        ("AutoGPTQ", {"checkpoint": "awq"}, "scales is|do not divide"),
        ("AutoGPTQ", {"checkpoint": None}, "checkpoint="),
        ("AutoGPTQ", {"checkpoint": "marlin"}, "unknown checkpoint"),
        ("AutoGPTQ symmetric", {"checkpoint": "gptq_v2"}, "gptq or gptq_v2"),
        ("GPTQModel v2 symmetric", {"checkpoint": "gptq"}, "gptq or gptq_v2"),
        ("AutoAWQ", {"format": "mxfp4"}, "holds integers"),
        ("compressed-tensors", {"g_idx": torch.arange(256) % 4}, "actorder 'group'"),
        ("compressed-tensors", {"zeros": torch.zeros(20, 4, dtype=torch.int8)}, r"\[n/8, k/group"),
        ("gpt-oss in Transformers", {"format": "int4g32"}, "holds mxfp4"),
        ("gpt-oss in Transformers", {"codes": torch.zeros(2, 2, 1440).byte()}, "k/32, 16"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(name, change, complaint):
    with pytest.raises(TiletuneError, match=complaint):
        tiletune.pack(**sample(name)[0] | change)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda c: {"codes": c["codes"].char()}, "add 8 to signed"),
        (lambda c: {"codes": c["codes"] | 16}, "codes holds 31"),
        (lambda c: {"codes": c["codes"][:0]}, r"codes is \[0, 128\]"),
        (lambda c: {"codes": c["codes"][None, None]}, "or a stack"),
        (lambda c: {"codes": c["codes"].tolist()}, "codes is a list"),
        (lambda c: {"codes": c["codes"].to("meta")}, "not loaded"),
        (lambda c: {"codes": c["codes"][:, :96]}, "k is 96, which uint4g64's groups"),
        (lambda c: {"scales": c["scales"].mT}, r"need \[8, 2\]"),
        (lambda c: {"scales": c["scales"].float()}, "bf16 or f16"),
        (lambda c: {"scales": None}, "scales is missing"),
        (lambda c: {"zeros": None}, "use int4g64"),
        (lambda c: {"zeros": c["zeros"] + 16}, "zeros holds"),
        (lambda c: {"zeros": c["zeros"].half()}, "torch.uint8"),
        (lambda c: {"format": "int4"}, "unknown format 'int4'"),
        (lambda c: {"format": "mxfp4", "scales": torch.ones(8, 4)}, "exponents"),
        (lambda c: {"format": "mxfp4", "scales": torch.ones(8, 4).byte()}, "no zero points"),
    ],
)
def test_plain_codes_are_never_guessed_at(change, complaint):
    torch.manual_seed(0)
    call = dict(zip(("codes", "scales", "zeros"), plain_weights((8, 128), "uint4g64"), strict=True))
    with pytest.raises(TiletuneError, match=complaint):
        tiletune.pack(**call | {"format": "uint4g64"} | change(call))


def test_only_what_pack_made_in_this_layout_is_widened():
    packed = tiletune.pack(**sample("AutoAWQ")[0])
    for weights, complaint in (
        (packed.words, "what tiletune.pack returned"),
        (replace(packed, layout=PACKED_LAYOUT + 1), "pack them again"),
        (replace(packed, zeros=None), "are no packed uint4g128 weights"),
        (replace(packed, format="uint4g32"), "are no packed uint4g32 weights"),
    ):
        with pytest.raises(TiletuneError, match=complaint):
            tiletune.widen(weights)
