"""Turning an agent's events into a table with a row for each choice."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from cbwk_jax.core.labels import NULL_ARM, arm_labels
from cbwk_jax.core.lazy import pd
from cbwk_jax.data.logs.ids import repeat_message
from cbwk_jax.data.logs.sampling import Line, Sampling
from cbwk_jax.storage.database import Database
from cbwk_jax.storage.events import KIND, as_line, check_format, named_costs, spec_from_json
from cbwk_jax.types import Spec

_COLUMNS = ("id", "time", "arm", "probability", "reward", "cost", "features", "available")
_EVENT_KEYS = ("time", "number")  # with the agent and the id, these identify an event
_WAITS_SPANNED = 4  # a missing reward is final once the log is this many times the longest wait


def no_reward_message(missing: int, n: int) -> str:
    return (
        f"{missing:,} of the log's {n:,} choices have no reward. If silence means failure, pass "
        "default_reward=0. If they were just not graded, pass drop_missing=True"
    )


def store_lines(place: Any, name: str | None) -> Iterator[Line]:
    with contextlib.closing(Database(place, name)) as database:
        database.start()
        for event in database.events():
            if "spec" in event.data:
                check_format(database.name, event.data)
                spec = spec_from_json(event.data["spec"])
            yield {KIND: event.kind, **as_line(event, spec)}


@dataclass
class AgentLog:
    """An agent's choices, as `rows` by line number.

    `longest_wait` and `longest_seconds` are the longest delay of an outcome, in choices and in
    time.
    """

    rows: dict[int, Line] = field(default_factory=dict)
    spec: Spec | None = None
    default_reward: float | None = None
    default_cost: Any = None
    retired: Sequence[str] = ()
    n_choices: int = 0
    longest_wait: int = 0
    longest_seconds: float = 0.0
    end: float = 0.0

    @staticmethod
    def of(lines: Iterable[tuple[int, Line]]) -> AgentLog:
        log, places = AgentLog(), dict[Any, int]()
        for number, line in lines:
            # A line without a kind is in the first log format: a choice with its whole outcome.
            kind, key = line.get(KIND, "earlier"), (line.get("agent"), line.get("id"))
            log.end = max(log.end, line.get("time", 0.0))
            if "spec" in line:
                check_format("the log", line)
                log.spec = spec_from_json(line["spec"])
            if "settings" in line:
                log.default_reward = line["settings"]["default_reward"]
                if (cost := line["settings"].get("default_cost")) and log.spec:
                    log.default_cost = named_costs(cost, log.spec)
            log.retired = line.get("retired", log.retired)
            if kind == "choice" and "greatest_cost" in line:
                line = _without_unaffordable(line)
            row = log.rows.get(places.get(key, -1))
            if kind == "choice" and row and all(row.get(x) == line.get(x) for x in _EVENT_KEYS):
                raise ValueError(repeat_message(places[key], number, "id"))
            if kind in ("choice", "earlier"):
                log.n_choices += 1
                places[key] = number
                log.rows[number] = {"reward": None, "cost": None, **line, "nth": log.n_choices}
            elif row:
                log._follow(kind, line, row)
        return log

    def _follow(self, kind: str, line: Line, row: Line) -> None:
        row |= {part: line[part] for part in ("reward", "cost") if line.get(part) is not None}
        if kind == "outcome":
            self.longest_wait = max(self.longest_wait, self.n_choices - row["nth"])
            self.longest_seconds = max(self.longest_seconds, line["time"] - row["time"])
        elif kind == "expiry":
            row |= {"has_expired": True, "default_reward": line["default_reward"]}
            row["held"] = line["held"]
            row["cost"] = line.get("default_cost", row["cost"])
        elif kind == "cancellation" or line.get("is_cancelled"):
            row["is_cancelled"] = True

    def _is_old(self, row: Line) -> bool:
        """Whether a choice has expired, or is older in choices and seconds than any delay."""
        is_long = self.end - row.get("time", 0.0) >= self.longest_seconds
        return "has_expired" in row or (is_long and self.n_choices - row["nth"] > self.longest_wait)

    def _settled(self) -> dict[int, Line]:
        """The choices up to the last old one, and then up to the first with an outcome missing.

        Later choices that have an outcome are not a fair sample, since successes may arrive sooner.
        """
        for row in self.rows.values():
            if row["arm"] == NULL_ARM and not _is_closed(row):
                row |= {"reward": row["reward"] or 0.0, "cost": row["cost"] or row["held"]}
        last = max((row["nth"] for row in self.rows.values() if self._is_old(row)), default=0)
        kept = takewhile(lambda x: x[1]["nth"] <= last or _is_closed(x[1]), self.rows.items())
        return dict(kept)

    def _check_missing_rewards(self, rows: Collection[Line]) -> None:
        """Raise if rewards may still arrive. Before any expiry, only past delays can show that."""
        if any("has_expired" in row for row in rows) or all(map(_has_reward, rows)):
            return
        if _WAITS_SPANNED * self.longest_wait > self.n_choices or not any(map(_has_reward, rows)):
            raise ValueError(
                "no choice of the log has expired yet, and the rewards that are missing may still "
                "come. Read it later, or give the agent a shorter expire_after"
            )

    def table(self, default: float | None, drop_missing: bool) -> tuple[pd.DataFrame, Sampling]:
        """The settled choices. As in the agent, a missing cost is the default cost or the hold."""
        settled = self._settled()
        rows = {number: row for number, row in settled.items() if "is_cancelled" not in row}
        if drop_missing:
            rows = {number: row for number, row in rows.items() if _is_closed(row)}
        self._check_missing_rewards(rows.values())
        for row in rows.values():
            rewards = row["reward"], default, row.get("default_reward"), self.default_reward
            row["reward"] = next((reward for reward in rewards if reward is not None), None)
            if row["cost"] is None:
                is_held = "has_expired" in row or self.default_cost is None
                row["cost"] = row["held"] if is_held else self.default_cost
        if missing := sum(row["reward"] is None for row in rows.values()):
            raise ValueError(no_reward_message(missing, len(rows)))
        if not rows:
            raise ValueError("the log has no choice with an outcome yet")
        sampling = Sampling.of(settled, rows, drop_missing, self.retired)
        if self.spec:
            _with_later_arms(rows.values(), self.spec)
        columns = {name: [row.get(name) for row in rows.values()] for name in _COLUMNS}
        ids = pd.Series(columns["id"], list(rows), object)  # as text, half a surrogate pair fails
        return pd.DataFrame(columns | {"id": ids}, list(rows)), sampling


def _without_unaffordable(line: Line) -> Line:
    """Mark the arms that this request could not afford as not available.

    The request stated its own greatest costs, so which arms it could afford depended on its
    context.
    """
    barred = dict.fromkeys(line.get("unaffordable", ()), False)
    return line | {"available": line["available"] | barred}


def _has_reward(row: Line) -> bool:
    return row["reward"] is not None


def _is_closed(row: Line) -> bool:
    return (_has_reward(row) and row["cost"] is not None) or "is_cancelled" in row


def _with_later_arms(rows: Collection[Line], spec: Spec) -> None:
    """Give earlier rows the arms that were added later, as unavailable and with features of 0.

    An arm that was added after the last row counts as available and never tried.
    """
    known = {arm for row in rows for arm in row["available"]}
    absent = {arm: arm not in known for arm in arm_labels(spec)}
    for row in (row for row in rows if row["available"].keys() < absent.keys()):
        row["available"] = absent | row["available"]
        if isinstance(row["features"], dict):
            own = {arm: row["features"].get(arm, []) for arm in absent}
            row["features"] = {a: np.pad(x, (0, spec.n_features - len(x))) for a, x in own.items()}
