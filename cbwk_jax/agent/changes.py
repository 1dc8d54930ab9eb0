"""The calls that change a running agent for all its workers, by recording an event.

Each takes the journal's lock. A new arm or new constraints need compiling, which takes seconds, so
they are first compiled for a copy outside the lock, and no request has to wait.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cbwk_jax.agent.calls import keep_time
from cbwk_jax.agent.config import AgentConfig, checked_budgets, checked_changes, checked_greatest
from cbwk_jax.agent.joining import OwnOrder
from cbwk_jax.agent.learning import recompiling
from cbwk_jax.agent.store.journal import Journal
from cbwk_jax.core import checks
from cbwk_jax.core.labels import NULL_ARM, arm_labels
from cbwk_jax.storage.events import FORMAT, Event, spec_as_json


def refill(journal: Journal, budgets: Any, horizon: int | None) -> None:
    horizon = None if horizon is None else checks.count("horizon", horizon)
    with journal as rounds:
        config = rounds.config
        if config.periods > 1 or config.every:
            rule = f"every={config.every!r}" if config.every else f"periods={config.periods}"
            raise ValueError(f"this agent refills by itself, since it has {rule}")
        budgets = checked_budgets(config.budgets if budgets is None else budgets, config.spec)
        data = {"budgets": budgets, "horizon": horizon or rounds.clock.forecast(config.horizon)}
        journal.record(Event("period", journal.now(), None, data))


def _record_settings(journal: Journal, now: float, changes: dict[str, Any]) -> None:
    config = journal.rounds.config
    settings = replace(config, **changes).settings()
    kind = "settings" if settings["constraints"] == config.constraints else "constraints"
    data = {"settings": settings, "has_budgets": "budgets" in changes}
    journal.record(Event(kind, now, None, data))


def revise(journal: Journal, order: OwnOrder | None, horizon: Any, given: dict[str, Any]) -> None:
    if "constraints" in given:
        with journal as rounds:
            copy = replace(rounds)
        changes = checked_changes(copy.config, {"constraints": given["constraints"]})
        recompiling.recompiled(copy, replace(copy.config, **changes))
    with journal as rounds:
        if horizon is not None:
            horizon = checks.count("horizon", horizon, at_least=rounds.config.periods)
        changes = checked_changes(order.view(rounds.config) if order else rounds.config, given)
        if order and "greatest_cost" in changes:
            changes["greatest_cost"] = order.rows(changes["greatest_cost"]).tolist()
        now = keep_time(journal)
        if changes:
            _record_settings(journal, now, changes)
        if horizon:
            usual = {"usual": horizon} if rounds.arrivals else {}
            journal.record(Event("forecast", now, None, {"horizon": horizon} | usual))


def _greatest_of(config: AgentConfig, name: str, greatest: Any) -> list[float] | None:
    if (greatest is None) != (config.greatest_cost is None):
        raise ValueError("a new arm needs a greatest_cost if the others have one, and only then")
    stated = checked_greatest(greatest, replace(config.spec, n_arms=1, arm_names=(name,)))
    return stated[0] if stated else None


def _record_retired(journal: Journal, retired: list[str]) -> None:
    journal.record(Event("retirement", journal.now(), None, {"retired": retired}))


def add_arm(journal: Journal, name: Any, greatest: Any) -> None:
    if not isinstance(name, str) or name in ("", NULL_ARM) or not name.isprintable():
        raise ValueError(
            f"an arm's name must be printable text other than {NULL_ARM}, got {name!r}"
        )
    with journal as rounds:
        copy, config = replace(rounds), rounds.config
    if name not in config.actions:
        stated = _greatest_of(config, name, greatest)
        recompiling.with_arm(copy, recompiling.spec_with_arm(config, name), stated)
    with journal as rounds:
        if name not in (config := rounds.config).actions:
            spec = spec_as_json(recompiling.spec_with_arm(config, name))
            data = {"spec": spec, "greatest_cost": _greatest_of(config, name, greatest)}
            journal.record(Event("arm", journal.now(), None, {"format": FORMAT} | data))
        elif name in config.retired:
            if (stated := _greatest_of(config, name, greatest)) and config.greatest_cost:
                each = zip(config.labels, config.greatest_cost, strict=False)
                table = [stated if arm == name else costs for arm, costs in each]
                _record_settings(journal, keep_time(journal), {"greatest_cost": table})
            _record_retired(journal, [arm for arm in config.retired if arm != name])


def retire_arm(journal: Journal, name: Any) -> None:
    with journal as rounds:
        config = rounds.config
        if checks.choice("the arm to retire", name, arm_labels(config.spec)) in config.retired:
            return
        if len(config.retired) + 1 == config.spec.n_arms:
            raise ValueError(f"{name!r} is the last arm on offer; to stop, use revise(budgets=0)")
        _record_retired(journal, [*config.retired, name])
