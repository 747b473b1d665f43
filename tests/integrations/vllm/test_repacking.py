"""Reading 4-bit codes out of an unknown order, and layers that are then taken whole."""

import logging

import pytest

from tiletune import Problem

torch = pytest.importorskip("torch")

from cpu_plugin import use_cpu_bundle  # noqa: E402
from packed_samples import codes_in, plain_weights, values_of  # noqa: E402
from plugin_engine import Engine, K, inputs  # noqa: E402

import tiletune  # noqa: E402
from tiletune.integrations.vllm import permutations  # noqa: E402
from tiletune.integrations.vllm.permutations import (  # noqa: E402
    BAND,
    CodeOrder,
    find_places,
    pack_nibbles,
)
from tiletune.integrations.vllm.repacked_site import Matrix, RepackedSite  # noqa: E402
from tiletune.integrations.vllm.site import Unsupported  # noqa: E402
from tiletune.integrations.vllm.startup import Findings, start  # noqa: E402
from tiletune.serving.pytorch import operators  # noqa: E402
from tiletune.serving.pytorch.packed.codes import nibbles  # noqa: E402

CPU, N, FORMAT = torch.device("cpu"), 24, "int4g32"


@pytest.mark.parametrize("step_bytes", [1, 2000, 6000, 1 << 20])
def test_codes_are_read_exactly_from_any_order_of_a_band(monkeypatch, step_bytes):
    monkeypatch.setattr(permutations, "_STEP_BYTES", step_bytes)
    order = torch.randperm(N * BAND)

    def repack(words):
        bands = nibbles(words.t()).view(N, -1, BAND).transpose(0, 1).flatten(1)
        return pack_nibbles(bands[:, order])

    codes = torch.randint(16, (5, N, 3 * BAND), dtype=torch.uint8)
    stored = torch.stack([repack(pack_nibbles(matrix).t()) for matrix in codes])
    assert torch.equal(codes_in(CodeOrder(repack, N, CPU).words(stored, 5)), codes)


@pytest.mark.parametrize("change", [lambda row: row ^ 8, lambda row: row.repeat(2)])
def test_a_function_that_does_more_than_move_codes_is_refused(change):
    with pytest.raises(Unsupported):
        find_places(change, (40,), CPU)


class Layer:
    """Keeps its codes in the order of k."""

    def __init__(self):
        codes, self.scales, _ = plain_weights((N, K), FORMAT)
        self.words, self.values = pack_nibbles(codes), values_of(codes, self.scales, None, FORMAT)

    def product(self, x):
        return x @ values_of(nibbles(self.words), self.scales, None, FORMAT).to(x.dtype).t()


class LayerSite(RepackedSite):
    stock_kernel, row_operands = "plain", 1
    problem = Problem.gemm(1, N, K, weight_format=FORMAT)

    def __init__(self, layer):
        super().__init__("up", layer, "product")
        self.stored = [Matrix(layer.words, layer.scales, None, None)]

    def read(self):
        words, scales, *_ = self.stored[0]
        return [Matrix(*tiletune.pack(nibbles(words), scales, format=FORMAT).arrays(), None)]

    def redirected(self, x):
        return self.router.run_tuned(self, (x,)) if self.router.takes(len(x)) else self.original(x)

    def sample(self, tokens, generator):
        return (inputs(tokens),)

    def stock(self, operands):
        return self.original(*operands)

    def tuned(self, dispatcher, operands):
        return operators.call(dispatcher, "packed_linear", (*operands, *self.packed[0]), (FORMAT,))


class RepackingEngine(Engine):
    refuses_transfers = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.layer = Layer()

    def find_sites(self):
        return [LayerSite(self.layer)], {}

    def refuse_weight_transfers(self):
        self.refuses_transfers = True

    def step(self, tokens):
        x = inputs(tokens)
        expected = (x.double() @ self.layer.values.t()).to(x.dtype)
        torch.testing.assert_close(self.layer.product(x), expected, atol=0.03, rtol=0.02)


def without_sizes(library, sizes):
    plan = library.plan
    library.plan = lambda problem, device: None if problem.m in sizes else plan(problem)


def test_weights_are_rewritten_where_they_lie(monkeypatch, tmp_path):
    library, engine = use_cpu_bundle(monkeypatch), RepackingEngine(tmp_path)
    addresses = [engine.layer.words.data_ptr(), engine.layer.scales.data_ptr()]
    (router,) = start(engine, tmp_path, None)
    assert [each.data_ptr() for each in router.sites[0].packed[0][:2]] == addresses
    assert engine.layer.words.numel() == 0 and engine.refuses_transfers and engine.is_released
    engine.step(7)
    assert library.launched[-1].m == 7


def test_a_size_without_a_kernel_is_made_of_sizes_with_one(monkeypatch, tmp_path):
    library, engine = use_cpu_bundle(monkeypatch), RepackingEngine(tmp_path)
    without_sizes(library, {50, *range(101, 300)})
    start(engine, tmp_path, None)
    library.launched.clear()
    for tokens in (50, 0, 250):
        engine.step(tokens)
    assert [problem.m for problem in library.launched] == [32, 18, 100, 100, 32, 18]


def test_a_bundle_that_lacks_a_timed_size_is_not_even_tried(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO, "vllm.tiletune")
    library, engine = use_cpu_bundle(monkeypatch), RepackingEngine(tmp_path)
    without_sizes(library, {100})
    start(engine, tmp_path, None)
    engine.step(8)
    assert library.launched == [] and "has none for m = 100" in caplog.text


def test_any_rank_can_decline(monkeypatch, tmp_path):
    use_cpu_bundle(monkeypatch)
    engine = RepackingEngine(tmp_path, [Findings(bundle_digest="a", declined={"up": "it lost"})])
    (router,) = start(engine, tmp_path, None)
    assert router.declined == "it lost" and "product" not in vars(engine.layer)
    engine.step(8)
