"""The journal of an agent that several workers share through a database of events.

A call takes the database's lock, applies the other workers' new events, and adds its own.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.store import effects, saving
from cbwk_jax.agent.store.journal import Journal, Now, fresh_id, start_event
from cbwk_jax.core.description import description
from cbwk_jax.core.program_hashes import digest
from cbwk_jax.storage.database import BATCH, Database, event_of
from cbwk_jax.storage.events import FORMAT, Event, Id
from cbwk_jax.types import Policy, Sample

SNAPSHOT_GAP = 10_000  # the least number of events between two snapshots
_BAD_CALLS = ValueError, TypeError, RuntimeError, Warning  # these leave the state consistent
_TIMEKEEPING = "expiry", "period", "forecast"  # even `status` may record these
_STORES: weakref.WeakSet[Store] = weakref.WeakSet()
_FORKING: list[Store] = []


def _before_fork() -> None:
    """Close every connection, since a child may neither use nor close one that it inherits."""
    for store in sorted(_STORES, key=id):
        store._lock.acquire()
        _FORKING.append(store)
        store._database.close()


def _after_fork() -> None:
    for store in [_FORKING.pop() for _ in range(len(_FORKING))]:
        store._lock.release()


@functools.cache
def _watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
        )


def create(
    database: Database,
    rounds: Rounds,
    now: float,
    past: Sample | None = None,
    origin: str | None = None,
    earlier: Sequence[Event] = (),
) -> None:
    """Create a store whose first event holds the agent. `origin` is the hash of a loaded file."""
    start, agent = start_event(rounds, now), saving.as_bytes(saving.contents(rounds, past=past))
    data = start.data | {"origin": origin, "name": database.agent_name}
    database.create([start._replace(data=data, payload=agent), *earlier])


class Store(Journal):
    """One worker's journal on a database. With `explore=None`, it explores as the creator did."""

    events: list[Event]
    remembers_all = True

    def __init__(self, database: Database, policy: Policy, explore: float | None, now: Now) -> None:
        super().__init__(now)
        self._database, self._policy, self.events = database, policy, []
        self._key = digest(json.dumps([saving.FORMAT, description({"policy": policy})]).encode())
        start = database.start().data
        self._explore = start["explore"] if explore is None else explore
        self._first_round = start["round"]
        database.connection.prepare()
        self._is_stale, self._last, self._snapshot, self._gap = True, (0, 0.0), 0, SNAPSHOT_GAP
        self._catch_up()
        if self._last[0] >= self._snapshot + self._gap:
            self._keep_snapshot()
        _watch_forks()
        _STORES.add(self)

    def _restore(self) -> None:
        """Load the policy's snapshot. That is only a cache, so fall back on the first event."""
        first, name = self._database.start(), self._database.name
        start, self._may_be_older = first.payload or b"", first.data["format"] < FORMAT
        for number, agent in [*self._database.snapshots(self._key), (0, start)]:
            with contextlib.suppress(ValueError, IndexError):
                return self._resume(saving.Stored(agent, name).rounds, number, len(agent))
        self._resume(saving.Stored(start, name).rounds_for_another, 0, len(start))

    def _resume(self, rounds_of: Callable[..., Rounds], number: int, n_bytes: int) -> None:
        self._is_stale, self._last = True, (number, self._database.since(number, 1)[0][2])
        self.rounds = rounds_of(self._policy, self._explore)
        self._is_stale = False
        self._note_snapshot(number, n_bytes)

    def _note_snapshot(self, number: int, n_bytes: int) -> None:
        """Space larger snapshots further apart, so that they take a small share of the time."""
        self._snapshot, self._gap = number, max(SNAPSHOT_GAP, n_bytes // 500)

    def _new_rows(self) -> list[Any]:
        """The rows after our last event. If a restored backup lacks that event, we are stale."""
        rows = self._database.since(self._last[0])
        self._is_stale = not rows or (rows[0][0], rows[0][2]) != self._last
        return [] if self._is_stale else rows[1:]

    def _follow(self, rows: Sequence[Any]) -> None:
        self._is_stale = True  # unless all of them are applied
        for row in rows:
            effects.apply(self.rounds, event_of(row), self.history)
            self._last = row[0], row[2]
        self._is_stale = False

    def _catch_up(self) -> None:
        """Apply new events without the database's lock, so a lagging worker delays no other."""
        while True:
            is_far = not self._is_stale and (
                self._database.snapshot_number(self._key) > self._last[0] + self._gap
            )
            if self._is_stale or is_far:
                self._restore()
            while rows := self._new_rows():
                self._follow(rows)
                if len(rows) < BATCH // 2:
                    return
            if not self._is_stale:
                return

    def __enter__(self) -> Rounds:
        self._lock.acquire()
        try:
            while True:
                if not self._is_stale:
                    self._database.lock()
                    rows = self._new_rows()
                    is_slow = len(rows) == BATCH - 1 or any(row[1] in effects.SLOW for row in rows)
                    if not (self._is_stale or is_slow):
                        break
                    self._database.commit()
                self._catch_up()
            if rows:
                self._follow(rows)
            self.rounds.next_id = max(self.rounds.next_id, fresh_id())
        except BaseException:
            self._database.close()
            self._lock.release()
            raise
        return self.rounds

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        events, number = self.events, self._last[0]
        # If the commit fails, this worker has changes that the store may lack.
        self._is_stale = bool(events) or not (kind is None or issubclass(kind, OSError))
        try:
            if kind is not None and not issubclass(kind, _BAD_CALLS):
                return self._database.close()
            if self._may_be_older and any(event.kind not in _TIMEKEEPING for event in events):
                self._upgrade()
            self._database.commit(events, number + 1)
            number += len(events)
            self._last, self._is_stale = (number, events[-1].time) if events else self._last, False
            if number >= self._snapshot + self._gap:
                self._keep_snapshot(unless_recent=True)
        except BaseException:
            self._database.close()
            raise
        finally:
            events.clear()
            self._lock.release()

    def _upgrade(self) -> None:
        """Add an event that stops workers of earlier releases before they misread a newer one."""
        self._may_be_older = False
        *_, latest = (event.data for event in self._database.changes() if "format" in event.data)
        if latest["format"] < FORMAT:
            data = {"format": FORMAT, "spec": latest["spec"]}  # readers look for the two together
            self.events.insert(0, Event("upgrade", self.events[0].time, None, data))

    def _keep_snapshot(self, unless_recent: bool = False) -> None:
        """Store a snapshot. A failure is ignored, since it only slows the next opening."""
        number = self._snapshot = self._last[0]
        with contextlib.suppress(OSError):
            if unless_recent and self._database.snapshot_number(self._key) > number - self._gap:
                return
            # Closed choices can be rebuilt from events, except those that came from a saved file.
            closed = self.rounds.closed.before(self._first_round)
            agent = saving.as_bytes(saving.contents(replace(self.rounds, closed=closed)))
            self._database.keep_snapshot(self._key, number, agent)
            self._note_snapshot(number, len(agent))

    def history(self, id: Id) -> list[Event]:
        return self._database.events_of(id, self._last[0])

    def close(self) -> None:
        with self._lock:
            self._database.close()
