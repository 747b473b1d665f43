"""Which kernel serves which m."""

import itertools

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from made_up_runs import FEW_WGMMA, LAYERS, made_up_run, tuned_run

from tiletune import Problem
from tiletune.export.routes import plan_products
from tiletune.export.winners import read_tuned
from tiletune.studies.search.sizes import resized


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


@pytest.mark.slow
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


@pytest.mark.slow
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
