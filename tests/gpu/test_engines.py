"""Bundles on a GPU: PyTorch's operators, graphs, streams, the compiler, and the C example."""

import shutil
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager
from itertools import accumulate

import pytest
from made_up_runs import compile_engine, compile_example, kept_bundle

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.export.bundle import export_bundle
from tiletune.export.header import cutlass_header
from tiletune.export.winners import read_tuned
from tiletune.formats.abi import Arguments, Product
from tiletune.runner.device import find_device
from tiletune.serving.library import Library

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

DEVICE = "cuda"
N, K, EXPERTS = 512, 256, 8
COMMON = [Problem.gemm(m, N, K) for m in (16, 256)] + [Problem.experts(64, N, K, EXPERTS)]
FURTHER = [
    Problem.gemm(16, N, K, bias=True),
    Problem.gemm(16, N, K, dtype="e4m3", scales="row"),
    Problem.gemm(16, N, K, dtype="e4m3", scales="tensor", bias=True),
    Problem.experts(64, N, K, EXPERTS, dtype="e4m3", fast_accum=True),
    Problem.experts(64, K, K, EXPERTS),
    Problem.trmm(256, 128),
    Problem.trmm(128, 256, dtype="f64", layout="ccc", side="right", fill="upper", diag="unit"),
]


def tuned_bundle(folder, problems, arch, family=None):
    """A bundle that has been moved, and whose run is gone."""
    tiletune.tune(
        problems, arch=arch, family=family, out=folder / "run", trials=4, require_gpu=True
    )
    shutil.move(export_bundle(folder / "run"), folder / "moved")
    shutil.rmtree(folder / "run")
    return folder / "moved"


@pytest.fixture(scope="module")
def native_bundle(tmp_path_factory):
    if find_device().capability < 89:
        pytest.skip("some of the problems are fp8")
    return tuned_bundle(tmp_path_factory.mktemp("native"), COMMON + FURTHER, "auto")


@pytest.fixture(scope="module")
def sm80_bundle(tmp_path_factory):
    return tuned_bundle(tmp_path_factory.mktemp("sm80"), COMMON, "sm80")


@pytest.fixture(scope="module")
def cutlass_bundle(tmp_path_factory):
    return tuned_bundle(tmp_path_factory.mktemp("cutlass"), COMMON, "sm80", "cutlass2x")


@pytest.fixture(params=["native", "sm80", "cutlass"])
def bundle(request):
    return request.getfixturevalue(f"{request.param}_bundle")


@pytest.fixture
def table(bundle):
    return tiletune.load(bundle)


@pytest.fixture
def native(native_bundle):
    return tiletune.load(native_bundle)


@contextmanager
def counted(table, **expected):
    before = Counter(table.stats())
    yield
    assert Counter(table.stats()) - before == Counter(expected)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ends(*rows):
    return torch.tensor(list(accumulate(rows)), dtype=torch.int32, device=DEVICE)


def assert_close(result, exact, limit=4e-3):
    assert result.shape == exact.shape
    assert (result.double() - exact).norm() <= limit * exact.norm()


def linear(x, weight, bias=None):
    return x.double() @ weight.double().t() + (0 if bias is None else bias.double())


def grouped(x, weights, offsets):
    parts = x.double().tensor_split(offsets.tolist())
    return torch.cat([part @ w.double() for part, w in zip(parts, weights, strict=False)])


def test_every_m_gets_a_right_kernel(table):
    weight = normal(N, K)
    for m in (1, 2, 7, 15, 17, 63, 100, 255, 257, 511):
        x = normal(m, K)
        with counted(table, tiletune=1):
            assert_close(table.linear(x, weight), linear(x, weight))
    for x in (normal(4099, K), normal(70001, K)):
        assert_close(table.linear(x, weight), linear(x, weight))


def test_a_tuned_m_goes_to_cublas_only_if_that_was_faster(table):
    for problem in COMMON[:2]:
        row, x, weight = table.lookup(problem), normal(problem.m, K), normal(N, K)
        lost = row["baseline_faster"] and row["baseline"] == "cublasGemmEx"
        with counted(table, **{"vendor" if lost else "tiletune": 1}):
            assert_close(table.linear(x, weight), linear(x, weight))


