"""Merging runs, and reading the merged folder with every command."""

import json
import re
import shutil
from pathlib import Path

import pytest
from fleet_runs import SMALL, WIDE, fleet_run

import tiletune
from tiletune import TiletuneError
from tiletune.codegen.render import templates_hash
from tiletune.formats.run_folder import VERSION_KEY
from tiletune.formats.signatures import Kind, kind_of
from tiletune.formats.table_reading import read_table
from tiletune.studies.storage import tables
from tiletune.studies.storage.merge import merge_runs
from tiletune.studies.storage.store import Store, read_histories

FORMAT_1 = Path(__file__).parents[2] / "fixtures/format-1"


def merged(out, *sources, notes=None):
    merge_runs(sources, out, (notes if notes is not None else []).append)
    return [(r["device"], r["n"], r["time_us"]) for r in rows_of(out / "best.parquet")]


def rows_of(path):
    return read_table(path).to_pylist()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    fleet_run(folder / "small", "H100", {SMALL: 10})
    fleet_run(folder / "both", "H100", {SMALL: 12, WIDE: 20}, place=1)
    fleet_run(folder / "ampere", "A100", {SMALL: 5}, arch="sm80")
    return folder


@pytest.fixture
def fleet(runs, tmp_path):
    merged(tmp_path / "fleet", runs / "small", runs / "both", runs / "ampere")
    return tmp_path / "fleet"


def test_one_gpu_gives_an_ordinary_run_with_the_faster_study_of_each_problem(runs, tmp_path):
    before, expected = contents(runs), [("H100", 512, 10), ("H100", 1024, 20)]
    assert merged(tmp_path / "one", runs / "small", runs / "both") == expected
    assert merged(tmp_path / "two", runs / "both", runs / "small") == expected
    assert read_histories(tmp_path / "one")[0] == read_histories(runs / "small")[0]
    assert contents(runs) == before
    fleet_run(tmp_path / "one", "H100", {SMALL: 9}, place=2)  # it can be resumed
    assert len(rows_of(tmp_path / "one/trials.parquet")) == 3


def test_gpus_keep_their_own_winners_and_merging_again_adds_nothing(runs, fleet, tmp_path):
    before, expected = contents(fleet), [("A100", 512, 5), ("H100", 512, 10), ("H100", 1024, 20)]
    assert merged(fleet, runs / "ampere", runs / "both", runs / "small") == expected
    assert contents(fleet) == before
    assert merged(tmp_path / "again", fleet, fleet, runs / "small") == expected
    assert rows_of(tmp_path / "again/trials.parquet") == rows_of(fleet / "trials.parquet")
    assert kind_of(fleet / "best.parquet") is kind_of(fleet / "trials.parquet") is Kind.TABLE
    assert read_table(fleet / "best.parquet").schema.metadata[VERSION_KEY.encode()] == b"2"


def test_a_faster_time_does_not_beat_what_is_known_better(runs, tmp_path):
    resumed = shutil.copytree(runs / "small", tmp_path / "resumed")
    for number, other in enumerate(
        [
            fleet_run(resumed, "H100", {SMALL: 11}, place=1),
            fleet_run(tmp_path / "refutes", "H100", {SMALL: 11}, place=1, wrong=0),
            fleet_run(tmp_path / "current", "H100", {SMALL: 11}, templates=templates_hash()),
        ]
    ):
        assert merged(tmp_path / str(number), other, runs / "small") == [("H100", 512, 11)]


def test_other_software_is_named_and_other_hardware_of_one_name_is_refused(tmp_path):
    old = fleet_run(tmp_path / "old", "H100", {SMALL: 1}, driver="12.4", sms="132")
    new = fleet_run(tmp_path / "new", "H100", {WIDE: 1}, driver="13.0")
    merged(tmp_path / "out", old, new, notes=(notes := []))
    assert "driver was 12.4 and is 13.0" in notes[0]
    with pytest.raises(TiletuneError, match="sms was 132 and is 60"):
        merged(tmp_path / "no", old, fleet_run(tmp_path / "cut", "H100", {WIDE: 1}, sms="60"))


def test_a_run_of_the_first_release_merges_whole(runs, tmp_path):
    before = contents(FORMAT_1)
    merged(tmp_path / "out", FORMAT_1, runs / "ampere")
    (old, *_), found = rows_of(FORMAT_1 / "best.parquet"), tmp_path / "out/by-gpu"
    assert any(old.items() <= row.items() for row in rows_of(tmp_path / "out/best.parquet"))
    assert read_histories(FORMAT_1) in [read_histories(folder) for folder in found.iterdir()]
    assert contents(FORMAT_1) == before


