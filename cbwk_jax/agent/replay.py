"""What each kind of event does to an agent, whether it is its own, another worker's or a log's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from cbwk_jax.agent.accounts import UNITS
from cbwk_jax.agent.arms import add_arm
from cbwk_jax.agent.choices import CANCELLED, EXPIRED, KeptChoice
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.data.events import Event, features_of, spec_from_json


def _mask(config: AgentConfig, left_out: Sequence[str]) -> bytes:
    return (
        bytes(name not in left_out for name in config.actions) if left_out else config.every_action
    )


def _request(rounds: Rounds, event: Event) -> None:
    """The decision is the recorded one, so the accounts are the same under any policy."""
    config, data, compiled = rounds.config, event.data, rounds.compiled
    features, absent = features_of(event, config.spec), data.get("absent", [])
    rounds.begin(features, data.get("row", 0), event.time)
    compiled.masks[:] = _mask(config, absent) + _mask(config, absent + data.get("unaffordable", []))
    if event.id is None:
        return rounds.skip()
    arm, (reward, *costs) = config.actions[data["arm"]], data["estimates"]
    compiled.decision.write(arm, reward, *costs, data["probability"])
    choice = rounds.play(arm, data["probability"], reward, costs, data["held"], event.time)
    rounds.open[event.id] = choice
    if isinstance(event.id, str):
        choice.fingerprint = data["fingerprint"]
    else:
        rounds.next_id = max(rounds.next_id, event.id + 1)


def _outcome(rounds: Rounds, event: Event) -> None:
    if event.id is not None and (choice := rounds.open.get(event.id)):
        reward = event.data.get("reward") if choice.reward is None else None
        cost = event.data.get("cost") if choice.cost is None else None
        rounds.hear(event.id, reward, cost)


def _close(rounds: Rounds, event: Event) -> None:
    if event.id is not None and event.id in rounds.open:
        fate = EXPIRED if event.kind == "expiry" else CANCELLED
        rounds.close(event.id, fate, event.data.get("default_reward"))


def _late(rounds: Rounds, event: Event) -> None:
    """News of a closed choice, which may be forgotten here. So the event says what stood for it."""
    data, cost = event.data, event.data.get("cost")
    choice = None if event.id is None else rounds.closed.get(event.id)
    choice = choice or KeptChoice(rounds.config.actions[data["arm"]], 1.0, 0.0, 0, [], 0, 0.0)
    rounds.end()
    rounds.take_in(choice, data.get("reward"), cost)
    if rounds.tally and "counted" in data:
        if data.get("is_cancelled"):
            rounds.tally.add(data["period"], -1, -data["counted"])
        elif "reward" in data:
            rounds.tally.add(data["period"], 0, data["reward"] - data["counted"])
    if data.get("is_cancelled"):
        choice.fate, zeros = CANCELLED, [0.0] * len(data["booked"])
        rounds.counts.cancellations += 1
        rounds.accounts.rebook(data["period"], data["booked"], zeros, zeros)
    elif cost and choice.cost:
        rounds.accounts.rebook(data["period"], data["booked"], cost, choice.cost)


def _period(rounds: Rounds, event: Event) -> None:
    data, clock = event.data, rounds.clock
    rounds.end()
    rounds.accounts.refill([int(x * UNITS) for x in data["budgets"]], rounds.config.carry_over)
    clock.lengths = clock.recent_lengths(rounds.config.horizon)
    if rounds.arrivals:
        rounds.arrivals.begin(data["start"], data["end"], data["horizon"])
    rounds.expect(clock.round, data["horizon"])


def _forecast(rounds: Rounds, event: Event) -> None:
    if rounds.arrivals and "usual" in event.data:
        rounds.arrivals.usual, rounds.arrivals.check_round = event.data["usual"], 0
    rounds.expect(rounds.clock.start, event.data["horizon"])


def _restate_holds(rounds: Rounds) -> None:
    accounts = rounds.accounts
    for account, greatest in zip(accounts.each, rounds.config.stated, strict=True):
        account.state(greatest)
    for choice in (x for x in rounds.open.values() if x.arm < rounds.config.spec.n_arms):
        if choice.cost is None and choice.opening == accounts.opening:
            amounts = accounts.amounts(choice.arm, choice.held)
            for k, held, estimated in choice.reservations:
                accounts.each[k].held += int(amounts[k] * UNITS) - held
                choice.reservations[k] = k, int(amounts[k] * UNITS), estimated


def _settings(rounds: Rounds, event: Event) -> None:
    before, settings = rounds.config, event.data["settings"]
    rounds.end()
    rounds.config = config = replace(before, **settings)
    if config.greatest_cost != before.greatest_cost:
        _restate_holds(rounds)
    if event.data["has_budgets"]:
        for account, old, new in zip(rounds.accounts.each, before.share, config.share, strict=True):
            added = new - (old if config.carry_over else account.limit)
            account.limit, account.left = account.limit + added, account.left + added
        rounds.expect(rounds.clock.start, rounds.clock.horizon)


def _arm(rounds: Rounds, event: Event) -> None:
    add_arm(rounds, spec_from_json(event.data["spec"]), event.data["greatest_cost"])


_EFFECTS: dict[str, Callable[[Rounds, Event], None]] = {
    "choice": _request,
    "refusal": _request,
    "outcome": _outcome,
    "expiry": _close,
    "cancellation": _close,
    "late": _late,
    "period": _period,
    "forecast": _forecast,
    "settings": _settings,
    "arm": _arm,
}


def apply(rounds: Rounds, event: Event) -> None:
    if effect := _EFFECTS.get(event.kind):
        effect(rounds, event)
    elif event.kind not in ("start", "earlier"):
        raise ValueError(f"an event of kind {event.kind!r} is from a later release; upgrade")


def recorded_choice(config: AgentConfig, events: Sequence[Event]) -> KeptChoice | None:
    """A closed choice, from all the events with its id."""
    if not events or events[0].kind != "choice":
        return None
    first, data = events[0], events[0].data
    held = [(k, int(amount * UNITS), 0) for k, amount in enumerate(data["held"])]
    arm, estimate = config.actions[data["arm"]], data["estimates"][0]
    choice = KeptChoice(arm, data["probability"], estimate, data["period"], held, 0, first.time)
    choice.fingerprint = data.get("fingerprint")
    for kind, _, _, data, _ in events[1:]:
        choice.reward, choice.cost = (
            data.get("reward", choice.reward),
            data.get("cost", choice.cost),
        )
        if kind == "expiry":
            choice.fate = EXPIRED
            choice.reservations = [(k, int(x * UNITS), 0) for k, x in enumerate(data["held"])]
            if data.get("default_reward") is not None and arm < config.spec.n_arms:
                choice.reward_estimate = data["default_reward"]
        elif kind == "cancellation" or data.get("is_cancelled"):
            choice.fate = CANCELLED
    return choice
