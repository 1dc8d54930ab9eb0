"""The tables of an agent's store, in SQLite or PostgreSQL."""

from __future__ import annotations

import contextlib
import json
import os
import re
import reprlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cbwk_jax.core.program_hashes import digest
from cbwk_jax.storage.connections import Connection, PostgreSQL, SQLite
from cbwk_jax.storage.events import Event, Id, check_format
from cbwk_jax.storage.places import checked_store, is_address

BATCH = 1000  # events in one read
_EVENTS = "cbwk_events"
_COLUMNS = "number, kind, time, id, data, payload"


def is_store(place: Any) -> bool:
    """Whether `place` is a database.

    Only SQLite may open the file, since closing any other handle would drop SQLite's locks on it.
    """
    if is_address(place):
        return True
    if not (isinstance(place, str | os.PathLike) and os.path.isfile(place)):
        return False
    try:
        with contextlib.closing(sqlite3.connect(place)) as connection:
            return connection.execute("PRAGMA page_count").fetchone()[0] > 0
    except sqlite3.Error as error:
        return error.sqlite_errorname not in ("SQLITE_NOTADB", "SQLITE_CANTOPEN")


def _suffix(name: Any) -> str:
    """The suffix of a named agent's tables. SQL ignores case and limits length, hence the hash."""
    if name is None:
        return ""
    if not isinstance(name, str) or not name:
        raise ValueError(f"name must be a str that is not empty, got {reprlib.repr(name)}")
    plain = re.sub("[^a-z0-9]", "_", name.lower())[:20]
    return f"_{plain}_{digest(json.dumps(name).encode())[:12]}"


def event_of(row: Sequence[Any]) -> Event:
    _, kind, when, id, data, payload = row
    return Event(kind, when, id and json.loads(id), json.loads(data), payload)


class Database:
    """The events and snapshots of one agent: the one with this `name`, or the unnamed one."""

    def __init__(self, place: Any, name: str | None = None, full_sync: bool = True) -> None:
        place, suffix = checked_store(place), _suffix(name)
        self.connection: Connection = (
            SQLite(place, full_sync) if isinstance(place, Path) else PostgreSQL(place, full_sync)
        )
        self.agent_name, self._run = name, self.connection.run
        self.name = self.connection.name + f" under the name {name!r}" * (name is not None)
        self._events, self._snapshots = _EVENTS + suffix, f"cbwk_snapshots{suffix}"
        self._select = f"SELECT {_COLUMNS} FROM {self._events} WHERE"

    def close(self) -> None:
        self.connection.close()

    def lock(self) -> None:
        self.connection.lock(self._events)

    def commit(self, events: Sequence[Event] = (), first: int = 0) -> None:
        """Add these events, numbered from `first`, and release the lock."""
        insert = f"INSERT INTO {self._events} ({_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)"
        for number, (kind, when, id, data, payload) in enumerate(events, first):
            id = None if id is None else json.dumps(id)
            self._run(insert, (number, kind, when, id, json.dumps(data), payload))
        self.connection.commit(range(first, first + len(events)))

    def since(self, number: int, limit: int = BATCH) -> list[Any]:
        """Up to `limit` rows, starting with the event that has this `number`."""
        return self._run(f"{self._select} number >= ? ORDER BY number LIMIT ?", (number, limit))

    def events(self) -> Iterator[Event]:
        number = 0
        while rows := self.since(number):
            yield from map(event_of, rows)
            number = rows[-1][0] + 1

    def events_of(self, id: Id, last: int) -> list[Event]:
        """The events of one choice, up to the event number `last`."""
        rows = self._run(f"{self._select} id = ? ORDER BY number", (json.dumps(id),))
        return [event_of(row) for row in rows if row[0] <= last]

    def changes(self) -> list[Event]:
        """The start event and later changes, such as new settings, arms and periods."""
        query = f"{self._select} id IS NULL AND kind NOT IN ('refusal', 'forecast') ORDER BY number"
        return list(map(event_of, self._run(query, ())))

    def snapshot_number(self, policy: str) -> int:
        rows = self._run(f"SELECT number FROM {self._snapshots} WHERE policy = ?", (policy,))
        return rows[0][0] if rows else 0

    def snapshots(self, policy: str) -> list[tuple[int, bytes]]:
        """The policy's one snapshot, if it has any, with the number of its last event."""
        return self._run(f"SELECT number, agent FROM {self._snapshots} WHERE policy = ?", (policy,))

    def keep_snapshot(self, policy: str, number: int, agent: bytes) -> None:
        self._run(
            f"INSERT INTO {self._snapshots} (policy, number, agent) VALUES (?, ?, ?) ON CONFLICT "
            "(policy) DO UPDATE SET number = excluded.number, agent = excluded.agent",
            (policy, number, agent),
        )

    def find_start(self) -> Event | None:
        """The first event, or None if the agent does not exist. It creates no file or table."""
        has_tables = self._events in self.connection.tables()
        return next(map(event_of, self.since(0, 1)), None) if has_tables else None

    def start(self) -> Event:
        if start := self.find_start():
            check_format(self.name, start.data)
            return start
        tables = (x for x in self.connection.tables() if re.fullmatch(rf"{_EVENTS}\w*", x))
        starts = (self._run(f"SELECT data FROM {x} WHERE number = 0", ()) for x in tables)
        names = [json.loads(data).get("name") for rows in starts for (data,) in rows]
        others = f"; pass name= as one of {names}" if names else ""
        raise ValueError(f"{self.name} holds no agent's store{others}")

    def create(self, events: Sequence[Event]) -> None:
        """Make the tables with these first events, unless another worker just has."""
        self.connection.prepare()
        self.lock()
        if self._events not in self.connection.tables():
            number, blob = self.connection.types
            self._run(
                f"CREATE TABLE {self._events} (number {number} NOT NULL PRIMARY KEY, "
                "kind TEXT NOT NULL, time DOUBLE PRECISION NOT NULL, id TEXT, data TEXT NOT NULL, "
                f"payload {blob})"
            )
            self._run(f"CREATE INDEX ix_{self._events}_id ON {self._events} (id)")
            self._run(
                f"CREATE TABLE {self._snapshots} (policy TEXT NOT NULL PRIMARY KEY, "
                f"number {number} NOT NULL, agent {blob} NOT NULL)"
            )
        self.commit(() if self.since(0, 1) else events)