def test_strides_and_alignments_are_never_misread(table):
    weight, x = normal(N, K), normal(20, K)
    inputs = [
        normal(K),
        normal(2, 10, K),
        normal(10, 2, K).transpose(0, 1),
        normal(20, 2 * K)[:, K:],
        normal(20, 2 * K)[:, ::2],
        normal(20, K + 1)[:, :K],
        normal(20 * K + 1)[1:].view(20, K),
        normal(K, 20).t(),
        normal(1, K).expand(20, K),
    ]
    for each in inputs:
        with counted(table, tiletune=1):
            assert_close(table.linear(each, weight), linear(each, weight))
    for other, outcome in (
        (normal(N, 2 * K)[:, K:], "tiletune"),
        (normal(N * K + 1)[1:].view(N, K), "unsuitable"),
        (normal(N, 2 * K)[:, ::2], "unsuitable"),
        (normal(K, N).t(), "untuned"),
        (normal(N + 8, K), "untuned"),
    ):
        with counted(table, **{outcome: 1}):
            assert_close(table.linear(x, other), linear(x, other))
    assert table.linear(x[:0], weight).shape == (0, N)


def test_wrong_types_and_devices_are_refused(table):
    x, weights = normal(20, K), normal(EXPERTS, N, K).mT
    offsets = ends(*[0] * 7, 20)
    for call in (
        lambda: table.linear(x.half(), normal(N, K)),
        lambda: table.linear(x, normal(N, K).cpu()),
        lambda: table.linear(x, normal(N, K + 8)),
        lambda: table.grouped_mm(x, weights, offsets.long()),
        lambda: table.grouped_mm(x, weights, offsets.cpu()),
        lambda: table.grouped_mm(x, weights, offsets[:4]),
    ):
        with counted(table), pytest.raises((RuntimeError, ValueError, TiletuneError)):
            call()


def test_a_captured_grouped_call_follows_its_offsets(table):
    """The capture is this table's first call, so its kernels are loaded during it."""
    x, weights, offsets = normal(100, K), normal(EXPERTS, N, K).mT, ends(*[0] * 7, 100)
    graph = torch.cuda.CUDAGraph()
    with counted(table, tiletune=1), torch.cuda.graph(graph):
        result = table.grouped_mm(x, weights, offsets)
    for rows in (
        (13, 12, 13, 12, 13, 12, 13, 12),
        (100, 0, 0, 0, 0, 0, 0, 0),
        (0, 1, 0, 0, 97, 0, 2, 0),
        (0, 0, 0, 0, 0, 0, 0, 100),
        (5, 0, 0, 30, 0, 0, 0, 0),
    ):
        offsets.copy_(ends(*rows))
        x.normal_()
        result.fill_(float("nan"))
        graph.replay()
        assert_close(result[: sum(rows)], grouped(x, weights, offsets))


