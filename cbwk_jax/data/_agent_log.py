"""An agent's events, folded into a row for each choice."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from cbwk_jax.core.labels import NULL_ARM, arm_labels
from cbwk_jax.data.database import Database
from cbwk_jax.data.events import KIND, as_line, check_format, spec_from_json
from cbwk_jax.types import Spec

if TYPE_CHECKING:
    import pandas as pd

Line = dict[str, Any]
_COLUMNS = ("id", "time", "arm", "probability", "reward", "cost", "features", "available")


def store_lines(place: Any) -> Iterator[Line]:
    with contextlib.closing(Database(place)) as database:
        if database.start() is None:
            raise ValueError(f"{database.name} holds no agent's store")
        for event in database.events():
            if event.kind in ("start", "arm"):
                check_format(database.name, event.data)
                spec = spec_from_json(event.data["spec"])
            yield {KIND: event.kind, **as_line(event, spec)}


@dataclass
class AgentLog:
    """`rows` are by line number. `longest_wait` is the most choices that an outcome came after."""

    rows: dict[int, Line] = field(default_factory=dict)
    spec: Spec | None = None
    default_reward: float | None = None
    n_choices: int = 0
    longest_wait: int = 0

    @staticmethod
    def of(lines: Iterable[tuple[int, Line]]) -> AgentLog:
        log, places = AgentLog(), dict[Any, int]()
        for number, line in lines:
            # A line of the release's log holds a choice with its whole outcome.
            kind, key = line.get(KIND, "earlier"), (line.get("agent"), line.get("id"))
            if "spec" in line:
                check_format("the log", line)
                log.spec = spec_from_json(line["spec"])
            if "settings" in line:
                log.default_reward = line["settings"]["default_reward"]
            if kind in ("choice", "earlier"):
                log.n_choices += 1
                places[key] = number
                log.rows[number] = {"reward": None, "cost": None, **line, "nth": log.n_choices}
            elif row := log.rows.get(places.get(key, -1)):
                log._follow(kind, line, row)
        return log

    def _follow(self, kind: str, line: Line, row: Line) -> None:
        row |= {part: line[part] for part in ("reward", "cost") if line.get(part) is not None}
        if kind == "outcome":
            self.longest_wait = max(self.longest_wait, self.n_choices - row["nth"])
        elif kind == "expiry":
            row |= {"has_expired": True, "default_reward": line["default_reward"]}
            row["held"] = line["held"]
        elif kind == "cancellation" or line.get("is_cancelled"):
            row["is_cancelled"] = True

    def _settled(self) -> dict[int, Line]:
        """The choices that have their outcomes, or have waited longer than any outcome took.

        If some stay silent, a young choice that has been heard of is no fair sample, so goes too.
        """

        def is_whole(row: Line) -> bool:
            return row["reward"] is not None and row["cost"] is not None

        def is_old(row: Line) -> bool:
            return "has_expired" in row or self.n_choices - row["nth"] > self.longest_wait

        rows = {number: row for number, row in self.rows.items() if "is_cancelled" not in row}
        for row in (row for row in rows.values() if row["arm"] == NULL_ARM and not is_whole(row)):
            row |= {"reward": row["reward"] or 0.0, "cost": row["cost"] or row["held"]}
        is_fair = all(is_whole(row) for row in rows.values() if is_old(row))
        return {n: row for n, row in rows.items() if is_old(row) or (is_fair and is_whole(row))}

    def frame(self, default_reward: float | None, drop_missing: bool) -> pd.DataFrame:
        """A cost that never came is what its choice held, as in the agent's own accounts."""
        import pandas as pd

        rows = self._settled()
        if drop_missing:
            rows = {n: row for n, row in rows.items() if None not in (row["reward"], row["cost"])}
        for row in rows.values():
            rewards = row["reward"], default_reward, row.get("default_reward"), self.default_reward
            row["reward"] = next((reward for reward in rewards if reward is not None), None)
            row["cost"] = row["held"] if row["cost"] is None else row["cost"]
        if missing := sum(row["reward"] is None for row in rows.values()):
            raise ValueError(
                f"{missing:,} of the log's {len(rows):,} choices have no reward. If silence means "
                "failure, pass default_reward=0. If they were just not graded, pass "
                "drop_missing=True"
            )
        if not rows:
            raise ValueError("the log has no choice with an outcome yet")
        if self.spec:
            _with_later_arms(rows.values(), self.spec)
        columns = {name: [row.get(name) for row in rows.values()] for name in _COLUMNS}
        return pd.DataFrame(columns, list(rows))


def _with_later_arms(rows: Iterable[Line], spec: Spec) -> None:
    """An arm that was added later was not available before, and its features were 0."""
    absent = dict.fromkeys(arm_labels(spec), False)
    for row in (row for row in rows if row["available"].keys() < absent.keys()):
        row["available"] = absent | row["available"]
        if isinstance(row["features"], dict):
            own = {arm: row["features"].get(arm, []) for arm in absent}
            row["features"] = {a: np.pad(x, (0, spec.n_features - len(x))) for a, x in own.items()}
