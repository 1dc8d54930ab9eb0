"""The base journal: it locks the agent during each call, and stores no events."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from cbwk_jax.agent.choices import KeptChoice
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.store import effects
from cbwk_jax.agent.store.closing import recorded_choice
from cbwk_jax.storage import events
from cbwk_jax.storage.events import Event, Id

Now = Callable[[], float]


def start_event(rounds: Rounds, now: float) -> Event:
    config, spec = rounds.config, events.spec_as_json(rounds.config.spec)
    data = {"format": events.FORMAT, "settings": config.settings(), "spec": spec}
    own = {"explore": config.explore, "round": rounds.clock.round, "retired": list(config.retired)}
    return Event("start", now, None, data | own)


def fresh_id() -> int:
    """Microseconds since 1970. A choice takes longer than 1 µs, so no earlier id is as large."""
    return time.time_ns() // 1000


class Journal:
    """Each call on the agent runs inside `with journal as rounds`.

    `events` collects the events of the current call, or is None if the journal stores none.
    """

    remembers_all = False

    def __init__(self, now: Now, rounds: Any = None) -> None:
        self.now = now
        self.rounds: Rounds = rounds  # a `Store` reads its own from the database
        self.events: list[Event] | None = None
        self._lock, self._process = threading.Lock(), os.getpid()

    def __enter__(self) -> Rounds:
        if os.getpid() != self._process:
            raise RuntimeError(
                "this agent was made in another process, and a forked copy would spend the whole "
                "budget again; give it a store= for the workers to share"
            )
        self._lock.acquire()
        return self.rounds

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._lock.release()

    def record(self, event: Event) -> None:
        """Apply an event to the agent, and queue it for writing if events are stored."""
        effects.apply(self.rounds, event, self.history)
        if self.events is not None:
            self.events.append(event)

    def history(self, id: Id) -> Sequence[Event]:
        """The events of this choice so far, if they can be looked up."""
        return ()

    def closed_choice(self, id: Id) -> KeptChoice | None:
        return self.rounds.closed.get(id) or recorded_choice(self.rounds.config, self.history(id))

    def position(self) -> dict[str, Any] | None:
        """The log's path, the agent's token and its last event number, for `save` to record."""
        return None

    def close(self) -> None:
        pass