def test_threads_and_streams_do_not_share_a_workspace(table):
    weights, results = normal(EXPERTS, N, K).mT, {}
    jobs = [(normal(96, K), ends(*[0] * i, 96, *[0] * (7 - i))) for i in range(4)]
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)  # a launch on any other stream would overtake the copy
            x, offsets = (tensor.clone() for tensor in jobs[number])
            results[number] = [table.grouped_mm(x, weights, offsets) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(len(jobs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    for number, (x, offsets) in enumerate(jobs):
        assert_close(results[number][0], grouped(x, weights, offsets))
        assert all(each.equal(results[number][0]) for each in results[number])


def test_a_bias_and_square_experts(native):
    x, weight, bias = normal(33, K), normal(N, K), 16 * normal(2 * N)[::2]
    square, offsets = normal(EXPERTS, K, K), ends(3, 0, 9, 1, 0, 0, 20, 0)
    with counted(native, tiletune=3, untuned=1):
        for each in (bias, bias.repeat(2)[1 : N + 1]):
            assert_close(native.linear(x, weight, each), linear(x, weight, each))
        for weights in (square.mT, square):
            assert_close(native.grouped_mm(x, weights, offsets), grouped(x, weights, offsets))


def test_scaled_products(native):
    fp8 = torch.float8_e4m3fn
    x, weights, bias = normal(40, K, dtype=fp8), normal(EXPERTS, N, K, dtype=fp8), normal(N)
    rows, columns = torch.rand(40, 1, device=DEVICE), torch.rand(EXPERTS, N, device=DEVICE)
    offsets, weight = ends(0, 8, 0, 0, 16, 0, 16, 0), weights[0]
    with counted(native, tiletune=3, untuned=1):
        result = native.scaled_mm(x, weight.t(), rows, columns[:1], use_fast_accum=True)
        assert_close(result, linear(x, weight) * rows * columns[:1])
        result = native.scaled_mm(x, weight.t(), rows[0, 0], columns[0, 0], bias)
        assert_close(result, linear(x, weight) * rows[0, 0] * columns[0, 0] + bias)
        exact = grouped(x.double() * rows, weights.double().mT * columns[:, None], offsets)
        for fast in (True, False):
            tensors = (x, weights.mT, rows[:, 0], columns, offsets)
            assert_close(native.scaled_grouped_mm(*tensors, use_fast_accum=fast), exact)


def test_trmm_reads_only_its_triangle(native):
    def poisoned(triangle):
        return triangle.masked_fill(triangle == 0, float("nan"))

    lower, b = normal(200, 200, dtype=torch.float32).tril(), normal(200, 128, dtype=torch.float32)
    upper = normal(256, 256, dtype=torch.float64).tril(-1).t()
    wide = normal(256, 72, dtype=torch.float64).t()
    exact = lower.double() @ b.double()
    with counted(native, tiletune=4, untuned=1):
        assert_close(native.trmm(poisoned(lower), b, alpha=2), 2 * exact, 1e-5)
        assert_close(native.trmm(poisoned(lower).t(), b, fill="upper", trans=True), exact, 1e-5)
        options = {"side": "right", "fill": "upper", "diag": "unit"}
        result = native.trmm(poisoned(upper.t()).t(), wide, **options)
        assert_close(result, wide @ upper + wide, 1e-13)
        for n in (64, 32):  # near the tuned size, and too far from it
            assert_close(native.trmm(poisoned(lower), b[:, :n]), exact[:, :n], 1e-5)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_operators_compile_whole(native, mode):
    weight, weights = normal(N, K), normal(EXPERTS, N, K).mT

    def layer(x, offsets):
        return native.linear(x * 2, weight) + 1, native.grouped_mm(x, weights, offsets) * 2

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, mode=mode)
    for m in (24, 24, 24, 40, 56):
        x, offsets = normal(m, K), ends(*[m // 8] * 8)
        dense, routed = compiled(x, offsets)
        assert_close(dense, 2 * linear(x, weight) + 1)
        assert_close(routed, 2 * grouped(x, weights, offsets))
    assert {outcome for outcome, count in native.stats().items() if count} == {"tiletune"}


@pytest.mark.filterwarnings("ignore:table.swap took")
def test_a_swapped_model_gives_the_stock_logits(native):
    transformers = pytest.importorskip("transformers")
    config = transformers.Qwen3MoeConfig(
        **{"hidden_size": K, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64},
        **{"moe_intermediate_size": K, "num_experts": EXPERTS, "num_experts_per_tok": EXPERTS},
        **{"vocab_size": N, "num_hidden_layers": 2},
    )
    model = transformers.Qwen3MoeForCausalLM(config).to(DEVICE, torch.bfloat16).eval()
    tokens = torch.randint(N, (3, 7), device=DEVICE)
    with torch.no_grad():
        stock = model(tokens).logits.double()
        assert len(native.swap(model)) == 2 * 4 + 1
        for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
            with counted(native, tiletune=2 * 3 + 1):
                assert_close(run(tokens, use_cache=False).logits, stock, 2e-2)


@pytest.mark.filterwarnings("ignore:.*was timed on")
def test_a_bundle_of_format_1_still_runs(tmp_path):
    if find_device().capability != 90:
        pytest.skip("the kept bundle is for sm90")
    table, x, weight = tiletune.load(kept_bundle(tmp_path)), normal(16, K), normal(N, K)
    with counted(table, tiletune=1):
        assert_close(table.linear(x, weight), linear(x, weight))


def test_the_c_example_is_built_and_runs(bundle, tmp_path):
    example = compile_example(bundle, tmp_path)
    assert f"all {33 * N} results are right" in output_of(example, bundle, "bf16", 33, N, K)
    assert "no kernel for this problem" in output_of(example, bundle, "bf16", 33, N, K + 8)


def test_the_library_refuses_a_call_that_is_not_its_plans(native_bundle):
    library, pointer = Library(native_bundle), normal(N, K).data_ptr()
    plan = library.plan(COMMON[0], 0)
    for changes, more, complaint in (
        ({"n": N + 8}, {}, "the plan is not for"),
        ({"lda": K - 8}, {}, "leading dimension"),
        ({"d": pointer + 2}, {}, "multiples of 16 bytes"),
        ({"b": None}, {}, "needs b"),
        ({}, {"bias": pointer}, "has no bias"),
        ({}, {"beta": 1}, "has no beta"),
    ):
        product = {"m": 16, "n": N, "k": K, "lda": K, "ldb": K, "ldd": N}
        product |= dict.fromkeys("abd", pointer) | changes
        with pytest.raises(TiletuneError, match=complaint):
            library.check(library.launch(plan.address, Arguments(Product(**product), **more), 0))


def test_the_header_of_sm80_winners_computes(cutlass_bundle, tmp_path):
    header, _ = cutlass_header(read_tuned(cutlass_bundle / "best.parquet"))
    (tmp_path / "tiletune_kernels.cuh").write_bytes(header)
    engine = compile_engine(tmp_path, find_device().capability)
    assert [output_of(engine, m, N, K) for m in (9, 16, 100, 256)] == ["right\n"] * 4


def output_of(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=60)
    return done.stdout + done.stderr
