"""Studies in PostgreSQL, in Optuna's tables. Importing this needs psycopg.

Optuna makes the tables and checks their version. Its own writes take three statements for each
parameter, longer than a trial, so a whole trial is inserted here by one.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.exc import SQLAlchemyError

from tiletune.codegen.cache import content_hash
from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import require_known_format
from tiletune.studies.storage.backend import HEADER, MALFORMED, SavedStudy, SavedTrial
from tiletune.studies.storage.resume import differences

_SET_UP_LOCK = 0x74696C65
# The server must notice a machine that vanished, or that run's lock would stay for hours.
_SETTINGS = (
    "SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4"
)
_DEFAULTS = {"connect_timeout": "10", "tcp_user_timeout": "60000", "application_name": "tiletune"}

_ATTRIBUTES = """
    SELECT study_name, study_id, key, value_json FROM studies
    LEFT JOIN study_user_attributes USING (study_id) WHERE study_name LIKE %s ORDER BY study_id"""
_HEADERS = "SELECT value_json FROM study_user_attributes WHERE key = %s ORDER BY study_id DESC"
_TRIALS = """
    SELECT value_json,
        (SELECT json_agg(json_build_array(param_name, param_value, distribution_json)
            ORDER BY param_id) FROM trial_params WHERE trial_id = trials.trial_id)
    FROM trials JOIN trial_user_attributes USING (trial_id)
    WHERE study_id = %s AND key = 'record' ORDER BY number"""
_CREATE = """
    WITH study AS (INSERT INTO studies (study_name) VALUES (%s) RETURNING study_id)
    INSERT INTO study_directions (direction, study_id, objective)
    SELECT 'MINIMIZE', study_id, 0 FROM study RETURNING study_id"""
_SET = """
    INSERT INTO study_user_attributes (study_id, key, value_json) VALUES (%s, %s, %s)
    ON CONFLICT (study_id, key) DO UPDATE SET value_json = excluded.value_json"""
_ADD = """
    WITH trial AS (
        INSERT INTO trials (number, study_id, state, datetime_start, datetime_complete)
        VALUES (%(number)s, %(study)s, %(state)s, timezone('utc', now()), timezone('utc', now()))
        RETURNING trial_id
    ), score AS (
        INSERT INTO trial_values (trial_id, objective, value, value_type)
        SELECT trial_id, 0, %(value)s::float8, 'FINITE' FROM trial
        WHERE %(value)s::float8 IS NOT NULL
    ), parameters AS (
        INSERT INTO trial_params (trial_id, param_name, param_value, distribution_json)
        SELECT * FROM trial, unnest(%(names)s::text[], %(params)s::float8[], %(ranges)s::text[])
    )
    INSERT INTO trial_user_attributes (trial_id, key, value_json)
    SELECT trial_id, 'record', %(record)s FROM trial"""


class Database:
    """One environment's studies, held by one run at a time. Other environments have their own.

    The URL goes to the driver and nowhere else: no message and no file may hold its password.
    """

    def __init__(
        self, url: str, environment: Mapping[str, str], note: Callable[[str], None]
    ) -> None:
        self._settings = _parse(url)
        self._environment, self._note = environment, note
        self._place = f"the database {self._settings.get('dbname', '')}".strip()
        identity = content_hash(json.dumps(dict(environment), sort_keys=True))[:12]
        self._suffix = f" on {identity}"
        self._ids: dict[str, int] = {}
        with self._errors("cannot connect to"):
            self._connection = psycopg.connect(**self._settings, autocommit=True)
        try:
            self._set_up(int(identity, 16))
        except BaseException:
            self.close()
            raise

    def read(self) -> dict[str, SavedStudy]:
        studies: dict[str, SavedStudy] = {}
        try:
            for name, identity, key, value in self._run(_ATTRIBUTES, ["%" + self._suffix]):
                self._ids[name := name.removesuffix(self._suffix)] = identity
                if key is not None:
                    studies.setdefault(name, SavedStudy()).attributes[key] = json.loads(value)
            for name, study in studies.items():
                require_known_format(study.attributes[HEADER]["format_version"], Path(name))
                for record, rows in self._run(_TRIALS, [self._ids[name]]):
                    params = {key: float(value) for key, value, _ in rows or ()}
                    ranges = {key: text for key, _, text in rows or ()}
                    study.add(json.loads(record), params, ranges)
            if not studies and (others := self._run(_HEADERS + " LIMIT 1", [HEADER])):
                changes = differences(json.loads(others[0][0])["environment"], self._environment)
                self._note(f"Starting apart from the studies in {self._place}: {changes}.")
        except MALFORMED:
            raise TiletuneError(
                f"a study in {self._place} is damaged; restore it, or use another --storage"
            ) from None
        return studies

    def set_attribute(self, study: str, key: str, value: Any) -> None:
        if study not in self._ids:
            self._ids[study] = self._run(_CREATE, [study + self._suffix])[0][0]
        self._run(_SET, [self._ids[study], key, json.dumps(value)])

    def add_trial(self, study: str, trial: SavedTrial) -> None:
        values = {
            "study": self._ids[study],
            "number": trial.record.number,
            "state": trial.state.name,
            "value": trial.value,
            "names": list(trial.params),
            "params": [float(value) for value in trial.params.values()],
            "ranges": [trial.distributions[name] for name in trial.params],
            "record": json.dumps(asdict(trial.record)),
        }
        self._run(_ADD, values)

    def close(self) -> None:
        self._connection.close()

    def _set_up(self, lock: int) -> None:
        self._run(_SETTINGS)
        self._run("SELECT pg_advisory_lock(%s)", [_SET_UP_LOCK])
        with self._errors("cannot make Optuna's tables in"):
            connect = {"creator": lambda: psycopg.connect(**self._settings)}
            optuna.storages.RDBStorage("postgresql+psycopg://", connect).engine.dispose()
        self._run("SELECT pg_advisory_unlock(%s)", [_SET_UP_LOCK])
        if not self._run("SELECT pg_try_advisory_lock(%s)", [lock])[0][0]:
            raise TiletuneError(
                f"another run on the same kind of GPU is using {self._place}; wait for it, or use "
                f"another --storage"
            )

    def _run(self, statement: str, values: Any = None) -> list[tuple[Any, ...]]:
        with self._errors("cannot use"):
            cursor = self._connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else []

    @contextmanager
    def _errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, SQLAlchemyError, RuntimeError) as error:
            cause = " ".join(str(error).partition("\n")[0].split())
            message = f"{what} {self._place}: {cause.rstrip('.')}"
            if password := self._settings.get("password"):
                message = message.replace(password, "***")
            raise TiletuneError(
                f"{message}. Check --storage and the server; the same command resumes"
            ) from None


def _parse(url: str) -> dict[str, Any]:
    """libpq's complaints quote the URL, and it takes the end of `p@ss` for a host's name."""
    found = re.fullmatch(r"postgres(?:ql)?(?:\+\w+)?://((?:[^@/?]*@)?[^@]*)", url)
    try:
        if found:
            return _DEFAULTS | conninfo_to_dict(f"postgresql://{found[1]}")
    except (psycopg.Error, ValueError):
        pass
    raise TiletuneError(
        "--storage is malformed; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with any "
        "@ / ? or % in the password as %40 %2F %3F or %25"
    )
