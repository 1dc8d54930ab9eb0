"""The work behind `act`, `learn`, `correct` and `cancel`. The caller holds the journal's lock."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import xxhash

from cbwk_jax.agent.accounts.resources import Stated
from cbwk_jax.agent.choices import CANCELLED, REMEMBERED, Choice, KeptChoice
from cbwk_jax.agent.config import LONGEST_WAIT, transposed
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.store.journal import Journal
from cbwk_jax.agent.timing.calendar import period_around, periods_between
from cbwk_jax.storage.events import Event, Id

_NOTHING = Choice(None, None, 1.0)
_TOO_EXPENSIVE = "a cost passed greatest_cost, so the budget may not hold"
_OUT_OF_RANGE = (
    "an outcome of the arm {!r} was far outside the spec's range. It is booked in full, but may "
    "teach less than that; status() counts such outcomes"
)
_WRONG_CLOCK = (
    "the clocks of this agent's workers disagree, or one has jumped. The budgets allow for that, "
    "and status() counts it under clock_jumps"
)


def _expire(journal: Journal, now: float, is_request: bool) -> None:
    rounds, config = journal.rounds, journal.rounds.config
    wait = config.expire_after or LONGEST_WAIT
    while rounds.open:
        id, choice = next(iter(rounds.open.items()))
        is_due = config.expire_seconds is not None and now - choice.time >= config.expire_seconds
        if not (is_due or (is_request and rounds.clock.round - choice.round >= wait)):
            return
        data = {"reward": choice.reported("reward"), "held": choice.held}
        data["default_reward"] = config.default_reward
        if config.default_cost and choice.cost is None and choice.arm < config.spec.n_arms:
            data["default_cost"] = config.default_cost
        journal.record(Event("expiry", now, id, data))


def _calendar_at(rounds: Rounds, time: float) -> tuple[int, dict[str, Any]]:
    """How many periods ahead `time` lies, and the start and end of the period around it."""
    config, arrivals = rounds.config, rounds.arrivals
    assert arrivals and config.every
    start, end = period_around(time, config.every, config.timezone)
    return periods_between(arrivals.start, start, config.every), {"start": start, "end": end}


def _follow_calendar(journal: Journal, now: float) -> None:
    rounds, config, arrivals = journal.rounds, journal.rounds.config, journal.rounds.arrivals
    assert arrivals
    clock = rounds.clock
    if now >= arrivals.end:
        n, period = _calendar_at(rounds, now)
        budgets = [amount * (n if config.carry_over else 1) for amount in config.budgets]
        data = {"budgets": budgets, "horizon": clock.forecast(config.horizon)}
        journal.record(Event("period", now, None, data | period))
    if left := arrivals.revised(now, clock.round, clock.end - clock.round):
        journal.record(Event("forecast", now, None, {"horizon": clock.round - clock.start + left}))


def _handle_wrong_clock(journal: Journal, reading: float, tolerance: float) -> float:
    rounds = journal.rounds
    if (verdict := rounds.time.verdict(reading, tolerance)) is None:
        return rounds.time.latest
    time, data = verdict
    if rounds.arrivals and abs((found := _calendar_at(rounds, time))[0]) > 1:
        data |= found[1]
    journal.record(Event("clock", time, None, data))
    warnings.warn(_WRONG_CLOCK, stacklevel=2)
    return time if data["verdict"] == "ignored" else reading


def keep_time(journal: Journal, is_request: bool = False) -> float:
    """Record the expiries, new periods and forecasts that are due, and return the time."""
    now, rounds = journal.now(), journal.rounds
    if (tolerance := rounds.config.tolerance) and not rounds.time.trusts(now, tolerance):
        now = _handle_wrong_clock(journal, now, tolerance)
    if rounds.open:
        _expire(journal, now, is_request)
    if rounds.arrivals:
        _follow_calendar(journal, now)
    return now


def _choice_event(rounds: Rounds, id: Id | None, row: int, now: float, stated: Stated) -> Event:
    config, masks, data = rounds.config, rounds.compiled.masks.tobytes(), dict[str, Any]()
    if id is not None:
        choice, (_, *estimates, _) = rounds.open[id], rounds.compiled.decision.read()
        data = {"arm": config.labels[choice.arm], "probability": choice.probability}
        data |= {"estimates": estimates, "held": choice.held, "period": choice.opening}
        data["round"] = choice.round
        if not config.spec.shared_context:
            data["n_arms"] = config.spec.n_arms
        if choice.fingerprint is not None:
            data["fingerprint"] = choice.fingerprint
        if rounds.compiled.explored:
            data["explored"] = [round(share, 6) for share in rounds.compiled.explored.read()]
    if 0 in masks:
        arms = list(zip(config.labels, masks, masks[len(config.labels) :], strict=False))
        data["absent"] = [name for name, is_there, _ in arms if not is_there]
        data["unaffordable"] = [name for name, is_there, fits in arms if is_there and not fits]
    if row:
        data["row"] = row
    if stated:
        data["greatest_cost"] = transposed(stated)
    kind = "refusal" if id is None else "choice"
    return Event(kind, now, id, data, rounds.compiled.features.tobytes())


def _repeated_choice(id: str, choice: KeptChoice, fingerprint: int) -> Choice:
    if choice.fate == CANCELLED:
        raise ValueError(f"choice {id!r} was cancelled, so a new request needs a new id")
    if choice.fingerprint != fingerprint:
        raise ValueError(f"the id {id!r} was used for a request with other features")
    return Choice(id, choice.arm, choice.probability)


def act(
    journal: Journal,
    features: np.ndarray,
    available: bytes,
    row: int,
    id: Id | None,
    stated: Stated,
) -> Choice:
    rounds, fingerprint = journal.rounds, None
    if isinstance(id, str):
        fingerprint = xxhash.xxh32_intdigest(features.astype(np.float32).tobytes())
        if earlier := rounds.open.get(id) or journal.closed_choice(id):
            return _repeated_choice(id, earlier, fingerprint)
    now = keep_time(journal, True) if rounds.open or rounds.config.tolerance else journal.now()
    choice = rounds.choose(available, rounds.begin(features, row, now, stated), now, stated)
    if choice is None:
        id = None
    else:
        id, choice.fingerprint = rounds.next_id if id is None else id, fingerprint
        rounds.open[id] = choice
    rounds.next_id += 1
    if journal.events is not None:
        journal.events.append(_choice_event(rounds, id, row, now, stated))
    return (
        _NOTHING if choice is None else tuple.__new__(Choice, (id, choice.arm, choice.probability))
    )


def _closed(journal: Journal, id: Id) -> KeptChoice:
    if choice := journal.closed_choice(id):
        return choice
    limit = f", or it closed before the last {REMEMBERED:,}, and only a store remembers more"
    is_long = journal.rounds.clock.round > REMEMBERED and not journal.remembers_all
    raise ValueError(f"no choice has the id {id!r}{limit * is_long}")


def _if_new(id: Id, choice: KeptChoice, part: str, value: Any) -> Any:
    if value is None or (before := choice.reported(part)) is None:
        return value
    if before != value:
        advice = "; correct() replaces a cost" * (part == "cost")
        raise ValueError(
            f"choice {id!r} has the {part} {before} already, so it cannot be {value}{advice}"
        )
    return None


def _record_follow_up(
    journal: Journal, kind: str, id: Id, choice: KeptChoice, details: dict[str, Any]
) -> None:
    data = {"arm": journal.rounds.config.labels[choice.arm], "period": choice.opening}
    data |= {"round": choice.round, "booked": choice.booked}
    journal.record(Event(kind, journal.now(), id, data | details))


def _parts(reward: float | None, cost: list[float] | None) -> dict[str, Any]:
    return {name: x for name, x in [("reward", reward), ("cost", cost)] if x is not None}


def learn(journal: Journal, id: Id, reward: float | None, cost: list[float] | None) -> str | None:
    """Take the parts of an outcome that are new, and return a warning's text if one is due."""
    rounds = journal.rounds
    choice = (open := rounds.open.get(id)) or _closed(journal, id)
    if choice.reward is not None or choice.cost is not None:
        reward, cost = _if_new(id, choice, "reward", reward), _if_new(id, choice, "cost", cost)
        if reward is None and cost is None:
            return None
    too_expensive, far = rounds.counts.above_greatest_cost, rounds.outliers.count
    if open is None:
        _record_follow_up(journal, "late", id, choice, _parts(reward, cost))
    else:
        rounds.take_outcome(id, reward, cost)
        if journal.events is not None:
            journal.events.append(Event("outcome", journal.now(), id, _parts(reward, cost)))
    if rounds.counts.above_greatest_cost > too_expensive:
        return _TOO_EXPENSIVE
    if rounds.outliers.count > far:
        return _OUT_OF_RANGE.format(rounds.config.labels[choice.arm])
    return None


def correct(journal: Journal, id: Id, cost: list[float]) -> str | None:
    choice = journal.rounds.open.get(id) or _closed(journal, id)
    if choice.cost is None:
        return learn(journal, id, None, cost)
    if choice.booked != cost:
        _record_follow_up(journal, "correction", id, choice, {"cost": cost})
    return None


def cancel(journal: Journal, id: Id) -> None:
    choice = (open := journal.rounds.open.get(id)) or _closed(journal, id)
    if choice.fate == CANCELLED:
        return
    if choice.cost is not None:
        raise ValueError(f"choice {id!r} has its cost already, so it cannot be cancelled")
    if open:
        journal.record(Event("cancellation", journal.now(), id, {}))
    else:
        _record_follow_up(journal, "late", id, choice, {"is_cancelled": True})
