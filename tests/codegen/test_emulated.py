"""Our own kernels, their launchers and the runner's reference, on an emulator of the GPU."""

import ctypes
import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from emulator import Emulator, Memory
from samples import fused_layers, mma_problems, running_ahead, sample_configs

from tiletune import Problem
from tiletune.runner.baselines.widened import WidenedOperands
from tiletune.runner.bench import Bench
from tiletune.space.families import FAMILIES, parse_config
from tiletune.space.target import TARGETS
from tiletune.space.weight_formats import E2M1_BITS, RUN_ORDER

pytestmark = pytest.mark.compiler

MMA = FAMILIES["mma"]
SAMPLES = int(os.environ.get("TILETUNE_TEST_SAMPLES", "1"))
EMULATED_ON_HOPPER = {"split_k": (1,), "staged_store": (False,), "persistent": (0, 1)}
FUSED = list(fused_layers())[0 if SAMPLES > 1 else -1 :]  # the last has both fusions
AHEAD = [each for each in running_ahead() if not each[1].staged_store and each[1].persistent < 2]
E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield Emulator(tmp_path_factory.mktemp("emulator"), patch)


@pytest.mark.parametrize("problem", list(mma_problems()), ids=str)
def test_sampled_mma_configurations_are_right(emulator, problem):
    assert_right(emulator, problem, sample_configs(MMA, problem, TARGETS["sm80"], SAMPLES))


@pytest.mark.parametrize(
    "problem",
    [
        Problem.gemm(75, 136, 264, bias=True),  # these two are known to be right on a GPU,
        Problem.moe(3, 104, 72, 7, 3),  # so they test the emulator
        Problem.gemm(19, 200, 1152, dtype="f16", bias=True, weight_format="uint4g128"),
        Problem.gemm(70, 136, 576, weight_format="int4g64"),
        Problem.experts(90, 72, 288, 5, weight_format="mxfp4"),
        Problem.moe(2, 160, 96, 6, 4, weight_format="mxfp4", activation="swiglu_oai", bias=True),
        Problem.moe(40, 288, 96, 6, 2, weight_format="uint4g32", dtype="f16"),
    ],
    ids=str,
)
def test_sampled_hopper_configurations_are_right(emulator, problem):
    family = FAMILIES["moe" if problem.kind == "moe" else "wgmma"]
    configs = sample_configs(family, problem, TARGETS["sm90"], SAMPLES, EMULATED_ON_HOPPER)
    assert_right(emulator, problem, configs)


def test_copies_that_are_spread_over_a_stage_all_arrive(emulator):
    config, _ = parse_config({"family": "mma", "tile": "128x128x64", "warps_n": 2, "stages": 3})
    assert config.load_parts == 4
    assert_right(emulator, Problem.gemm(75, 136, 264), [config])


@pytest.mark.parametrize(("problem", "config"), AHEAD, ids=lambda each: getattr(each, "label", ""))
def test_the_block_scaled_loop_that_runs_ahead_is_right(emulator, problem, config):
    assert config.runs_ahead
    assert_right(emulator, problem, [config])


@pytest.mark.parametrize(("problem", "config"), FUSED, ids=lambda each: getattr(each, "label", ""))
def test_a_fused_layer_gives_the_bits_of_the_separate_kernels(emulator, problem, config):
    assert_right(emulator, problem, [config])
    separate = config.changed({"fused_quantize": False, "fused_combine": False})
    with closing(Bench(emulator, problem)) as bench:
        outputs = []
        for each in (config, separate):
            assert bench.verify(bench.bind(emulator.kernel(each))).ok
            product = bench.operands.arguments(0).product
            outputs.append(array_at(product.d, np.uint16, problem.m, problem.k))
        np.testing.assert_array_equal(*outputs)


