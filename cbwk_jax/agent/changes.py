"""The calls that change a running agent for all its workers, and the events that they record."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cbwk_jax.agent.calls import keep_time
from cbwk_jax.agent.config import AgentConfig, checked_changes, checked_greatest
from cbwk_jax.agent.learning import recompiling
from cbwk_jax.agent.store.journal import Journal
from cbwk_jax.core import checks
from cbwk_jax.core.labels import NULL_ARM, arm_labels
from cbwk_jax.storage.events import FORMAT, Event, spec_as_json


def refill(journal: Journal, budgets: list[float], horizon: int | None) -> None:
    rounds = journal.rounds
    horizon = horizon or rounds.clock.forecast(rounds.config.horizon)
    journal.record(Event("period", journal.now(), None, {"budgets": budgets, "horizon": horizon}))


def revise(journal: Journal, horizon: int | None, changes: dict[str, Any]) -> None:
    now, rounds = keep_time(journal), journal.rounds
    if changes:
        settings = replace(rounds.config, **changes).settings()
        data = {"settings": settings, "has_budgets": "budgets" in changes}
        kind = "settings" if settings["constraints"] == rounds.config.constraints else "constraints"
        journal.record(Event(kind, now, None, data))
    if horizon:
        usual = {"usual": horizon} if rounds.arrivals else {}
        journal.record(Event("forecast", now, None, {"horizon": horizon} | usual))


def compile_for_constraints(journal: Journal, constraints: Any) -> None:
    """Outside the lock, so that no request waits for that."""
    with journal as rounds:
        copy = replace(rounds)
    changed = checked_changes(copy.config, {"constraints": constraints})
    recompiling.started(copy, replace(copy.config, **changed))


def _greatest_of(config: AgentConfig, name: str, greatest: Any) -> list[float] | None:
    if (greatest is None) != (config.greatest_cost is None):
        raise ValueError("a new arm needs a greatest_cost if the others have one, and only then")
    stated = checked_greatest(greatest, replace(config.spec, n_arms=1, arm_names=(name,)))
    return stated[0] if stated else None


def _record_retired(journal: Journal, retired: list[str]) -> None:
    journal.record(Event("retirement", journal.now(), None, {"retired": retired}))


def add_arm(journal: Journal, name: Any, greatest: Any) -> None:
    """It takes the lock itself, and compiles outside it."""
    if not isinstance(name, str) or name in ("", NULL_ARM) or not name.isprintable():
        raise ValueError(
            f"an arm's name must be printable text other than {NULL_ARM}, got {name!r}"
        )
    with journal as rounds:
        copy, config = replace(rounds), rounds.config
    if name not in config.actions:
        stated = _greatest_of(config, name, greatest)
        recompiling.grown(copy, recompiling.spec_with_arm(config, name), stated)
    with journal as rounds:
        if name not in (config := rounds.config).actions:
            spec = spec_as_json(recompiling.spec_with_arm(config, name))
            data = {"spec": spec, "greatest_cost": _greatest_of(config, name, greatest)}
            journal.record(Event("arm", journal.now(), None, {"format": FORMAT} | data))
        elif name in config.retired:
            if (stated := _greatest_of(config, name, greatest)) and config.greatest_cost:
                each = zip(config.labels, config.greatest_cost, strict=False)
                revise(
                    journal, None, {"greatest_cost": [stated if x == name else y for x, y in each]}
                )
            _record_retired(journal, [arm for arm in config.retired if arm != name])


def retire_arm(journal: Journal, name: Any) -> None:
    config = journal.rounds.config
    if checks.choice("the arm to retire", name, arm_labels(config.spec)) in config.retired:
        return
    if len(config.retired) + 1 == config.spec.n_arms:
        raise ValueError(f"{name!r} is the last arm on offer; to stop, use revise(budgets=0)")
    _record_retired(journal, [*config.retired, name])
