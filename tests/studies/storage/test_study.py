import json
import re
from dataclasses import replace
from pathlib import Path

import optuna
import pandas as pd
import pyarrow.parquet as pq
import pytest
from optuna.storages.journal import JournalFileBackend
from synthetic import ENVIRONMENT, SyntheticEvaluator, run_synthetic

from tiletune import Problem, TiletuneError
from tiletune.runner.result import Result, Status
from tiletune.space.families import FAMILIES
from tiletune.studies.records import TIE
from tiletune.studies.replay.rebuild import replay
from tiletune.studies.storage.store import Store

GEMM = Problem.gemm(48, 4096, 4096, name="o_proj")
EXPERTS = Problem.experts(256, 1024, 512, 16)


def table(folder, name):
    return pd.read_parquet(folder / f"{name}.parquet")


def test_the_final_chooses_the_winner_and_failures_never_win(tmp_path):
    evaluator = run_synthetic(tmp_path, [GEMM], trials=60)
    (best,), trials = table(tmp_path, "best").to_dict("records"), table(tmp_path, "trials")
    fastest_us = min(map(evaluator.true_us, evaluator.compared[0]))
    assert fastest_us <= best["time_us"] <= TIE * fastest_us
    assert best["time_us"] != trials["time_us"].min()
    assert best["speedup"] == pytest.approx(100 / best["time_us"])
    assert best["tflops"] == pytest.approx(2 * 48 * 4096 * 4096 / best["time_us"] / 1e6)
    assert not best["baseline_faster"]
    failed = trials[trials["status"] == "wrong_result"]
    assert len(failed) > 0
    assert failed["time_us"].isna().all()
    assert (failed["message"] == "made to fail").all()


@pytest.mark.slow
def test_the_row_says_when_cublas_is_faster(tmp_path, tune):
    run_synthetic(tmp_path / "out", [GEMM], evaluator=SyntheticEvaluator(baseline_us=5.0))
    assert table(tmp_path / "out", "best")["baseline_faster"].all()
    assert "cuBLAS is faster" in tune("show", "out").stdout


def test_finalists_that_fail_late_give_way_to_the_next(tmp_path):
    evaluator = run_synthetic(tmp_path, [GEMM], evaluator=SyntheticEvaluator(fails_finals=1))
    first, second = evaluator.compared
    assert not set(first) & set(second)
    assert (table(tmp_path, "trials")["status"] == "fault").sum() == len(first)
    assert table(tmp_path, "best")["config"][0] in [config.key for config in second]


@pytest.mark.slow
def test_an_interrupted_run_resumes_where_it_stopped(tmp_path):
    whole = run_synthetic(tmp_path / "whole", [GEMM, EXPERTS])
    cut = SyntheticEvaluator(stop_after=27)
    with pytest.raises(KeyboardInterrupt):
        run_synthetic(tmp_path / "cut", [GEMM, EXPERTS], evaluator=cut)
    rest = run_synthetic(tmp_path / "cut", [GEMM, EXPERTS])
    assert cut.evaluated == whole.evaluated[:27]
    assert len(set(cut.evaluated + rest.evaluated)) == len(rest.evaluated) + 27 == 40
    assert len(table(tmp_path / "cut", "trials")) == 40

    again = run_synthetic(tmp_path / "cut", [GEMM, EXPERTS])
    assert again.prepared == again.evaluated == again.compared == []
    more = run_synthetic(tmp_path / "cut", [GEMM], trials=25)
    assert (len(more.evaluated), len(more.compared)) == (5, 1)
    assert len(table(tmp_path / "cut", "best")) == 2, "the other problem's row stays"


def test_a_damaged_journal_is_refused_and_left_as_it_is(tmp_path):
    (tmp_path / "study.journal").write_text("not json\n")
    with pytest.raises(TiletuneError, match="damaged at line 1"):
        Store(tmp_path)
    assert (tmp_path / "study.journal").read_text() == "not json\n"


def test_a_resumed_study_takes_the_new_name_and_weight(tmp_path):
    run_synthetic(tmp_path, [GEMM], trials=3)
    again = run_synthetic(tmp_path, [replace(GEMM, name="o", weight=32)], trials=3)
    assert again.evaluated == []
    assert replay(tmp_path).select(["name", "weight"]).to_pylist() == [{"name": "o", "weight": 32}]


def test_a_bare_shape_keeps_the_stored_name_and_weight(tmp_path):
    run_synthetic(tmp_path, [replace(GEMM, weight=32)], trials=2)
    run_synthetic(tmp_path, [replace(GEMM, name=None)], trials=3)
    labels = replay(tmp_path).select(["name", "weight"]).to_pylist()
    assert labels == [{"name": "o_proj", "weight": 32}]


def test_optuna_itself_opens_the_study(tmp_path):
    run_synthetic(tmp_path, [EXPERTS])
    storage = optuna.storages.JournalStorage(JournalFileBackend(str(tmp_path / "study.journal")))
    study = optuna.load_study(study_name=None, storage=storage)
    trials = table(tmp_path, "trials")
    assert study.best_value == trials["time_us"].min()
    assert [trial.params["tile_n"] for trial in study.trials] == list(trials["tile_n"])


def test_times_from_another_gpu_are_never_mixed_in(tmp_path):
    run_synthetic(tmp_path, [EXPERTS], trials=2)
    with Store(tmp_path) as store, pytest.raises(TiletuneError, match="GPU and is another"):
        store.require_environment(ENVIRONMENT | {"device": "another"})


def test_a_folder_serves_one_run_at_a_time(tmp_path):
    with Store(tmp_path), pytest.raises(TiletuneError, match="another run is using"):
        Store(tmp_path)


@pytest.mark.slow
def test_replay_rebuilds_the_tables_from_the_journal_alone(tmp_path):
    run_synthetic(tmp_path / "run", [GEMM, EXPERTS])
    before = {name: table(tmp_path / "run", name) for name in ("best", "trials")}
    for name in before:
        (tmp_path / "run" / f"{name}.parquet").unlink()
    for out in (tmp_path / "copy", None):
        assert replay(tmp_path / "run", out).num_rows == 2
        assert all(table(out or tmp_path / "run", name).equals(before[name]) for name in before)

    run_synthetic(tmp_path / "other", [EXPERTS], trials=2)
    with pytest.raises(TiletuneError, match="holds another study"):
        replay(tmp_path / "run", tmp_path / "other")


def test_columns_are_flat_and_all_in_the_reference(tmp_path):
    run_synthetic(tmp_path, [GEMM], trials=2)
    docs = Path(__file__).parents[3] / "docs"
    documented = set(re.findall(r"`(\w+)`", (docs / "tables.md").read_text()))
    axes = {name for f in FAMILIES.values() for name in f.config_type.names("axis", "launch")}
    assert axes <= set(re.findall(r"`(\w+)`", (docs / "space.md").read_text()))
    for name in ("best", "trials"):
        schema = pq.read_schema(tmp_path / f"{name}.parquet")
        assert {str(field.type) for field in schema} <= {"string", "int64", "double", "bool"}
        assert len(set(schema.names)) == len(schema.names)
        assert set(schema.names) - axes <= documented
        assert schema.metadata[b"tiletune.format_version"] == b"1"
        assert json.loads(schema.metadata[b"tiletune.environment"]) == ENVIRONMENT


@pytest.mark.parametrize(("count", "interval"), [(1, (0, 0)), (3, (0, 2)), (15, (3, 11))])
def test_the_interval_of_a_median(count, interval):
    assert Result(Status.OK, samples_us=tuple(reversed(range(count)))).interval_us == interval
