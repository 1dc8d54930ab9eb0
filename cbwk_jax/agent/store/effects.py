"""What each kind of event does to an agent, whether it is new or replayed from a store or log."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from cbwk_jax.agent.accounts.account import UNITS
from cbwk_jax.agent.choices import CANCELLED, EXPIRED, KeptChoice
from cbwk_jax.agent.config import transposed
from cbwk_jax.agent.learning import recompiling
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.agent.store import closing
from cbwk_jax.agent.store.closing import recall_sample, recorded_choice
from cbwk_jax.agent.timing.calendar import periods_between
from cbwk_jax.storage.events import Event, Id, check_format, features_of, spec_from_json

History = Callable[[Id], Sequence[Event]]  # looks up a choice's events; empty without a store
SLOW = ("arm", "constraints")  # the kinds of event that recompile, which takes seconds


def _request(rounds: Rounds, event: Event) -> None:
    """Replay the recorded decision, so that the accounts are the same under any policy."""
    config, data, compiled = rounds.config, event.data, rounds.compiled
    features, absent = features_of(event, config.spec), data.get("absent", [])
    stated = transposed(data["greatest_cost"]) if "greatest_cost" in data else None
    rounds.begin(features, data.get("row", 0), event.time, stated)
    barred = absent + data.get("unaffordable", [])
    compiled.masks[:] = config.without(absent) + config.without(barred)
    if event.id is None:
        return rounds.skip()
    arm, (reward, *costs) = config.actions[data["arm"]], data["estimates"]
    compiled.decision.write(arm, reward, *costs, data["probability"])
    is_stated = stated is not None and arm < config.spec.n_arms
    decision = arm, data["probability"], reward, costs
    rounds.open[event.id] = choice = rounds.play(*decision, data["held"], event.time, is_stated)
    if isinstance(event.id, str):
        choice.fingerprint = data["fingerprint"]
    else:
        rounds.next_id = max(rounds.next_id, event.id + 1)


def _outcome(rounds: Rounds, event: Event) -> None:
    if event.id is not None and (choice := rounds.open.get(event.id)):
        reward = event.data.get("reward") if choice.reward is None else None
        cost = event.data.get("cost") if choice.cost is None else None
        rounds.take_outcome(event.id, reward, cost)


def _expiry(rounds: Rounds, event: Event) -> None:
    if rounds.config.tolerance:
        rounds.time.note(event.time)
    if event.id is not None and event.id in rounds.open:
        defaults = event.data["default_reward"], event.data.get("default_cost")
        closing.expire(rounds, event.id, *defaults)


def _choice_of(rounds: Rounds, event: Event, history: History) -> KeptChoice:
    """The choice that a `late` or `correction` event is about.

    A choice from a saved file has no events, and this worker may have forgotten it. The event then
    supplies enough to book the money.
    """
    assert event.id is not None
    data, kept = event.data, rounds.open.get(event.id) or rounds.closed.get(event.id)
    if choice := kept or recorded_choice(rounds.config, history(event.id)):
        return choice
    arm, round = rounds.config.actions[data["arm"]], data.get("round", 0)
    return KeptChoice(arm, 1.0, 0.0, data["period"], [], round, 0.0, fate=CANCELLED)


def _late(rounds: Rounds, event: Event, history: History) -> None:
    history = functools.cache(history)  # one query serves the choice and its sample
    data, choice = event.data, _choice_of(rounds, event, history)
    if data.get("is_cancelled"):
        return closing.cancel_late(rounds, choice, data["booked"])
    if choice.fate == EXPIRED and not choice.sample and event.id is not None:
        for made in (x for x in history(event.id) if x.kind == "choice"):
            recall_sample(rounds, choice, made)
    closing.take_late_outcome(rounds, choice, data["booked"], data.get("reward"), data.get("cost"))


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


def _period(rounds: Rounds, event: Event) -> None:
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


def _clock(rounds: Rounds, event: Event) -> None:
    rounds.counts.clock_jumps += 1
    if event.data["verdict"] == "ignored":
        rounds.time.ignored = event.data["reading"]
        return
    for choice in rounds.open.values():
        choice.time = min(choice.time + max(event.time - rounds.time.latest, 0), event.time)
    rounds.time.move_to(event.time)
    if "start" in event.data:
        _move_calendar(rounds, event)


def _forecast(rounds: Rounds, event: Event) -> None:
    if rounds.arrivals and "usual" in event.data:
        rounds.arrivals.usual, rounds.arrivals.check_round = event.data["usual"], 0
    rounds.expect(rounds.clock.start, event.data["horizon"])


def _restate_holds(rounds: Rounds) -> None:
    config = rounds.config
    for account, greatest in zip(rounds.accounts.each, config.stated, strict=True):
        account.set_stated(greatest)
    for choice in rounds.open.values():
        is_usual = choice.arm < config.spec.n_arms and config.offered[choice.arm]
        if is_usual and choice.cost is None and not choice.is_stated:
            rounds.accounts.restate(choice)


def _settings(rounds: Rounds, event: Event) -> None:
    before, config = rounds.config, replace(rounds.config, **event.data["settings"])
    if config.constraints != before.constraints:
        recompiling.change_constraints(rounds, config)
    rounds.end()
    rounds.config = config
    if config.tolerance and not before.tolerance:
        rounds.time.latest = event.time
    if config.greatest_cost != before.greatest_cost:
        _restate_holds(rounds)
    if event.data["has_budgets"]:
        for k, (account, share) in enumerate(zip(rounds.accounts.each, config.share, strict=True)):
            is_unlimited = config.is_unlimited(k, account.limit)
            account.revise(share, config.carry_over, is_unlimited, rounds.clock.round)
        rounds.expect(rounds.clock.start, rounds.clock.horizon)


def apply(rounds: Rounds, event: Event, history: History = lambda id: ()) -> None:
    match event.kind:
        case "choice" | "refusal":
            _request(rounds, event)
        case "outcome":
            _outcome(rounds, event)
        case "expiry":
            _expiry(rounds, event)
        case "cancellation":
            if event.id is not None and event.id in rounds.open:
                closing.cancel(rounds, event.id)
        case "late":
            _late(rounds, event, history)
        case "correction":
            choice = _choice_of(rounds, event, history)
            closing.correct(rounds, choice, event.data["booked"], event.data["cost"])
        case "period":
            _period(rounds, event)
        case "clock":
            _clock(rounds, event)
        case "forecast":
            _forecast(rounds, event)
        case "settings" | "constraints":
            _settings(rounds, event)
        case "arm":
            spec = spec_from_json(event.data["spec"])
            recompiling.add_arm(rounds, spec, event.data["greatest_cost"])
        case "retirement":
            rounds.config = replace(rounds.config, retired=event.data["retired"])
        case "start" | "upgrade":
            check_format("an event", event.data)
        case kind if kind != "earlier":  # only `read_log` uses `earlier` events
            raise ValueError(f"an event of kind {kind!r} is from a later release; upgrade")
