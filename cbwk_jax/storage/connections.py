"""Connections to SQLite and PostgreSQL, each with the lock under which events are added."""

from __future__ import annotations

import contextlib
import os
import re
import sqlite3
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cbwk_jax.storage.places import STORES

WAIT = 30  # seconds, for another worker's lock or a silent server
_POLL = 0.0005  # seconds
_CHECKPOINT_GAP = 250  # events, which fill about 3 MB of SQLite's write-ahead log
_LOCK_CLASS = 0x6362776B  # "cbwk", which keeps our advisory locks apart from other programs'
_AT_LEAST_ON = (
    "SELECT set_config('synchronous_commit', 'on', true) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)
# Cursors inherited through a fork from C, which runs no hooks. Closing one would hurt the parent.
_INHERITED: list[Any] = []


class Connection(ABC):
    """A connection that opens on demand. Any failure closes it and raises OSError.

    Attributes:
        name: Identifies the database in error messages. It holds no password.
        types: The SQL types for an event's number and for bytes.
    """

    name: str
    types: tuple[str, str]
    _error: type[Exception]

    def __init__(self, full_sync: bool) -> None:
        self._full_sync, self._process = full_sync, os.getpid()
        self._cursor: Any = None

    @abstractmethod
    def _connect(self) -> Any:
        """Open the driver's connection, in autocommit mode."""

    @abstractmethod
    def _execute(self, statement: str, values: Sequence[Any] | None) -> None: ...

    @abstractmethod
    def tables(self) -> list[str]:
        """The names of the tables that begin with `cbwk_`. It creates no file or table."""

    @abstractmethod
    def lock(self, table: str) -> None:
        """Begin a transaction during which no other worker can add to this table."""

    def prepare(self) -> None:  # noqa: B027
        """Set the database up before the first write."""

    def commit(self, added: range = range(0)) -> None:
        """End the transaction. `added` has the numbers of its new events."""
        self.run("COMMIT")

    def run(self, statement: str, values: Sequence[Any] | None = None) -> list[Any]:
        """Run a statement with a `?` for each of the `values`. With None, no rows are fetched."""
        try:
            if self._cursor is None or self._process != os.getpid():
                self.close()
                self._cursor, self._process = self._connect().cursor(), os.getpid()
            self._execute(statement, values)
            has_rows = values is not None and self._cursor.description
            return self._cursor.fetchall() if has_rows else []
        except self._error as error:
            self.close()
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> OSError:
        cause = str(error).strip().partition("\n")[0]
        return OSError(f"could not use the store {self.name}: {cause}")

    def close(self) -> None:
        """Close the connection, which rolls back any open transaction."""
        cursor, self._cursor = self._cursor, None
        if cursor is not None and self._process == os.getpid():
            cursor.connection.close()
        elif cursor is not None:
            _INHERITED.append(cursor)


def _execute_when_free(cursor: Any, statement: str, values: Sequence[Any] = ()) -> None:
    """Poll for the lock, since SQLite's own wait sleeps so long that busy workers starve others."""
    deadline = None
    while True:
        try:
            cursor.execute(statement, values)
            return
        except sqlite3.OperationalError as error:
            deadline = deadline or time.monotonic() + WAIT
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
            time.sleep(_POLL)


class SQLite(Connection):
    types, _error = ("INTEGER", "BLOB"), sqlite3.Error

    def __init__(self, path: Path, full_sync: bool) -> None:
        super().__init__(full_sync)
        self._path, self.name = path, str(path)

    def _connect(self) -> Any:
        """On macOS, only `fullfsync` reaches the disk itself."""
        made = sqlite3.connect(self._path, 0, isolation_level=None, check_same_thread=False)
        sync = "FULL" if self._full_sync else "NORMAL"
        for setting in (f"synchronous = {sync}", "fullfsync = ON", "wal_autocheckpoint = 0"):
            _execute_when_free(made, f"PRAGMA {setting}")
        return made

    def _execute(self, statement: str, values: Sequence[Any] | None) -> None:
        _execute_when_free(self._cursor, statement, values or ())

    def tables(self) -> list[str]:
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 'cbwk_*'"
        return [name for (name,) in self.run(query, ())] if self._path.exists() else []

    def prepare(self) -> None:
        """Turn on the write-ahead log at every opening, since a copy from VACUUM INTO has none."""
        self.run("PRAGMA journal_mode = WAL", ())

    def lock(self, table: str) -> None:
        self.run("BEGIN IMMEDIATE")

    def commit(self, added: range = range(0)) -> None:
        self.run("COMMIT")
        if added.start // _CHECKPOINT_GAP != added.stop // _CHECKPOINT_GAP:
            with contextlib.suppress(OSError, sqlite3.Error):  # the next checkpoint catches up
                self._checkpoint()

    def _checkpoint(self) -> None:
        """Checkpoint on a second connection, while this one holds the write lock.

        Before SQLite 3.51.3, a checkpoint that races another connection's commit can lose commits
        (the "WAL-reset bug"). SQLite's automatic checkpoints run after the lock is released.
        """
        self.run("BEGIN IMMEDIATE")
        try:
            with contextlib.closing(self._connect()) as second:
                second.execute("PRAGMA wal_checkpoint(PASSIVE)")
        finally:
            self.run("COMMIT")


class PostgreSQL(Connection):
    """A connection that keeps no session state, since a pooler may share the session."""

    types = "BIGINT", "BYTEA"

    def __init__(self, address: str, full_sync: bool) -> None:
        super().__init__(full_sync)
        try:
            import psycopg
        except ImportError:
            raise ImportError('PostgreSQL needs pip install "cbwk-jax[postgresql]"') from None
        given: Any = None
        with contextlib.suppress(psycopg.Error, ValueError):  # its message quotes the address
            given = psycopg.conninfo.conninfo_to_dict(address)
        if given is None or not re.fullmatch(r"[\d,]*", given.get("port", "")):
            raise ValueError(f"PostgreSQL cannot read the store's address; it must be {STORES}")
        waits = {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 1000 * WAIT}
        self._options = waits | given | {"client_encoding": "UTF8"}
        self._driver, self._error = psycopg, psycopg.Error
        shown = {key: given.get(key, "") for key in ("user", "host", "dbname")}
        self.name = "postgresql://{user}@{host}/{dbname}".format(**shown)

    def _connect(self) -> Any:
        return self._driver.connect(**self._options, autocommit=True, prepare_threshold=None)

    def _execute(self, statement: str, values: Sequence[Any] | None) -> None:
        """Fetch rows in binary, since in text `extra_float_digits=0` would round the times."""
        self._cursor.execute(statement.replace("?", "%s"), values, binary=values is not None)

    def tables(self) -> list[str]:
        query = "SELECT relname::text FROM pg_class WHERE relname ~ '^cbwk_' AND relkind = 'r'"
        return [name for (name,) in self.run(f"{query} AND pg_table_is_visible(oid)", ())]

    def lock(self, table: str) -> None:
        """An advisory lock needs no privilege, and writes nothing to the disk."""
        sync = _AT_LEAST_ON if self._full_sync else "SET LOCAL synchronous_commit = off"
        key = zlib.crc32(table.encode()) >> 1
        statement = (
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{WAIT}s'; "
            # A worker that freezes while it has the lock must not stop the others for good.
            f"SET LOCAL idle_in_transaction_session_timeout = '{2 * WAIT}s'; "
            f"{sync}; SELECT pg_advisory_xact_lock({_LOCK_CLASS}, {key})"
        )
        if self._cursor is not None and self._process == os.getpid():
            try:
                return self._execute(statement, None)
            except self._error as error:
                was_lost = self._cursor.connection.closed  # while it lay idle
                self.close()
                if not was_lost:
                    raise self._failure(error) from None
        self.run(statement)
