"""The `database` fixture: the URL of an empty PostgreSQL database."""

import os
import uuid

import pytest


@pytest.fixture
def database():
    psycopg = pytest.importorskip("psycopg")
    server = os.environ.get("TILETUNE_TEST_STORAGE") or pytest.skip("needs a PostgreSQL server")
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield f"{server.rpartition('/')[0]}/{name}"
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
