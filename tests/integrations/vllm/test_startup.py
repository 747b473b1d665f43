"""Which calls come to the bundle, with kernels that run on the CPU and times that are given."""

import logging

import pytest
from made_up_runs import kept_bundle

from tiletune import Problem, TiletuneError
from tiletune.serving.library import MISALIGNED, Library

torch = pytest.importorskip("torch")

from cpu_plugin import FASTER, FASTER_IN_GRAPHS, SLOWER, use_cpu_bundle  # noqa: E402
from plugin_engine import Engine, K, Layer, inputs  # noqa: E402

from tiletune.integrations.vllm.startup import Findings, open_bundle, start  # noqa: E402

NARROW = Problem.gemm(1, 16, K)


@pytest.fixture
def engine(tmp_path, caplog):
    caplog.set_level(logging.INFO, "vllm.tiletune")
    return Engine(tmp_path)


def sizes_taken(engine, library, sizes):
    library.launched.clear()
    for tokens in sizes:
        engine.step(tokens)
    return sorted({problem.m for problem in library.launched})


def test_a_size_is_taken_only_between_sizes_that_were_timed_faster(engine, monkeypatch, tmp_path):
    library = use_cpu_bundle(monkeypatch, timing=lambda p: SLOWER if p.m == 24 else FASTER)
    start(engine, tmp_path, None)
    assert sizes_taken(engine, library, range(120)) == [*range(1, 17), *range(32, 101)]


def test_a_gain_within_the_noise_leaves_the_layer_untouched(engine, monkeypatch, tmp_path):
    barely = FASTER._replace(tuned_us=0.99 * FASTER.stock_us)
    use_cpu_bundle(monkeypatch, timing=lambda p: barely if p.n == 16 else FASTER)
    start(engine, tmp_path, None)
    assert engine.redirected() == ["wide"]


def test_a_gain_that_a_slower_launch_would_eat_is_taken_in_graphs(engine, monkeypatch, tmp_path):
    library = use_cpu_bundle(monkeypatch, timing=lambda p: FASTER_IN_GRAPHS if p.m < 8 else FASTER)
    start(engine, tmp_path, None)
    assert sizes_taken(engine, library, [1, 5, 8]) == [8]
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert sizes_taken(engine, library, [1, 5, 8]) == [1, 5, 8]


def test_a_size_without_a_kernel_never_reaches_pytorch(engine, monkeypatch, tmp_path, caplog):
    library = use_cpu_bundle(monkeypatch)
    plan = library.plan

    def with_gaps(problem, device):
        found = plan(problem)._replace(faster_vendor="cublasGemmEx" if problem.m == 1 else None)
        return None if problem.m in (3, 100) else found

    library.plan = with_gaps
    router, _ = start(engine, tmp_path, None)
    assert sizes_taken(engine, library, [1, 2, 3, 4, 64, 70, 100]) == [2, 4, 64]
    assert router.dispatcher.counts["untuned"] == router.dispatcher.counts["vendor"] == 0
    assert "at m = 2-64; tuned slower than cuBLAS at m = 1; untuned at m = 100" in caplog.text


def test_the_log_names_every_layer(engine, monkeypatch, tmp_path, caplog):
    use_cpu_bundle(monkeypatch, [NARROW], lambda p: FASTER if p.m <= 24 else SLOWER)
    start(engine, tmp_path, None)
    assert caplog.messages[0].startswith(f"tiletune: {tmp_path} takes 2 of 4 layers")
    assert caplog.messages[1:] == [
        "tiletune: blocks.*.up (2), n = 16, k = 32: taken at m = 1-24; "
        "timed no faster than vLLM at m = 32-100",
        "tiletune: wide (1), n = 48, k = 32: untuned at m = 1-100",
        "tiletune: odd (1): left to vLLM, because it is odd",
    ]


class Doubled(Layer):
    def product(self, x, weight):
        return 2 * x @ weight.t()


class OwnWeight(Layer):
    def product(self, x, weight):
        return x @ self.weight.t()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(Doubled, "differs from vLLM's at m = 16"), (OwnWeight, "reads more of the layer")],
)
def test_a_layer_that_computes_something_else_is_left(
    engine, monkeypatch, tmp_path, caplog, kind, reason
):
    use_cpu_bundle(monkeypatch)
    engine.layers |= {"blocks.0.up": kind(16), "blocks.1.up": kind(16)}
    start(engine, tmp_path, None)
    assert engine.redirected() == ["wide"] and reason in caplog.text


def test_a_kernel_that_refuses_the_weights_is_not_timed(engine, monkeypatch, tmp_path, caplog):
    library = use_cpu_bundle(monkeypatch)
    library.launch = lambda *arguments: MISALIGNED
    start(engine, tmp_path, None)
    assert engine.redirected() == library.timed == [] and "alignment" in caplog.text


