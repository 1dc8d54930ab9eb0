"""Expiry and cancellation of choices, and outcomes and corrections that arrive later.

A closed choice that this worker no longer keeps is rebuilt from the store's events.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cbwk_jax.agent.accounts.account import UNITS
from cbwk_jax.agent.choices import CANCELLED, EXPIRED, KeptChoice
from cbwk_jax.agent.config import AgentConfig
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.storage.events import Event, Id, features_of, features_shape


def _close(rounds: Rounds, id: Id, choice: KeptChoice) -> None:
    if choice.cost is None:
        rounds.accounts.settle(choice, booked := choice.booked, booked)
    rounds.deliver(choice, choice.reward is None, choice.cost is None)
    del rounds.open[id]
    rounds.closed.add(id, choice)


def expire(
    rounds: Rounds, id: Id, default_reward: float | None, default_cost: list[float] | None
) -> None:
    rounds.end()
    choice, counts = rounds.open[id], rounds.counts
    choice.fate = EXPIRED
    counts.expiries += 1
    if choice.arm < rounds.config.spec.n_arms:
        choice.default_reward, choice.default_cost = default_reward, default_cost
        counts.missing_rewards += choice.reward is None
        if choice.reward is None and default_reward is not None:
            rounds.count_reward(choice, default_reward)
            rounds.reward_correction += default_reward - choice.reward_estimate
        if choice.cost is None and default_cost:
            for account, cost in zip(rounds.accounts.each, default_cost, strict=True):
                account.arms[choice.arm].observe(cost)
    _close(rounds, id, choice)


def _mark_cancelled(rounds: Rounds, choice: KeptChoice) -> None:
    """Remove the choice from the reward counts and the period's totals, as if never requested."""
    counted = choice.default_reward if choice.reward is None else choice.reported("reward")
    if counted is not None:
        rounds.count_reward(choice, counted, -1)
    if choice.opening == rounds.accounts.opening:
        rounds.tally.requests -= 1
        rounds.tally.reward -= choice.reward_estimate
        rounds.tally.grades.asked -= choice.arm < rounds.config.spec.n_arms
    choice.fate, choice.default_reward, choice.default_cost = CANCELLED, None, None
    rounds.counts.cancellations += 1


def cancel(rounds: Rounds, id: Id) -> None:
    rounds.end()
    _mark_cancelled(rounds, rounds.open[id])
    _close(rounds, id, rounds.open[id])


def cancel_late(rounds: Rounds, choice: KeptChoice, booked: list[float]) -> None:
    rounds.end()
    _mark_cancelled(rounds, choice)
    rounds.accounts.rebook(choice, booked, zeros := [0.0] * len(booked), zeros)


def take_late_outcome(
    rounds: Rounds,
    choice: KeptChoice,
    booked: list[float],
    reward: float | None,
    cost: list[float] | None,
) -> None:
    """Book the cost of any closed choice. The policy learns only if the choice had expired."""
    rounds.end()
    rounds.note_outcome(choice, reward, cost)
    if cost and choice.cost:
        rounds.accounts.rebook(choice, booked, cost, choice.cost)
    if choice.fate != EXPIRED:
        return
    if reward is not None and choice.reward is not None:
        if (told := choice.default_reward) is not None:
            rounds.count_reward(choice, told, -1)
        rounds.count_reward(choice, reward)
        rounds.reward_correction += choice.reward - (
            choice.reward_estimate if told is None else told
        )
        if choice.arm < rounds.config.spec.n_arms:
            rounds.counts.missing_rewards -= 1
            rounds.counts.late_rewards += 1
    rounds.deliver(choice, reward is not None, cost is not None, is_first=False)


def correct(rounds: Rounds, choice: KeptChoice, booked: list[float], cost: list[float]) -> None:
    """Rebook a cost. The policy is charged the difference, unless either cost is an outlier."""
    rounds.end()
    told = []
    for (low, high), old, new in zip(rounds.config.fences[1:], booked, cost, strict=True):
        told.append(new if low <= min(old, new) and max(old, new) <= high else old)
    rounds.accounts.rebook(choice, booked, cost, told)
    choice.outliers = {**(choice.outliers or {}), "cost": cost}
    rounds.counts.corrections += 1
    for account, old, new in zip(rounds.accounts.each, booked, cost, strict=True):
        if new > old and choice.arm < len(account.arms):  # later holds must allow for it
            account.arms[choice.arm].observe(new)
            account.set_stated(account.stated)


def recorded_choice(config: AgentConfig, events: Sequence[Event]) -> KeptChoice | None:
    """Rebuild a closed choice from all the events with its id."""
    if not events or events[0].kind != "choice":
        return None
    first, data = events[0], events[0].data
    held = [(k, int(amount * UNITS), 0) for k, amount in enumerate(data["held"])]
    arm, estimate = config.actions[data["arm"]], data["estimates"][0]
    made = data["period"], held, data.get("round", 0), first.time
    choice = KeptChoice(arm, data["probability"], estimate, *made)
    choice.fingerprint, choice.is_stated = data.get("fingerprint"), "greatest_cost" in data
    choice.is_stated &= arm < config.spec.n_arms
    for kind, _, _, data, _ in events[1:]:
        choice.reward = data.get("reward", choice.reward)
        choice.cost = data.get("cost", choice.cost)
        if kind == "expiry":
            choice.fate = EXPIRED
            choice.reservations = [(k, int(x * UNITS), 0) for k, x in enumerate(data["held"])]
            if arm < config.spec.n_arms:
                choice.default_reward = data["default_reward"]
                choice.default_cost = data.get("default_cost")
        elif kind == "cancellation" or data.get("is_cancelled"):
            choice.fate, choice.default_reward, choice.default_cost = CANCELLED, None, None
    return choice


def _features_then(config: AgentConfig, event: Event) -> np.ndarray | None:
    """A choice's features, padded with zeros for arms added since. None if the shape is unknown."""
    spec, n_arms = config.spec, event.data.get("n_arms", config.spec.n_arms)
    width = spec.scaling.width(n_arms) if spec.scaling else spec.n_features
    then = replace(spec, n_arms=n_arms, n_features=width)
    if len(event.payload or b"") / np.prod(shape := features_shape(then)) not in (4, 8):
        return None
    padding = [(0, new - old) for new, old in zip(config.features_shape, shape, strict=True)]
    return np.pad(features_of(event, then), padding)


def recall_sample(rounds: Rounds, choice: KeptChoice, event: Event) -> None:
    """Rebuild a choice's pending sample by replaying its round, then restore the policy's state."""
    compiled, config, data = rounds.compiled, rounds.config, event.data
    if (features := _features_then(config, event)) is None:
        return
    rounds.end()
    kept = [(array, array.copy()) for array in compiled.arrays().values()]
    compiled.features[...] = features
    compiled.masks[:] = 2 * config.without(data.get("absent", ()))
    np.asarray(compiled.agent.moment.round)[...] = choice.round % 2**31
    np.asarray(compiled.agent.moment.row)[...] = data.get("row", 0)
    compiled.decision.write(choice.arm, *data["estimates"], choice.probability)
    compiled.feedback.write(*data["estimates"], True, False)
    compiled.end_round()
    choice.sample = compiled.sample.memory.tobytes()
    for array, before in kept:
        array[...] = before
