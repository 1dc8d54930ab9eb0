"""Choices that close without a whole outcome, and the news that comes after that."""

from __future__ import annotations

from cbwk_jax.agent.choices import CANCELLED, EXPIRED, KeptChoice
from cbwk_jax.agent.rounds import Rounds
from cbwk_jax.data.events import Id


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
                account.arms[choice.arm].hear(cost)
    _close(rounds, id, choice)


def _mark_cancelled(rounds: Rounds, choice: KeptChoice) -> None:
    """It counts as no request at all."""
    if choice.counted is not None:
        rounds.count_reward(choice, choice.counted, -1)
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


def hear_late(
    rounds: Rounds,
    choice: KeptChoice,
    booked: list[float],
    reward: float | None,
    cost: list[float] | None,
) -> None:
    """The cost is booked whatever became of the choice, but only one that expired teaches."""
    rounds.end()
    rounds.take_in(choice, reward, cost)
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
    """The policy's pacing hears of the difference, unless it was spared one of the two costs."""
    rounds.end()
    told = []
    for (low, high), old, new in zip(rounds.config.fences[1:], booked, cost, strict=True):
        told.append(new if low <= min(old, new) and max(old, new) <= high else old)
    rounds.accounts.rebook(choice, booked, cost, told)
    choice.outliers = {**(choice.outliers or {}), "cost": cost}
    rounds.counts.corrections += 1
    for account, old, new in zip(rounds.accounts.each, booked, cost, strict=True):
        if new > old and choice.arm < len(account.arms):  # later holds must allow for it
            account.arms[choice.arm].hear(new)
            account.state(account.stated)
