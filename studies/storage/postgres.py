"""Studies in PostgreSQL, through Optuna's `RDBStorage`. Importing this needs psycopg."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psycopg
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.pool import StaticPool

from tiletune.codegen.cache import content_hash
from tiletune.errors import TiletuneError
from tiletune.formats.run_folder import STUDY_FORMAT, require_known_format
from tiletune.studies.storage.backend import StoredStudy, StudyBackend
from tiletune.studies.storage.decoding import HEADER, MALFORMED, RECORD, decode_trial
from tiletune.studies.storage.environments import GPU_KEYS, other_gpu

_SET_UP_LOCK = 0x74696C65
# The server must notice a machine that vanished, or that run's lock would stay for hours.
_SETTINGS = (
    "SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4"
)
_DEFAULTS = {"connect_timeout": "10", "tcp_user_timeout": "60000", "application_name": "tiletune"}


class Database(StudyBackend):
    """The studies of one target and GPU model, held by one run at a time.

    Optuna gets the very connection that holds the lock, so no write can outlive the lock. The URL
    goes to the driver and nowhere else: no message and no file may hold its password.
    """

    def __init__(
        self, url: str, environment: Mapping[str, str], note: Callable[[str], None]
    ) -> None:
        self._settings = _parse(url)
        self._environment, self._note = environment, note
        self._place = f"the database {self._settings.get('dbname', '')}".strip()
        self._ids = {}
        with self._errors("cannot connect to"):
            self._connection = psycopg.connect(**self._settings)
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise

    def read(self, like: Mapping[str, StoredStudy] | None = None) -> dict[str, StoredStudy]:
        """The studies of this GPU.

        Release 0.1 kept one study of a problem for each driver and toolchain, under one name. Of
        those, this takes the one that the folder (`like`) has, or else the newest.
        """
        timed = {name: s.attributes[HEADER] for name, s in (like or {}).items() if s.trials}
        studies: dict[str, StoredStudy] = {}
        elsewhere = ""
        try:
            with self._errors("cannot use"):
                for study in self._storage.get_all_studies():
                    if (header := study.user_attrs.get(HEADER)) is None:
                        continue
                    name, theirs = study.study_name.rpartition(" on ")[0], header["environment"]
                    if changes := other_gpu(theirs, self._environment):
                        elsewhere = changes
                    elif timed.get(name, header)["environment"] == theirs:
                        require_known_format(header["format_version"], self._place, STUDY_FORMAT)
                        self._ids[name] = study._study_id
                        studies[name] = StoredStudy(study.user_attrs)
                for name, stored in studies.items():
                    stored.trials = self._storage.get_all_trials(self._ids[name], deepcopy=False)
                    stored.records = [
                        decode_trial(trial.user_attrs[RECORD], trial.number)
                        for trial in stored.trials
                    ]
        except MALFORMED:
            raise TiletuneError(
                f"a study in {self._place} is damaged; restore it, or use another --storage"
            ) from None
        if elsewhere and not studies:
            self._note(f"Starting apart from the studies in {self._place}: {elsewhere}.")
        return studies

    def close(self) -> None:
        self._connection.close()

    def _stored_name(self, study: str) -> str:
        return f"{study} on {secrets.token_hex(6)}"  # other GPUs have studies of the same problem

    def _set_up(self) -> None:
        with self._errors("cannot use"):
            self._run(_SETTINGS)
            self._run("SELECT pg_advisory_lock(%s)", _SET_UP_LOCK)
        with self._errors("cannot make Optuna's tables in"):
            engine = {"creator": lambda: self._connection, "poolclass": StaticPool}
            self._storage = RDBStorage("postgresql+psycopg://", engine)
        gpu = json.dumps([self._environment.get(key) for key in GPU_KEYS])
        with self._errors("cannot use"):
            self._run("SELECT pg_advisory_unlock(%s)", _SET_UP_LOCK)
            locked = self._run("SELECT pg_try_advisory_lock(%s)", int(content_hash(gpu)[:12], 16))
        if not locked:
            raise TiletuneError(
                f"another run on the same kind of GPU is using {self._place}; wait for it, or use "
                f"another --storage"
            )

    def _run(self, statement: str, *values: int) -> bool:
        """Commit a statement, and say whether it answered true."""
        cursor = self._connection.execute(statement, values or None)
        answer = cursor.fetchone() if cursor.description else None
        self._connection.commit()
        return answer == (True,)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._errors("cannot use"):
            yield

    @contextmanager
    def _errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, SQLAlchemyError, StorageInternalError, RuntimeError) as error:
            original = error.__cause__ if isinstance(error, StorageInternalError) else None
            cause = " ".join(str(original or error).partition("\n")[0].split())
            message = f"{what} {self._place}: {cause.rstrip('.')}"
            if password := self._settings.get("password"):
                message = message.replace(password, "***")
            raise TiletuneError(
                f"{message}. Check --storage and the server; the same command resumes"
            ) from None


def _parse(url: str) -> dict[str, Any]:
    """The settings in a URL. libpq would quote a bad one, and take the end of `p@ss` for a host."""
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
