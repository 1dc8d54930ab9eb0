"""A connection to SQLite or to PostgreSQL, with the one lock under which events are added."""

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
# A server that forks from C runs no hooks. Closing these would close them for the parent too.
_INHERITED: list[Any] = []


class Connection(ABC):
    """It is opened when it is needed. Any failure closes it, and raises OSError.

    Attributes:
        name: What errors call the database. It holds no password.
        types: The SQL types of a row's number and of bytes.
    """

    name: str
    types: tuple[str, str]
    _error: type[Exception]

    def __init__(self, full_sync: bool) -> None:
        self._full_sync, self._process = full_sync, os.getpid()
        self._cursor: Any = None

    @abstractmethod
    def _connect(self) -> Any:
        """The driver's connection, which begins no transaction by itself."""

    @abstractmethod
    def _execute(self, statement: str, values: Sequence[Any] | None) -> None: ...

    @abstractmethod
    def tables(self) -> list[str]:
        """Those whose names begin with `cbwk_`. It creates nothing."""

    @abstractmethod
    def lock(self, table: str) -> None:
        """Begin a transaction, in which no other worker adds to this table."""

    def prepare(self) -> None:  # noqa: B027
        """Before the first write."""

    def commit(self, added: range = range(0)) -> None:
        """`added` are the numbers of the new events."""
        self.run("COMMIT")

    def run(self, statement: str, values: Sequence[Any] | None = None) -> list[Any]:
        """The rows of a statement with `values`, for each of which it has a question mark."""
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
        """It also ends a transaction, unwritten."""
        cursor, self._cursor = self._cursor, None
        if cursor is not None and self._process == os.getpid():
            cursor.connection.close()
        elif cursor is not None:
            _INHERITED.append(cursor)


def _patiently(cursor: Any, statement: str, values: Sequence[Any] = ()) -> None:
    """SQLite's own wait for a lock sleeps so long that busy workers would starve the others."""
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
            _patiently(made, f"PRAGMA {setting}")
        return made

    def _execute(self, statement: str, values: Sequence[Any] | None) -> None:
        _patiently(self._cursor, statement, values or ())

    def tables(self) -> list[str]:
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 'cbwk_*'"
        return [name for (name,) in self.run(query, ())] if self._path.exists() else []

    def prepare(self) -> None:
        """A copy from VACUUM INTO has no write-ahead log, so this is not only for a new file."""
        self.run("PRAGMA journal_mode = WAL", ())

    def lock(self, table: str) -> None:
        self.run("BEGIN IMMEDIATE")

    def commit(self, added: range = range(0)) -> None:
        self.run("COMMIT")
        if added.start // _CHECKPOINT_GAP != added.stop // _CHECKPOINT_GAP:
            with contextlib.suppress(OSError, sqlite3.Error):  # the next one makes up for it
                self._checkpoint()

    def _checkpoint(self) -> None:
        """Under the lock, and so on a second connection.

        Before SQLite 3.51.3, a checkpoint that races another connection's commit can lose commits
        (the "WAL-reset bug"). Its automatic ones run after the lock has been freed.
        """
        self.run("BEGIN IMMEDIATE")
        try:
            with contextlib.closing(self._connect()) as second:
                second.execute("PRAGMA wal_checkpoint(PASSIVE)")
        finally:
            self.run("COMMIT")


class PostgreSQL(Connection):
    """It leaves nothing in the session, which a pooler may share with other programs."""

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
        """As text, a server with `extra_float_digits=0` would round the times."""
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