def test_a_few_tokens_may_err_more_on_one_routing_than_on_the_first(emulator):
    problem, config = next(each for each in fused_layers() if each[0].top_k == 1)
    with closing(Bench(emulator, problem)) as bench:
        assert len(bench.verifier.references) > 1
        result = bench.verify(bench.bind(emulator.kernel(config)))
    assert result.ok and result.error < bench.tolerance.overall


def assert_right(emulator, problem, configs):
    assert configs
    with closing(Bench(emulator, problem)) as bench:
        for config in configs:
            launch = bench.bind(emulator.kernel(config))
            special = bench.verifier.check_special_values([launch], bench.tolerance)
            for result in (bench.verify(launch), *special):
                assert result.ok, f"{config.key}: {result.message}"


DEFECTS = {
    "wait": ("mma", "await_copies<kStages - 2>();", "await_copies<kStages - 1>();"),
    "stage barrier": ("mma", "__syncthreads();\n        freed = stage", "freed = stage"),
    "sums' barrier": ("mma", "__syncthreads();\n  if (!position.k_part)", "if (!position.k_part)"),
    "bank conflict": ("mma", "chunk ^ swizzle ^", "chunk ^"),
    "read beyond the scales": ("mma", "left = groups_ - int(k / kGroup);", "left = 99;"),
    "early release": ("wgmma", "mma_wait<1>();", "mma_wait<2>();"),
}


@pytest.mark.parametrize(("family", "right", "wrong"), DEFECTS.values(), ids=DEFECTS)
def test_the_emulator_finds_a_planted_defect(emulator, family, right, wrong):
    def planted(source):
        assert source.count(right) == 1
        return source.replace(right, wrong)

    keys = {"tile": "32x16x128", "warps_k": 2} if family == "mma" else {"tile": "64x16x128"}
    config, _ = parse_config({"family": family, "weight_format": "int4g32", "stages": 3, **keys})
    with closing(Bench(emulator, Problem.gemm(19, 72, 672, weight_format="int4g32"))) as bench:
        assert bench.verify(bench.bind(emulator.kernel(config))).ok
        assert not bench.verify(bench.bind(emulator.kernel(config, planted))).ok


def test_verification_reaches_the_path_for_large_mxfp4_scales(emulator):
    def planted(source):
        return source.replace("if (large_scales)", "if (false)")

    config, _ = parse_config({"family": "wgmma", "weight_format": "mxfp4", "tile": "64x16x128"})
    with closing(Bench(emulator, Problem.gemm(19, 72, 288, weight_format="mxfp4"))) as bench:
        launches = [bench.bind(emulator.kernel(config, edit)) for edit in (str, planted)]
        results = bench.verifier.check_special_values(launches, bench.tolerance)
    assert [result.ok for result in results] == [True, False]


def array_at(address, dtype, *shape):
    size_bytes = np.dtype(dtype).itemsize * np.prod(shape)
    return np.frombuffer(ctypes.string_at(address, size_bytes), dtype).reshape(shape)


