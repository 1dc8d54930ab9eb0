"""The tables of an agent's store, in SQLite or PostgreSQL."""

from __future__ import annotations

import contextlib
import json
import os
import reprlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cbwk_jax.data.events import Event, Id

BATCH = 1000  # events in one read
_WAIT = 30  # seconds, for another worker's lock or a silent server
_POLL = 0.0005  # seconds
# A server that forks from C runs no hooks. Closing these would close them for the parent too.
_INHERITED: list[Any] = []
_COLUMNS = "SELECT number, kind, time, id, data, payload FROM cbwk_events"
_STATEMENTS = {
    "since": f"{_COLUMNS} WHERE number >= :number ORDER BY number LIMIT :limit",
    "of id": f"{_COLUMNS} WHERE id = :id ORDER BY number",
    "append": "INSERT INTO cbwk_events (number, kind, time, id, data, payload) "
    "VALUES (:number, :kind, :time, :id, :data, :payload)",
    "snapshot number": "SELECT number FROM cbwk_snapshots WHERE policy = :policy",
    "snapshot": "SELECT number, agent FROM cbwk_snapshots WHERE policy = :policy",
    "keep": "INSERT INTO cbwk_snapshots (policy, number, agent) VALUES (:policy, :number, :agent) "
    "ON CONFLICT (policy) DO UPDATE SET number = excluded.number, agent = excluded.agent",
}
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
# Each takes the one lock under which events are added.
_LOCKS = {
    "sqlite": "BEGIN IMMEDIATE",
    "postgresql": f"{_BEGIN}; SELECT 1 FROM cbwk_events WHERE number = 0 FOR UPDATE",
}
_LOCKS_TO_CREATE = _LOCKS | {"postgresql": f"{_BEGIN}; SELECT pg_advisory_xact_lock(1667397483)"}
_HAS_TABLES = {
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name = 'cbwk_events'",
    "postgresql": "SELECT 1 WHERE to_regclass('cbwk_events') IS NOT NULL",
}
_SESSIONS = {
    "sqlite": ["PRAGMA synchronous = NORMAL"],
    # A worker that freezes while it has the lock must not stop the others for good.
    "postgresql": [
        f"SET lock_timeout = '{_WAIT}s'",
        f"SET idle_in_transaction_session_timeout = '{2 * _WAIT}s'",
    ],
}


def is_store(place: Any) -> bool:
    """Only SQLite may look at the file, since closing another handle on it would drop its locks."""
    if isinstance(place, str) and "://" in place:
        return True
    if not (isinstance(place, str | os.PathLike) and os.path.isfile(place)):
        return False
    try:
        with contextlib.closing(sqlite3.connect(place)) as connection:
            return connection.execute("PRAGMA page_count").fetchone()[0] > 0
    except sqlite3.Error as error:
        return error.sqlite_errorname not in ("SQLITE_NOTADB", "SQLITE_CANTOPEN")


def _url(place: Any) -> Any:
    import sqlalchemy as sql

    advice = "store must be a file's path or a URL like postgresql://user@host/database"
    if not isinstance(place, str | os.PathLike):
        raise TypeError(f"{advice}, got {reprlib.repr(place)}")
    if isinstance(place, str) and "://" in place:
        try:
            url = sql.make_url(place)
        except (sql.exc.ArgumentError, ValueError):
            raise ValueError(advice) from None
        if url.get_backend_name() in ("postgresql", "postgres"):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() != "sqlite" or not url.database:
            raise ValueError(f"{advice}, got one for {url.get_backend_name()!r}")
        place = url.database
    return sql.URL.create("sqlite", database=str(Path(place).expanduser().absolute()))


def _tables() -> Any:
    import sqlalchemy as sql

    tables, number = sql.MetaData(), sql.BigInteger().with_variant(sql.Integer(), "sqlite")
    sql.Table(
        "cbwk_events",
        tables,
        sql.Column("number", number, primary_key=True, autoincrement=False),
        sql.Column("kind", sql.Text, nullable=False),
        sql.Column("time", sql.Double, nullable=False),
        sql.Column("id", sql.Text, index=True),
        sql.Column("data", sql.Text, nullable=False),
        sql.Column("payload", sql.LargeBinary),
    )
    sql.Table(
        "cbwk_snapshots",
        tables,
        sql.Column("policy", sql.Text, primary_key=True),
        sql.Column("number", number, nullable=False),
        sql.Column("agent", sql.LargeBinary, nullable=False),
    )
    return tables


def event_of(row: Sequence[Any]) -> Event:
    _, kind, when, id, data, payload = row
    return Event(kind, when, id and json.loads(id), json.loads(data), payload)


