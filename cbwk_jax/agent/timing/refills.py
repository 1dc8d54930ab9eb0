"""Applying `period` events, which refill the budgets, and `clock` events about wrong clocks."""

from __future__ import annotations

from typing import Any

from cbwk_jax.agent.accounts.account import UNITS
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.timing.calendar import period_around, periods_between
from cbwk_jax.storage.events import Event


def calendar_at(rounds: Rounds, time: float) -> tuple[int, dict[str, Any]]:
    """How many periods ahead `time` lies, and the start and end of the period around it."""
    config, arrivals = rounds.config, rounds.arrivals
    assert arrivals and config.every
    start, end = period_around(time, config.every, config.timezone)
    return periods_between(arrivals.start, start, config.every), {"start": start, "end": end}


def _jump(rounds: Rounds, n: int) -> None:
    """Skip periods that had no call, noting the gain so that it can be undone for a wrong clock."""
    config, arrivals = rounds.config, rounds.arrivals
    assert arrivals
    arrivals.jumped_from, arrivals.longest_jump = arrivals.end, max(arrivals.longest_jump, n)
    if config.carry_over:
        rounds.refill([(n - 1) * share for share in config.share])
    for k, (account, share) in enumerate(zip(rounds.accounts.each, config.share, strict=True)):
        if config.carry_over:
            account.jump_gain = 0 if config.is_unlimited(k, share) else share
        else:
            account.jump_gain = account.granted - account.remaining  # what had been used


def begin_period(rounds: Rounds, event: Event) -> None:
    data, clock, config = event.data, rounds.clock, rounds.config
    rounds.end()
    clock.lengths = clock.recent_lengths(config.horizon)
    if rounds.arrivals and config.every:
        if (n := periods_between(rounds.arrivals.start, data["start"], config.every)) > 1:
            _jump(rounds, n)
        rounds.time.note(event.time)
        rounds.refill(config.share)
        rounds.arrivals.begin(data["start"], data["end"], data["horizon"])
    else:
        rounds.refill([int(amount * UNITS) for amount in data["budgets"]])
    rounds.expect(clock.round, data["horizon"])


def _move_calendar(rounds: Rounds, event: Event) -> None:
    """Move to another period with no refill. Undoing or redoing a jump also moves its money."""
    data, arrivals, config = event.data, rounds.arrivals, rounds.config
    assert arrivals and config.every
    n = periods_between(arrivals.start, data["start"], config.every)
    if n > 0:
        given = arrivals.longest_jump = arrivals.taken_back * config.carry_over
    elif data["verdict"] != "jump undone":
        given = 0
    elif config.carry_over:
        given = max(n, -arrivals.longest_jump)
    else:
        given = -(event.time < arrivals.jumped_from)
    arrivals.taken_back = max(-given, 0)
    for account in rounds.accounts.each:
        account.add(given * account.jump_gain)
    arrivals.counts = []  # they were counted under a wrong time, so keep them out of the profile
    arrivals.begin(data["start"], data["end"], arrivals.usual)
    arrivals.since = event.time
    rounds.expect(rounds.clock.start, rounds.clock.horizon)


def judge_clock(rounds: Rounds, event: Event) -> None:
    rounds.counts.clock_jumps += 1
    if event.data["verdict"] == "ignored":
        rounds.time.ignored = event.data["reading"]
        return
    for choice in rounds.open.values():
        choice.time = min(choice.time + max(event.time - rounds.time.latest, 0), event.time)
    rounds.time.move_to(event.time)
    if "start" in event.data:
        _move_calendar(rounds, event)