def widened(operands, placed):
    """One expert's f16 weights, read as space/weight_formats.py describes them."""
    packed, (_, n, k) = operands.problem.numerics.b.packed, placed.size

    def of_groups(name, dtype):
        values = array_at(operands.locate(name, placed), dtype, k // packed.group, n)
        return values.T.astype(float).repeat(packed.group, 1)

    words = array_at(operands.locate("b", placed), np.uint32, n, k // 8, 1)
    places = np.array(E2M1_BITS) if packed.codes == "e2m1" else np.arange(16).reshape(4, 4)
    bits = words[..., None] >> np.concatenate([places, places + 16]) & 1
    in_order = (bits @ (1, 2, 4, 8)).reshape(n, -1, 32)
    codes = in_order[..., np.argsort(RUN_ORDER)].reshape(n, k)
    assert set(codes.flat) == set(range(16))
    if packed.codes == "e2m1":
        return E2M1[codes] * 2 ** (of_groups("group_scales_b", np.uint8) - 127)
    zeros = of_groups("zeros_b", np.uint8) if packed.has_zeros else 8
    return (codes - zeros) * of_groups("group_scales_b", np.float16)


@pytest.mark.parametrize("weight_format", ["int4g128", "uint4g64", "mxfp4"])
def test_the_reference_and_the_baseline_read_the_layout_as_described(emulator, weight_format):
    problem = Problem.experts(12, 24, 256, 3, dtype="f16", weight_format=weight_format)
    with closing(Bench(emulator, problem)) as bench, closing(Memory()) as memory:
        operands, twin = bench.operands, WidenedOperands(bench.operands, memory)
        assert twin.problem == replace(problem, weight_format=None)
        for placed in operands.placed(0):
            weights, (m, n, k) = widened(operands, placed), placed.size
            assert 0.8 < weights.std() < 1.3
            a = array_at(operands.locate("a", placed), np.float16, m, k).astype(float)
            reference = array_at(bench.verifier.references[0] + 8 * placed.d, float, m, n)
            np.testing.assert_allclose(reference, a @ weights.T, atol=1e-10)
            product = twin.product(placed, 0)
            given = array_at(product.b, np.float16, n, product.ldb)
            np.testing.assert_array_equal(given, weights.astype(np.float16))


def test_the_reference_applies_block_scales(emulator):
    torch = pytest.importorskip("torch")
    with closing(Bench(emulator, Problem.gemm(5, 256, 256, dtype="e4m3", scales="block"))) as bench:
        (whole,) = bench.operands.placed(0)

        def read(name, dtype, *shape):
            return array_at(bench.operands.locate(name, whole), dtype, *shape).copy()

        a, b = (
            torch.from_numpy(read(name, np.uint8, rows, 256)).view(torch.float8_e4m3fn).double()
            for name, rows in (("a", 5), ("b", 256))
        )
        a = a.numpy() * read("scale_a", np.float32, 2, 5).T.repeat(128, 1)
        b = b.numpy() * np.kron(read("scale_b", np.float32, 2, 2), np.ones((128, 128)))
        reference = array_at(bench.verifier.references[0] + 8 * whole.d, float, 5, 256)
        np.testing.assert_allclose(reference, a @ b.T, atol=1e-10)


@pytest.mark.parametrize(
    "problem",
    [
        Problem.gemm(5, 72, 256, bias=True, weight_format="int4g128"),
        Problem.experts(20, 40, 192, 4, dtype="f16", weight_format="uint4g64"),
        Problem.moe(7, 96, 64, 4, 2, activation="swiglu_oai", bias=True, weight_format="mxfp4"),
        Problem.moe(7, 64, 96, 4, 2, weight_format="uint4g32"),
    ],
    ids=str,
)
def test_a_table_serves_packed_weights_with_the_real_kernel(emulator, problem, monkeypatch):
    torch = pytest.importorskip("torch")
    from cpu_bundle import cpu_table
    from layer_samples import assert_near
    from packed_samples import PackedLayer, packed_call

    (config,) = sample_configs(MMA, problem, TARGETS["sm80"], 1)
    table, kernel = cpu_table(monkeypatch, [problem]), emulator.kernel(config)

    def launch(plan, arguments, stream):
        with closing(Memory()) as memory:  # all this is what a bundle's library fills in
            arguments.batch, arguments.groups = 1, problem.groups or 0
            arguments.layer.top_k = problem.fusion.top_k
            arguments.workspace = memory.allocate(kernel.workspace_bytes(arguments))
            kernel.launch(arguments, stream)
        return 0

    monkeypatch.setattr(table._dispatcher.library, "launch", launch)
    torch.manual_seed(0)
    if problem.kind == "moe":
        layer = PackedLayer(problem, "cpu")
        inputs = layer.inputs(problem.m)
        got, expected = layer(table, *inputs), layer.expected(*inputs)
    else:
        arguments, expected = packed_call(problem, "cpu")
        got = (table.grouped_mm if problem.groups else table.linear)(*arguments)
    assert table.stats()["tiletune"] == 1
    assert_near(got, expected, 0.015)
