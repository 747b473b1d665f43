"""Which kernel serves which m, a budget of kernels, and the header and Nanoflow exports."""

import itertools
import json
import math
import re
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from made_up_runs import FEW_CUTLASS, FEW_WGMMA, compile_engine, made_up_run

from tiletune import Problem, TiletuneError
from tiletune.export.budget import describe_loss, within_budget
from tiletune.export.header import cutlass_header
from tiletune.export.nanoflow import SPACE_FILE, nanoflow_tags
from tiletune.export.routes import plan_products
from tiletune.export.winners import read_tuned
from tiletune.space.families import legal_spaces
from tiletune.space.target import TARGETS
from tiletune.space.user.space_file import read_space
from tiletune.studies.search.sizes import resized

LAYERS = [Problem.gemm(m, n, 1024) for n in (1024, 6144) for m in (16, 128, 2048)]
PLAIN = FEW_CUTLASS | {"exchange": (False,), "stream_k": (False,), "warp_k": (32,)}


def tuned_run(folder, problems, arch="sm80", narrowed=PLAIN, **options):
    return read_tuned(made_up_run(folder, problems, arch, narrowed, **options) / "best.parquet")


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    return tuned_run(tmp_path_factory.mktemp("layers"), LAYERS, "sm90", FEW_WGMMA)


def config_at(product, m):
    return next((route.config for route in product.routes if route.holds(m)), None)


def test_a_tuned_m_gets_its_winner_and_one_between_a_timed_kernel(layers):
    products = {product.problem.n: product for product in plan_products(layers)}
    for winner in layers.winners:
        assert config_at(products[winner.problem.n], winner.problem.m) == winner.config
    timed = {timing.kernel for timing in layers.timings}
    assert {config_at(products[6144], m).kernel_name for m in range(8, 4097)} <= timed


def test_small_tiles_are_not_stretched_to_a_far_larger_m(tmp_path):
    narrow = FEW_WGMMA | {"tile_n": (8,), "exchange": (True,)}
    (product,) = plan_products(tuned_run(tmp_path, [Problem.gemm(8, 4096, 4096)], "sm90", narrow))
    assert [config_at(product, m) is not None for m in (1, 16, 4096)] == [True, True, False]


def test_every_route_is_legal_where_m_decides_the_alignment(tmp_path):
    problems = [Problem.gemm(m, 512, 256, layout="cr") for m in (64, 100, 1024)]
    problems += [Problem.gemm(256, 512, 256, layout="rcc"), Problem.trmm(256, 128)]
    tuned = tuned_run(tmp_path, problems)
    products = plan_products(tuned)
    for product, m in itertools.product(products, [*range(1, 600), 2**23 + 8, 2**31 - 8]):
        config = config_at(product, m)
        assert config is None or tuned.allows(config, resized(product.problem, m))
    assert [config_at(products[0], m).align_a for m in (64, 68)] == [8, 4]
    assert config_at(products[0], 67) is None


def test_a_kernel_that_failed_anywhere_serves_only_where_it_won(layers, tmp_path):
    made_up_run(tmp_path, LAYERS, "sm90", FEW_WGMMA)
    trials, failing = pq.read_table(tmp_path / "trials.parquet"), layers.winners[0]
    failure = {**trials.to_pylist()[-1], "kernel": failing.kernel, "measured": False}
    failures = pa.Table.from_pylist([failure], trials.schema)
    pq.write_table(pa.concat_tables([trials, failures]), tmp_path / "trials.parquet")
    product = plan_products(read_tuned(tmp_path / "best.parquet"))[0]
    served = {
        m for m in range(1, 300) if (c := config_at(product, m)) and c.kernel_name == failing.kernel
    }
    assert 16 in served
    assert served <= {*range(9, 17), 128}


@pytest.mark.slow
def test_a_budget_keeps_the_kernels_that_lose_least(layers):
    def loss(tuned):
        return sum(math.log(winner.slowdown) for winner in tuned.winners)

    budgets = [within_budget(layers, most) for most in (1, 2, 3, len(LAYERS))]
    for most, kept in zip((1, 2, 3), budgets, strict=False):
        routed = {r.config.kernel_name for p in plan_products(kept) for r in p.routes}
        assert len(routed) <= most
        assert [winner.problem for winner in kept.winners] == LAYERS
    assert loss(budgets[0]) > loss(budgets[1]) >= loss(budgets[2]) >= loss(budgets[3]) == 0
    assert "it is an estimate" in describe_loss(budgets[0].winners)
    assert all(w.row["measured"] == (w.row["time_us"] is not None) for w in budgets[0].winners)


def test_a_budget_follows_the_weights(tmp_path):
    for heavy in (16, 2048):
        problems = [Problem.gemm(m, 6144, 1024, weight=1e3 ** (m == heavy)) for m in (16, 2048)]
        tuned = tuned_run(tmp_path, problems, "sm90", FEW_WGMMA)
        slowdowns = {w.problem.m: w.slowdown for w in within_budget(tuned, 1).winners}
        assert slowdowns.pop(heavy) == 1 < slowdowns.popitem()[1]