def test_timings_are_kept_until_the_bundle_or_the_engine_changes(monkeypatch, tmp_path):
    def timed(digest="a", environment="a CPU"):
        library, engine = use_cpu_bundle(monkeypatch, [NARROW], digest=digest), Engine(tmp_path)
        engine.environment = environment
        start(engine, tmp_path, None)
        assert len(engine.redirected()) == 2
        return len(library.timed)

    everything = len(Engine.sizes)
    assert [timed(), timed(), timed("b"), timed("a", "newer")] == [everything, 0, *[everything] * 2]
    for damage in ("", "[]", '{"timings": {"1": {"tuned_us": null}}}'):
        for file in (tmp_path / "cache").iterdir():
            file.write_text(damage)
        assert timed() == everything


def test_a_cache_that_cannot_be_written_costs_one_warning(engine, monkeypatch, tmp_path, caplog):
    use_cpu_bundle(monkeypatch)
    engine.cache_folder.touch()
    start(engine, tmp_path, None)
    assert len(engine.redirected()) == 3 and caplog.text.count("set VLLM_CACHE_ROOT") == 1


def test_the_first_rank_decides_and_any_rank_can_refuse(monkeypatch, tmp_path):
    library = use_cpu_bundle(monkeypatch)
    key = start(Engine(tmp_path), tmp_path, None)[0].key
    first = Findings(None, "a", {key: {1: SLOWER, 2: FASTER}}, {"wide": "it differs"})
    engine = Engine(tmp_path, [first])
    start(engine, tmp_path, None)
    assert "wide" not in engine.redirected() and sizes_taken(engine, library, [1, 2, 4]) == [2]


@pytest.mark.parametrize(
    ("other", "words"),
    [(Findings(bundle_digest="b"), "different bundles"), (Findings("no disk", "a"), "no disk")],
)
def test_no_rank_serves_unless_all_can(monkeypatch, tmp_path, caplog, other, words):
    use_cpu_bundle(monkeypatch)
    engine = Engine(tmp_path, [other])
    assert start(engine, tmp_path, None) == engine.redirected() == []
    assert len(caplog.messages) == 1 and words in caplog.text


def _damage(bundle, monkeypatch):
    (bundle / "dispatch.txt").write_text("changed")
    return bundle


def _other_gpu(bundle, monkeypatch):
    def refuse(library):
        raise TiletuneError("it holds code for sm90")

    monkeypatch.setattr(Library, "check_architecture", refuse)
    return bundle


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda bundle, _: bundle / "gone", "does not exist; run `tune export"),
        (lambda bundle, _: bundle.parent, "holds no bundle; run `tune export"),
        (_damage, "dispatch.txt does not have its checksum; copy or export it again"),
        (_other_gpu, "holds code for sm90"),
    ],
)
def test_a_bad_bundle_gives_one_message(engine, monkeypatch, tmp_path, caplog, spoil, words):
    start(engine, spoil(kept_bundle(tmp_path), monkeypatch), None)
    (record,) = caplog.records
    assert record.levelname == "ERROR" and not record.exc_info and words in record.message
    assert engine.redirected() == [] and engine.graph_digest is None


def test_a_real_bundle_is_known_by_its_manifest(tmp_path, monkeypatch):
    monkeypatch.setattr(Library, "check_architecture", lambda library: None)
    first, second = (kept_bundle(tmp_path / name) for name in "ab")
    dispatcher, digest = open_bundle(first)
    assert dispatcher.library.plan(Problem.gemm(16, 512, 256)) and open_bundle(second)[1] == digest
    (second / "bundle.json").write_text((second / "bundle.json").read_text() + " ")
    assert open_bundle(second)[1] != digest


def test_graphs_are_kept_apart_by_the_layers_that_are_redirected(monkeypatch, tmp_path):
    def digest(name, problems):
        use_cpu_bundle(monkeypatch, problems, digest=name)
        start(engine := Engine(tmp_path), tmp_path, None)
        return engine.graph_digest

    assert digest("a", None) == digest("b", None) != digest("c", [NARROW]) is not None
    assert digest("d", []) is None


@pytest.mark.slow
def test_one_traced_graph_chooses_at_run_time(engine, monkeypatch, tmp_path):
    library = use_cpu_bundle(monkeypatch, timing=lambda p: FASTER if p.m <= 16 else SLOWER)
    start(engine, tmp_path, None)
    graphs, layer = [], engine.layers["blocks.1.up"]

    def keep(graph, examples):
        graphs.append(graph)
        return graph

    compiled = torch.compile(layer, backend=keep, fullgraph=True, dynamic=True)
    library.launched.clear()
    for x in map(inputs, (64, 5, 16, 17)):
        torch.testing.assert_close(compiled(x), x @ layer.weight.t())
    assert len(graphs) == 1 and [problem.m for problem in library.launched] == [5, 16]
