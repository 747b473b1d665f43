"""Recordings, searches on recorded times, and timing winners again."""

import json
import lzma

import pandas as pd
import pytest
from synthetic import TARGET, SyntheticEvaluator, run_synthetic

from tiletune import Problem, TiletuneError
from tiletune.space.target import TARGETS
from tiletune.studies.replay.rebuild import replay, search_recorded
from tiletune.studies.replay.remeasure import remeasure
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.strategy import SAMPLERS, Strategy
from tiletune.studies.storage.archive import EXAMPLE, load_histories, write_recording

pytestmark = pytest.mark.slow

PROBLEMS = [Problem.gemm(48, 4096, 4096), Problem.experts(256, 1024, 512, 16)]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    run_synthetic(folder, PROBLEMS, trials=40, sampler="random")
    return folder


def table(folder, name):
    return pd.read_parquet(folder / f"{name}.parquet")


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_search_meets_recorded_times_alone(recorded, tmp_path, sampler):
    histories = load_histories(recorded)
    for trials, expected in ((12, 12), (100, 40)):
        for each in search_recorded(histories, Strategy(trials, sampler), tmp_path, Progress()):
            known = {trial.kernel.config: trial.result for trial in each.recorded.trials}
            tried = {trial.kernel.config: trial.result for trial in each.searched.trials}
            assert tried.items() <= known.items()
            assert len(each.shares) == len(tried) <= expected
            assert len(tried) == expected or (sampler == "model" and trials == 100)
            assert each.shares == sorted(each.shares)
            assert (each.shares[-1] == 1) or trials == 12
    assert table(tmp_path, "best")["baseline_us"].isna().all()


def test_two_searches_never_share_a_folder(recorded, tmp_path):
    histories = load_histories(recorded)
    search_recorded(histories, Strategy(4, "random"), tmp_path, Progress())
    with pytest.raises(TiletuneError, match="random, seed 0"):
        search_recorded(histories, Strategy(4, "tpe"), tmp_path, Progress())


def test_a_recording_holds_the_whole_study(recorded, tmp_path):
    write_recording(load_histories(recorded), path := tmp_path / "two.json.xz")
    for _ in range(2):
        replay(path, tmp_path / "out")
        for name in ("best", "trials"):
            pd.testing.assert_frame_equal(
                table(tmp_path / "out", name), table(recorded, name), rtol=1e-3
            )
    run_synthetic(tmp_path / "other", PROBLEMS, trials=2)
    with pytest.raises(TiletuneError, match="holds another study"):
        replay(path, tmp_path / "other")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"plain", "damaged"),
        (lzma.compress(b'{"format_version": 1, "studies": [{}]}'), "damaged"),
        (lzma.compress(b'{"format_version": 1, "studies": []}')[:-9], "damaged"),
        (lzma.compress(b'{"format_version": 9}'), "format version 9"),
    ],
)
def test_a_bad_recording_is_refused(tmp_path, content, complaint):
    (path := tmp_path / "bad.json.xz").write_bytes(content)
    with pytest.raises(TiletuneError, match=complaint):
        load_histories(path)


@pytest.mark.parametrize(("baseline_us", "drifted"), [(103, False), (94, True), (106, True)])
def test_drift_is_a_moved_ratio_to_the_baseline(recorded, baseline_us, drifted):
    found = remeasure(load_histories(recorded), TARGET, SyntheticEvaluator(baseline_us=baseline_us))
    assert [each.drifted for each in found] == [drifted] * 2
    assert found[0].to_row()["change"] == pytest.approx(baseline_us / 100 - 1)


def test_a_winner_that_now_fails_has_drifted(recorded):
    first, second = remeasure(load_histories(recorded), TARGET, SyntheticEvaluator(fails_finals=1))
    assert (first.drifted, first.to_row()["time_us"], second.drifted) == (True, None, False)
    with pytest.raises(TiletuneError, match="cannot run here"):
        remeasure(load_histories(recorded), TARGETS["sm70"], SyntheticEvaluator())


def test_the_command_searches_and_leaves_the_study_alone(recorded, tune):
    before = (recorded / "study.journal").read_bytes()
    done = tune("replay", recorded, "--sampler", "model", "--trials", "8", "--json")
    assert "recorded times" in done.stderr
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert [(row["trials"], row["recorded_trials"]) for row in rows] == [(8, 40)] * 2
    assert all(0.5 < row["share_of_best"] <= 1 for row in rows)
    assert (recorded / "study.journal").read_bytes() == before

    refused = tune("replay", recorded, "--remeasure")
    assert (refused.returncode, "needs a GPU" in refused.stderr) == (2, True)


def test_the_packaged_example_replays_and_reports(tune, tmp_path):
    assert "H100" in tune("replay", "example").stdout
    assert len(table(tmp_path / "tune-out/example", "best")) == 5
    assert tune("report", "tune-out/example").returncode == 0
    found = search_recorded(load_histories(EXAMPLE), Strategy(16), tmp_path / "a", Progress())
    assert min(each.shares[-1] for each in found) > 0.98
