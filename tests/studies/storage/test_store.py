"""What a folder keeps, and what it refuses."""

import itertools
import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from kills import survive
from runs import wait_until
from synthetic import ENVIRONMENT, SyntheticEvaluator, run_synthetic

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.codegen.cache import Cache
from tiletune.studies.replay.rebuild import replay
from tiletune.studies.storage import checkpoints, tables
from tiletune.studies.storage.archive import SUFFIX, load_histories, write_recording
from tiletune.studies.storage.store import Store, read_histories

EXPERTS = Problem.experts(256, 1024, 512, 16)
KEPT = sorted((Path(__file__).parents[2] / "fixtures").glob("format-*/study.journal"))


@pytest.mark.slow
def test_a_journal_torn_anywhere_resumes_with_every_trial_once(tmp_path):
    run_synthetic(tmp_path, [EXPERTS], trials=4, sampler="random")
    (whole,), journal = read_histories(tmp_path), tmp_path / "study.journal"
    content = journal.read_bytes()
    ends = [index + 1 for index, byte in enumerate(content) if byte == ord("\n")]
    for size in [0, 7, *ends, *(end - 1 for end in ends), ends[3] + 9]:
        journal.write_bytes(content[:size])
        kept = content[: content[:size].rfind(b"\n") + 1].count(b'"record"')
        rest = run_synthetic(tmp_path, [EXPERTS], trials=4, sampler="random")
        assert len(rest.evaluated) == 4 - kept
        assert read_histories(tmp_path) == [whole]


def test_a_doubled_or_a_lost_line_is_found(tmp_path):
    run_synthetic(tmp_path, [EXPERTS], trials=4)
    lines = (tmp_path / "study.journal").read_text().splitlines(keepends=True)
    for changed in ([*lines[:3], *lines[2:]], [*lines[:3], *lines[4:]]):
        (tmp_path / "study.journal").write_text("".join(changed))
        with pytest.raises(TiletuneError, match="damaged at line 4"):
            Store(tmp_path)


def _paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from _paths(value[key], (*path, key))


DAMAGE = [None, -1, 0, 1, 99, 10**30, 0.5, "../x", [], {}, [[]]]


def _damage(journal, data, spared=lambda path: False):
    """The text of a journal in which one value was replaced."""
    lines = journal.read_text().splitlines()
    number = data.draw(st.integers(0, len(lines) - 1))
    place = entry = json.loads(lines[number])
    *parents, key = data.draw(st.sampled_from([p for p in _paths(entry) if not spared(p)]))
    for parent in parents:
        place = place[parent]
    place[key] = data.draw(st.sampled_from(DAMAGE))
    lines[number] = json.dumps(entry)
    return "\n".join(lines) + "\n"


def _assert_refused_or_same_winners(sound, damaged, folder, columns):
    (folder / "study.journal").write_text(damaged)
    try:
        found = tables.best_table(read_histories(folder))
    except TiletuneError as error:
        assert "damaged" in str(error) or "format version" in str(error)
    else:
        expected = tables.best_table(read_histories(sound))
        assert found.select(columns).to_pylist() == expected.select(columns).to_pylist()


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    run_synthetic(folder := tmp_path_factory.mktemp("sound"), [EXPERTS], 5, sampler="random")
    return folder


@pytest.mark.slow
@settings(suppress_health_check=list(HealthCheck), max_examples=150)
@given(st.data())
def test_a_damaged_value_is_refused_or_changes_no_winner_and_no_time(sound, tmp_path, data):
    damaged = _damage(sound / "study.journal", data)
    columns = ["m", "n", "k", "config", "kernel", "kernel_hash", "time_us", "speedup"]
    _assert_refused_or_same_winners(sound, damaged, tmp_path, columns)


@pytest.mark.slow
@settings(suppress_health_check=list(HealthCheck), max_examples=150)
@given(st.data())
def test_nor_does_it_change_a_winner_in_a_journal_without_checksums(tmp_path, data):
    """Without a checksum, nothing can tell a final's time from another possible time."""

    def is_final_time(path):
        return "finals" in path and ("drift" in path or "samples_us" in path[:-1])

    damaged = _damage(KEPT[0], data, spared=is_final_time)
    _assert_refused_or_same_winners(KEPT[0].parent, damaged, tmp_path, ["m", "n", "k", "config"])


def test_the_tables_follow_a_run_that_is_still_going(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "FIRST_S", 0.01)

    class Watching(SyntheticEvaluator):
        def compare(self, problem, configs):
            wait_until((tmp_path / "best.parquet").exists, seconds=30)
            self.seen = pd.read_parquet(tmp_path / "best.parquet")
            return super().compare(problem, configs)

    evaluator = run_synthetic(tmp_path, [EXPERTS], trials=8, evaluator=Watching())
    assert evaluator.seen["baseline"].isna().all()
    assert pd.read_parquet(tmp_path / "best.parquet")["baseline"].notna().all()
    assert {path.name for path in tmp_path.glob(".*")} <= {".lock"}


@contextmanager
def _interrupt_at(moment):
    """Ctrl-C at the nth step of a change where Python would see it: around a call."""
    steps = itertools.count()

    def watch(frame, event, argument):
        changing = frame.f_code.co_qualname.startswith(("Study.", "JournalFile.append_logs"))
        if changing and event != "c_call" and next(steps) == moment:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.slow