def test_a_budget_that_cannot_serve_every_type_is_refused(tmp_path):
    problems = [Problem.gemm(16, 512, 256, dtype=dtype) for dtype in ("f16", "bf16")]
    with pytest.raises(TiletuneError, match="take 2 kernels"):
        within_budget(tuned_run(tmp_path, problems), 1)


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("config", lambda text: text.replace('"bf16"', '"bf16\\n#error"')),
        ("config", lambda text: text.replace('"stages":3', '"stages":"3; int x"')),
        ("config", lambda text: "[]"),
        ("kernel", lambda text: "../../" + text),
        ("dtype", lambda text: text + "()"),
        ("arch", lambda text: text + "\n#error"),
        ("m", lambda number: None),
    ],
)
def test_text_from_a_table_is_checked_before_it_becomes_code(tmp_path, column, change):
    file = made_up_run(tmp_path, LAYERS[:1], "sm80", PLAIN) / "best.parquet"
    best = pq.read_table(file)
    rows = [row | {column: change(row[column])} for row in best.to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows, best.schema), file)
    with pytest.raises(TiletuneError, match=r"damaged|unknown architecture|no configuration"):
        read_tuned(file)


@pytest.mark.slow
def test_nanoflow_gets_tags_for_what_its_wrapper_can_express(tune, tmp_path):
    half = [Problem.gemm(384, 6144, 4096, dtype="f16", layout=each) for each in ("rr", "crc")]
    one = {"tile_m": (128,), "tile_n": (128,), "warp_m": (64,), "warp_n": (64,), "stages": (5,)}
    one |= {"split_k": (2,), "swizzle": (1,)}
    made_up_run(tmp_path / "run", [*half, LAYERS[0]], "sm80", PLAIN | one)
    done = tune("export", "run", "--format", "nanoflow")
    assert [each["tag"] for each in json.loads(done.stdout)] == [
        "128_128_32_64_64_32_2_5_RowMajor_RowMajor_RowMajor",
        "128_128_32_64_64_32_2_5_ColumnMajor_RowMajor_ColumnMajor",
    ]
    assert "dtype_a is bf16" in done.stderr


def test_the_nanoflow_space_holds_only_what_has_a_tag(layers):
    user = read_space(Path(__file__).parents[2] / SPACE_FILE)
    problem = Problem.gemm(384, 6144, 4096, dtype="f16", layout="rr")
    (space,) = legal_spaces(problem, TARGETS["sm80"], user=user)
    launches = [config for kernel in space.kernels for config in space.launches(kernel)]
    winner = type(layers.winners[0])
    content, left_out = nanoflow_tags(layers.keeping(winner(problem, c, {}) for c in launches))
    assert not left_out
    assert len({each["tag"] for each in json.loads(content)}) == len(launches) > 100


@pytest.mark.parametrize("write", [cutlass_header, nanoflow_tags])
def test_our_own_kernels_are_no_cutlass_types(layers, write):
    with pytest.raises(TiletuneError, match="tune with --"):
        write(layers)


@pytest.mark.compiler
def test_the_header_compiles_in_two_files_of_one_program(tune, tmp_path):
    name = "*/ #error\n"
    problems = [Problem.gemm(m, 4096, 1024, name=name) for m in (8, 1024)]
    problems += [Problem.experts(64, 512, 256, 8), Problem.trmm(256, 128)]
    few = PLAIN | {"swizzle": (1,), "split_k": (1,)}
    made_up_run(tmp_path, problems, "sm80", lambda p: few | {"exchange": (p.m == 8,)}, trials=1)
    done = tune("export", ".", "--format", "header", "--out", ".")
    header = (tmp_path / "tiletune_kernels.cuh").read_text()
    assert (done.returncode, name in header) == (0, False)
    assert "kTransposed = true" in header
    (tmp_path / "sizes.cu").write_text(
        '#include "tiletune_kernels.cuh"\n#include <cstdio>\n'
        'auto show = [](auto c) { printf("%d ", decltype(c)::Kernel::Mma::Shape::kN); };\n'
        "int found = tiletune::grouped_bf16_rc_8experts(70, 512, 256, show) +\n"
        "    tiletune::trmm_f32_rr_left_lower_nonunit(256, 128, 256, show) +\n"
        "    tiletune::gemm_bf16_rc(8, 4096, 1024, show) + tiletune::gemm_bf16_rc(8, 8, 8, show);\n"
    )
    program = compile_engine(tmp_path, 80, "sizes.cu")
    printed = subprocess.run([program], capture_output=True, text=True).stdout.split()
    winners = read_tuned(tmp_path / "best.parquet").winners
    assert printed[:4] == [*(str(winners[i].config.tile_n) for i in (2, 3, 0)), "usage:"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (("--format", "bundle", "--trials"), "--trials is for"),
        (("--format", "csv", "--max-kernels", "2"), "--max-kernels is for"),
        (("--format", "bundle", "--out", "."), "is no part of a bundle"),
        (("--format", "bundle"), "cannot be had as it was timed"),
    ],
)
@pytest.mark.slow
def test_an_export_that_cannot_be_right_is_refused(tune, tmp_path, words, complaint):
    before = set(made_up_run(tmp_path, LAYERS[:1], "sm80", PLAIN).iterdir())
    done = tune("export", ".", *words)
    assert (done.returncode, set(tmp_path.iterdir())) == (2, before)
    assert complaint in done.stderr


@pytest.mark.parametrize(("arch", "family"), [("sm80", ""), ("sm90", "--family cutlass2x ")])
def test_an_outdated_run_names_the_command_that_renews_it(tmp_path, arch, family):
    file = made_up_run(tmp_path, LAYERS[:1], arch, PLAIN) / "best.parquet"
    best = pq.read_table(file)
    rows = [row | {"outdated": True} for row in best.to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows, best.schema), file)
    command = f"`tune run --shapes {file} --arch {arch} {family}--out {tmp_path}`"
    with pytest.raises(TiletuneError, match=f"before an upgrade.*{re.escape(command)}"):
        read_tuned(file)
