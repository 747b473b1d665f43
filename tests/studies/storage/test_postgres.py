"""Studies in PostgreSQL. `.ci/services pytest` starts a server; without one most of these skip."""

import socket
from contextlib import closing

import pytest
from databases import database
from synthetic import ENVIRONMENT, NARROWED, TARGET, SyntheticEvaluator

from tiletune import Problem, TiletuneError
from tiletune.space.families import legal_spaces
from tiletune.studies.search.progress import Progress
from tiletune.studies.search.scheduler import run_searches
from tiletune.studies.search.strategy import Strategy
from tiletune.studies.storage.store import Store, read_histories

psycopg = pytest.importorskip("psycopg")
__all__ = ["database"]
pytestmark = pytest.mark.slow

PROBLEM = Problem.experts(256, 1024, 512, 16, name="'; DROP TABLE trials; --")


def connect(url, environment=ENVIRONMENT, note=print):
    from tiletune.studies.storage.postgres import Database

    return closing(Database(url, environment, note))


def search(folder, url, trials, evaluator=None, environment=ENVIRONMENT, note=print, seed=0):
    evaluator = evaluator or SyntheticEvaluator()
    with connect(url, environment, note) as log, Store(folder) as store:
        store.require_environment(environment)
        store.mirror(log)
        searches = Strategy(trials, "random", seed).searches(
            {PROBLEM: legal_spaces(PROBLEM, TARGET, narrowed=NARROWED)},
            TARGET.typical,
            lambda problem: store.study(problem, environment, 10.0),
        )
        run_searches(searches, [evaluator], Progress())
    return len(evaluator.evaluated)


def test_a_study_resumes_from_the_database_alone_and_fills_the_folder(database, tmp_path):
    assert search(tmp_path / "a", database, 10) == 10
    assert search(tmp_path / "b", database, 10) == 0
    assert read_histories(tmp_path / "b") == read_histories(tmp_path / "a")
    assert (tmp_path / "b/best.parquet").exists()
    assert search(tmp_path / "b", database, 15) == 5
    assert search(tmp_path / "a", database, 15) == 0
    assert read_histories(tmp_path / "a") == read_histories(tmp_path / "b")


def test_a_folder_moves_into_a_database_unless_they_disagree(database, tmp_path):
    def empty():
        with psycopg.connect(database) as connection:
            connection.execute("TRUNCATE studies CASCADE")

    search(tmp_path / "a", database, 5)
    empty()
    assert search(tmp_path / "a", database, 5) == search(tmp_path / "b", database, 5) == 0
    empty()
    search(tmp_path / "c", database, 5, seed=1)
    with pytest.raises(TiletuneError, match="hold different trials"):
        search(tmp_path / "a", database, 5)


def test_each_gpu_has_its_own_studies_and_its_own_lock(database, tmp_path):
    search(tmp_path / "a", database, 4)
    said = []
    with connect(database):
        with pytest.raises(TiletuneError, match="another run"):
            connect(database)
        other = ENVIRONMENT | {"device": "another GPU"}
        assert search(tmp_path / "b", database, 4, environment=other, note=said.append) == 4
    assert "device was a made-up GPU and is another GPU" in said[0]


def test_a_new_driver_goes_on_in_the_same_database_with_the_old_times_apart(database, tmp_path):
    old, new = ENVIRONMENT | {"driver": "12.8"}, ENVIRONMENT | {"driver": "13.0"}
    search(tmp_path / "a", database, 4, environment=old)
    search(tmp_path / "b", database, 3, environment=new)
    assert search(tmp_path / "a", database, 3, environment=new) == 0
    (history,) = read_histories(tmp_path / "a")
    assert [(h.environment, len(h.screened)) for h in (*history.earlier, history)] == [
        (old, 4),
        (new, 3),
    ]


def test_a_lost_connection_stops_the_run_and_loses_nothing(database, tmp_path):
    class Cutting(SyntheticEvaluator):
        def evaluate(self, *arguments):
            if len(self.evaluated) == 3:
                with psycopg.connect(database) as connection:
                    connection.execute(
                        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                        "WHERE application_name = 'tiletune' AND datname = current_database()"
                    )
            return super().evaluate(*arguments)

    with pytest.raises(TiletuneError, match="the same command resumes"):
        search(tmp_path, database, 8, Cutting())
    assert search(tmp_path, database, 8) == 5


def test_a_wrong_password_is_not_repeated(database):
    with pytest.raises(TiletuneError, match="authentication failed") as raised:
        connect(f"postgresql://tiletune:hunter2@{database.partition('@')[2]}")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@{}/db",
        "postgresql+psycopg2://me:hunter%32@{}/db",
        "postgres://me@{}/db?password=hunter2",
        "postgresql://me:p@hunter2@{}/db",
        "postgresql://me:p/hunter2@{}/db",
        "postgresql://me:hunter2%zz@{}/db",
        "postgresql://me:hunter2@{}/db?colour=red",
        "mysql://me:hunter2@{}/db",
        "me:hunter2@{}",
    ],
)
def test_no_complaint_holds_the_password(url):
    with socket.socket() as closed, pytest.raises(TiletuneError, match="--storage") as raised:
        closed.bind(("127.0.0.1", 0))
        connect(url.format(f"127.0.0.1:{closed.getsockname()[1]}"))
    assert "hunter" not in str(raised.value)
    assert raised.value.__context__ is None or raised.value.__suppress_context__