def test_wherever_a_change_is_interrupted_the_tables_are_the_journals(tmp_path):
    run_synthetic(tmp_path / "source", [EXPERTS], trials=2, sampler="random")
    write_recording(read_histories(tmp_path / "source"), source := tmp_path / f"source{SUFFIX}")
    states = set()
    for moment in itertools.count():
        out = tmp_path / str(moment)
        try:
            with _interrupt_at(moment):
                replay(source, out)
            break
        except KeyboardInterrupt:
            journal = out / "study.journal"
        if journal.exists() and b'"record"' in journal.read_bytes():
            (kept,) = read_histories(out)
            states.add((len(kept.screened), len(kept.finals)))
            assert pq.read_table(out / "trials.parquet") == tables.trials_table([kept])
            assert pq.read_table(out / "best.parquet") == tables.best_table([kept])
        replay(source, out)
        assert read_histories(out) == load_histories(source)
    assert states == {(1, 0), (2, 0), (2, 1)}


@pytest.mark.slow
def test_threads_share_a_store(tmp_path):
    problems = [Problem.experts(m, 1024, 512, 16) for m in range(16, 144, 16)]
    evaluators = [SyntheticEvaluator() for _ in range(4)]
    run_synthetic(tmp_path, problems, trials=10, evaluator=evaluators, sampler="random")
    saved = {(h.problem, t.kernel.config) for h in read_histories(tmp_path) for t in h.screened}
    assert saved == {(p, config.key) for each in evaluators for p, config in each.evaluated}
    assert len(saved) == 80


@pytest.mark.slow
def test_a_kill_at_a_random_moment_loses_and_doubles_nothing(tmp_path):
    problems = [Problem.experts(m, 1024, 512, 16) for m in range(16, 112, 16)]
    run_synthetic(tmp_path / "source", problems, trials=60, sampler="random")
    write_recording(read_histories(tmp_path / "source"), source := tmp_path / f"source{SUFFIX}")
    words = ["replay", str(source), "--sampler", "random", "--trials", "60"]
    undisturbed, killed = survive(1, words, tmp_path)
    assert killed == undisturbed


def test_a_study_without_a_trial_does_not_bind_the_folder(tmp_path):
    with Store(tmp_path) as store:
        store.study(EXPERTS, ENVIRONMENT | {"device": "another"}, 1.0)
    run_synthetic(tmp_path, [EXPERTS], trials=2)
    assert [history.environment for history in read_histories(tmp_path)] == [ENVIRONMENT]


def test_a_damaged_table_is_named_and_rebuilt(tmp_path):
    run_synthetic(tmp_path, [EXPERTS], trials=3, sampler="random")
    table = tmp_path / "best.parquet"
    table.write_bytes(table.read_bytes()[:500])
    with pytest.raises(TiletuneError, match="tune replay"):
        tiletune.load(tmp_path)
    broken = table.read_bytes()
    replay(tmp_path)
    assert tiletune.load(tmp_path).lookup(EXPERTS)["measured"]
    assert (tmp_path / "best.parquet.damaged-1").read_bytes() == broken


@pytest.mark.parametrize("journal", KEPT, ids=lambda path: path.parent.name)
def test_what_an_earlier_release_wrote_still_opens(journal, tmp_path):
    """The fixtures are never changed. A new format adds a folder."""
    rebuilt = replay(journal.parent, tmp_path).to_pylist()
    assert len(tiletune.load(journal.parent)) == len(rebuilt) > 0
    for kept, row in zip(
        pq.read_table(journal.with_name("best.parquet")).to_pylist(), rebuilt, strict=True
    ):
        assert kept.items() <= row.items()


def test_a_newer_format_is_refused_by_name(tmp_path):
    shutil.copytree(KEPT[0].parent, tmp_path, dirs_exist_ok=True)
    journal, table = tmp_path / "study.journal", pq.read_table(tmp_path / "best.parquet")
    newer = journal.read_text().replace('"format_version":1', '"format_version":99')
    journal.write_text(newer.replace('"record"', '"renamed"'))
    metadata = table.schema.metadata | {b"tiletune.format_version": b"99"}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "best.parquet")
    for opening in (Store, tiletune.load):
        with pytest.raises(TiletuneError, match=r"format version 99.*upgrade tiletune"):
            opening(tmp_path)


def test_a_finished_run_writes_lost_tables_again(tmp_path):
    run_synthetic(tmp_path, [EXPERTS], trials=2)
    (tmp_path / "best.parquet").unlink()
    with Store(tmp_path) as store:
        store.study(EXPERTS, ENVIRONMENT, 10.0)
    assert len(tiletune.load(tmp_path)) == 1


def test_too_many_problems_are_refused_before_anything_is_done(tmp_path):
    with pytest.raises(TiletuneError, match="more than 10,000 problems"):
        tiletune.tune([EXPERTS] * 10_001, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_no_name_leads_out_of_the_cache(tmp_path):
    cache, sound = Cache(tmp_path / "cache"), "0" * 32
    (tmp_path / "outside.json").write_text('{"name": "x", "hash": "../../outside", "message": ""}')
    assert cache.find("../../outside") is None
    entry = {"name": "x", "hash": sound, "library": "../../outside.json"}
    entry |= {"registers": 1, "spill_bytes": 0, "build_s": 0}
    (cache.root / f"kernels/{sound}.json").write_text(json.dumps(entry))
    assert cache.find(sound) is None
    with pytest.raises(TiletuneError, match="arrived damaged"):
        cache.add_files({f"{sound}.so": b"something else"})