def test_nothing_is_replaced_and_a_failure_leaves_nothing(runs, fleet, tmp_path, monkeypatch):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("mine")
    before = contents(tmp_path), contents(runs)
    for out in (fleet, tmp_path / "notes", tmp_path / "notes/mine.txt", runs / "both"):
        with pytest.raises(TiletuneError, match="replaces nothing"):
            merged(out, runs / "small")
    for out in (runs / "small", runs / "small/inner"):
        with pytest.raises(TiletuneError, match="would change the input"):
            merged(out, runs / "small", runs / "both")
    with pytest.raises(TiletuneError, match=r"has no study\.journal"):
        merged(tmp_path / "new", runs / "small", tmp_path / "notes")

    def full(folder):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tables, "write_joined_tables", full)
    with pytest.raises(TiletuneError, match="No space left"):
        merged(tmp_path / "new", runs / "small", runs / "ampere")
    assert (contents(tmp_path), contents(runs)) == before
    assert not (tmp_path / "new").exists()


def test_predictions_merge_only_with_predictions(runs, tmp_path):
    guesses = [tmp_path / "a", tmp_path / "b"]
    for folder, run in zip(guesses, ("both", "small"), strict=True):
        folder.mkdir()
        choices = {each.problem: each.winner.kernel for each in read_histories(runs / run)}
        table = tables.predicted_table(choices, {"arch": "sm90"})
        tables.write_table(table, folder / "best.predicted.parquet")
    for _ in range(2):
        merge_runs(guesses, tmp_path / "out", print)
    rows = rows_of(tmp_path / "out/best.predicted.parquet")
    assert [(row["n"], row["measured"]) for row in rows] == [(512, False), (1024, False)]
    assert rows[0]["config"] == read_histories(runs / "small")[0].winner.kernel.config
    with pytest.raises(TiletuneError, match="never run"):
        tiletune.load(tmp_path / "out")
    with pytest.raises(TiletuneError, match="cannot join measured runs"):
        merged(tmp_path / "mixed", runs / "small", guesses[0])


def test_a_look_up_is_of_one_gpu(fleet):
    for path in (fleet, fleet / "best.parquet", shutil.copy(fleet / "best.parquet", fleet / "c")):
        assert tiletune.load(path, device="h100").lookup(SMALL)["time_us"] == 10
        assert tiletune.load(path, device="A100").lookup(WIDE) is None
        with pytest.raises(TiletuneError, match="device=NAME"):
            tiletune.load(path).lookup(SMALL)
    with pytest.raises(TiletuneError, match="must name one of"):
        tiletune.load(fleet, device="100")


def test_work_for_one_gpu_is_sent_to_its_folder(fleet):
    for work in (Store, read_histories):
        with pytest.raises(TiletuneError, match=r"by-gpu/a100-sm80 or .*by-gpu/h100-sm90"):
            work(fleet)


@pytest.mark.slow
def test_the_commands_read_a_merged_folder(runs, tune, tmp_path):
    done = tune("merge", runs / "both", runs / "ampere", "--out", "fleet")
    assert re.findall(r"timed on (\w+)", done.stdout) == ["A100", "H100"]
    assert tune("show", "fleet").stdout == done.stdout
    assert tune("replay", "fleet", "--out", "copy").stdout == done.stdout
    assert "H100 (sm90):" in tune("show", "fleet", "--trials").stdout
    assert "by-gpu/a100-sm80" in tune("export", "fleet", "--format", "header").stderr

    fleet_run(tmp_path / "fleet/by-gpu/a100-sm80", "A100", {WIDE: 7}, arch="sm80")
    rows = json.loads(tune("export", "fleet", "--format", "json").stdout)
    assert [row["time_us"] for row in rows] == [5, 7, 12, 20]
    assert tune("replay", "fleet").returncode == 0
    assert rows_of(tmp_path / "fleet/best.parquet") == rows

    assert tune("report", "fleet").returncode == 0
    page = (tmp_path / "fleet/report.html").read_text()
    assert re.findall(r"tried on (\w+)", page) == ["A100", "H100"]
    assert all(page.count(f'id="{to}"') == 1 for to in re.findall(r'<a href="#([^"]+)"', page))
