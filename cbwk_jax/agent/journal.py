"""Who may change an agent, and where its events go. This is the one that keeps none."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from cbwk_jax.agent import replay
from cbwk_jax.agent.choices import KeptChoice
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.data import events
from cbwk_jax.data.events import Event, Id

Now = Callable[[], float]


def start_event(config: AgentConfig, now: float) -> Event:
    spec = events.spec_as_json(config.spec)
    data = {"format": events.FORMAT, "settings": config.settings(), "spec": spec}
    return Event("start", now, None, data | {"explore": config.explore})


def fresh_id() -> int:
    """Microseconds since 1970. A choice takes longer than one, so no earlier id is as large."""
    return time.time_ns() // 1000


class Journal:
    """Each call on the agent runs inside `with journal as rounds`.

    Attributes:
        events: Those of the present call, or None if they are not kept.
    """

    rounds: Rounds
    events: list[Event] | None
    remembers_all = False

    def __init__(self, now: Now) -> None:
        self.now, self.events = now, None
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
        """Make it happen, and keep it."""
        replay.apply(self.rounds, event)
        if self.events is not None:
            self.events.append(event)

    def closed_choice(self, id: Id) -> KeptChoice | None:
        return self.rounds.closed.get(id)

    def position(self) -> dict[str, Any] | None:
        """For a saved agent: where its log goes on."""
        return None

    def close(self) -> None:
        pass