class Database:
    """One connection, opened when it is needed. Any failure closes it, and raises OSError."""

    def __init__(self, place: Any) -> None:
        import sqlalchemy as sql

        url = _url(place)
        self._kind = url.get_backend_name()
        options: dict[str, Any] = {"poolclass": sql.NullPool, "isolation_level": "AUTOCOMMIT"}
        if self._kind == "sqlite":
            self.name, given = str(place), {"timeout": 0, "check_same_thread": False}
            options["paramstyle"] = "named"
        else:
            self.name = str(url.set(drivername="postgresql", query={}))  # it hides the password
            waits = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 1000 * _WAIT}
            given = {name: value for name, value in waits.items() if name not in url.query}
        try:
            self._engine = sql.create_engine(url, connect_args=given, **options)
        except ImportError:
            raise ImportError('PostgreSQL needs pip install "cbwk-jax[postgresql]"') from None
        self._sql = {k: str(sql.text(x).compile(self._engine)) for k, x in _STATEMENTS.items()}
        self._connection: Any = None
        self._cursor: Any = None
        self._process = os.getpid()
        self._errors = (sql.exc.SQLAlchemyError, self._engine.dialect.loaded_dbapi.Error)

    def close(self) -> None:
        """It also ends a transaction, unwritten."""
        connection, self._connection, self._cursor = self._connection, None, None
        if connection is not None and self._process == os.getpid():
            connection.invalidate()
        elif connection is not None:
            _INHERITED.append(connection)

    def _failure(self, error: Exception) -> OSError:
        self.close()
        cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
        return OSError(f"could not use the store {self.name}: {cause}")

    def _connect(self) -> None:
        self.close()
        self._connection, self._process = self._engine.connect(), os.getpid()
        cursor = self._connection.connection.cursor()
        for setting in _SESSIONS[self._kind]:
            cursor.execute(setting)
        self._cursor = cursor

    def _run(self, statement: str, values: Any = None) -> Any:
        """On the driver's own cursor, since SQLAlchemy's layer would double an agent's time.

        SQLite's own wait for a lock sleeps so long that busy workers would starve the others.
        """
        deadline = None
        while True:
            try:
                if self._cursor is None or self._process != os.getpid():
                    self._connect()
                if values is None:
                    return self._cursor.execute(statement)
                self._cursor.execute(statement, values)
                return self._cursor.fetchall() if self._cursor.description else None
            except self._errors as error:
                deadline = deadline or time.monotonic() + _WAIT
                is_busy = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
                if not is_busy or time.monotonic() > deadline:
                    raise self._failure(error) from None
                time.sleep(_POLL)

    def lock(self) -> None:
        """Begin a transaction. A connection that was lost while it lay idle is opened again."""
        if self._cursor is not None and self._kind == "postgresql":
            with contextlib.suppress(OSError):
                self._run(_LOCKS[self._kind])
                return
        self._run(_LOCKS[self._kind])

    def commit(self) -> None:
        self._run("COMMIT")

    def since(self, number: int, limit: int = BATCH) -> list[Any]:
        """Rows, from this event on."""
        return self._run(self._sql["since"], {"number": number, "limit": limit})

    def events(self) -> Iterator[Event]:
        number = 0
        while rows := self.since(number):
            yield from map(event_of, rows)
            number = rows[-1][0] + 1

    def events_of(self, id: Id) -> list[Event]:
        return list(map(event_of, self._run(self._sql["of id"], {"id": json.dumps(id)})))

    def append(self, number: int, event: Event) -> None:
        kind, when, id, data, payload = event
        row = {"number": number, "kind": kind, "time": when, "payload": payload}
        row["id"], row["data"] = None if id is None else json.dumps(id), json.dumps(data)
        self._run(self._sql["append"], row)

    def snapshot_number(self, policy: str) -> int:
        rows = self._run(self._sql["snapshot number"], {"policy": policy})
        return rows[0][0] if rows else 0

    def snapshots(self, policy: str) -> list[tuple[int, bytes]]:
        """The policy's one snapshot, if it has any, with the number of its last event."""
        return self._run(self._sql["snapshot"], {"policy": policy})

    def keep_snapshot(self, policy: str, number: int, agent: bytes) -> None:
        self._run(self._sql["keep"], {"policy": policy, "number": number, "agent": agent})

    def start(self) -> Event | None:
        """The first event, if an agent has been here. It creates nothing."""
        if self._kind == "sqlite" and not os.path.exists(self._engine.url.database or ""):
            return None
        has_tables = self._run(_HAS_TABLES[self._kind], {})
        return next(map(event_of, self.since(0, 1)), None) if has_tables else None

    def create(self, events: Sequence[Event]) -> None:
        """Make the tables with these first events, unless another worker just has."""
        if self._kind == "sqlite":
            self._run("PRAGMA journal_mode = WAL", {})
        self._run(_LOCKS_TO_CREATE[self._kind])
        try:
            _tables().create_all(self._connection)
        except self._errors as error:
            raise self._failure(error) from None
        if not self.since(0, 1):
            for number, event in enumerate(events):
                self.append(number, event)
        self.commit()
