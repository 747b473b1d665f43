"""Runs of `mma` kernels with made-up times: the search, the report and the exports."""

import random
from dataclasses import replace

import pytest
from made_up_runs import made_up_run
from synthetic import SyntheticEvaluator, run_synthetic

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.export.header import cutlass_header
from tiletune.export.winners import read_tuned
from tiletune.formats.table_reading import read_table
from tiletune.serving.library import Library

LINEAR = Problem.gemm(16, 512, 1024, dtype="f16", weight_format="uint4g128")
LAYER = Problem.moe(1, 288, 160, 8, 4, activation="swiglu_oai", bias=True, weight_format="mxfp4")
FEW = {"warps": (4,), "warps_n": (1,), "tile_m": (64,), "tile_k": (128,), "stages": (3, 4)}


class MadeUpTimes(SyntheticEvaluator):
    @staticmethod
    def true_us(config):
        return 50 + 10 * random.Random(config.kernel_name).random()


@pytest.mark.slow
def test_a_search_is_stored_and_reported(tmp_path, tune):
    problems = [LINEAR, replace(LINEAR, weight_format="int4g128"), LAYER]
    run_synthetic(tmp_path / "run", problems, 12, MadeUpTimes(), narrowed=FEW)
    rows = read_table(tmp_path / "run/best.parquet").to_pylist()
    assert [Problem.from_row(row) for row in rows] == problems
    assert {row["family"] for row in rows} == {"mma"}
    done = tune("report", "run")
    assert done.returncode == 0, done.stderr
    (report,) = (tmp_path / "run").rglob("*.html")
    assert "mxfp4" in report.read_text()


@pytest.mark.slow
def test_a_header_refuses_them_by_name(tmp_path):
    tuned = read_tuned(made_up_run(tmp_path, [LINEAR], "sm80", FEW, trials=1) / "best.parquet")
    with pytest.raises(TiletuneError, match="mma kernels are no CUTLASS"):
        cutlass_header(tuned)


@pytest.mark.compiler
def test_a_bundle_timed_on_a_newer_gpu_serves_each_format_at_other_sizes(tmp_path):
    problems = [LINEAR, replace(LAYER, m=16)]
    run = made_up_run(tmp_path, problems, "sm80", FEW, trials=1, timed_on=90, hashed=True)
    bundle = tiletune.export_bundle(run)
    dispatch, library = (bundle / "dispatch.txt").read_text(), Library(bundle)
    assert dispatch.count("\nbuild 80 ") == dispatch.count("\nbuild 90 ") == 2
    assert all(library.plan(replace(each, m=m)) for each in problems for m in (9, 16, 27))
    assert not library.plan(replace(LINEAR, weight_format="uint4g64"))
    assert not library.plan(replace(LINEAR, weight_format=None))
