"""Bidders that bid a multiple of the impression's value, with no model of the market."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.auction import rounding_of
from cbwk_jax.policies._fixed import Unchanging
from cbwk_jax.policies._shared.composed import one_period
from cbwk_jax.types import (
    Decision,
    EarlyFeedback,
    Observation,
    Policy,
    Problem,
    Sample,
    State,
    component,
)

_PRICE_LIMITS = 1e-6, 1e12  # in scaled units; multiplicative steps could reach 0 or overflow


def _check_auction(problem: Problem) -> None:
    spec = problem.spec
    if spec.auction is None or not spec.null_arm or spec.n_resources != 1:
        raise ValueError("a bidder needs the bids of envs.auctions, and this spec has none")


def bid_up_to(problem: Problem, observation: Observation, amount: Array) -> Decision:
    """The greatest available bid within `amount` and the budget. The estimates assume a win."""
    auction, n = problem.spec.auction, problem.spec.n_arms
    assert auction
    arm = auction.greatest_within(jnp.minimum(amount, observation.remaining[0]))
    if (available := observation.available) is not None:
        is_allowed = available[:n] & (jnp.arange(n) <= arm) & (arm < n)
        lower = jnp.where(is_allowed, jnp.arange(n), -1).max()
        arm = jnp.where(lower < 0, n, lower)
    bid = jnp.where(arm < n, auction.bid(jnp.minimum(arm, n - 1)), 0.0)
    return Decision(arm, (arm < n) * observation.features[0, 0], bid[None], jnp.ones(()))


@component
class LinearBid(Unchanging):
    multiplier: Array

    def check(self, problem: Problem) -> None:
        _check_auction(problem)

    def decide(
        self, problem: Problem, state: None, observation: Observation, draws: Draws
    ) -> Decision:
        amount = self.multiplier * observation.features[0, 0]
        return bid_up_to(problem, observation, amount + rounding_of(amount))


def moved_price(price: Array, step: Array, excess: Array) -> Array:
    """λ ← λ (1 + step · excess), but at least λ/2."""
    return price * jnp.maximum(1 + step * excess, 0.5)


@component
class PacedBid(Policy):
    """The state is λ `[1]`."""

    step: Array | None

    def check(self, problem: Problem) -> None:
        _check_auction(problem)

    def init(self, problem: Problem, draws: Draws) -> Array:
        return problem.spec.scales[0] / problem.spec.scales[1:]

    def decide(
        self, problem: Problem, state: Array, observation: Observation, draws: Draws
    ) -> Decision:
        return bid_up_to(problem, observation, observation.features[0, 0] / state[0])

    def advance(
        self,
        problem: Problem,
        state: Array,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> tuple[Array, Any]:
        scales, rounds = problem.spec.scales, problem.rounds_left(observation.round)
        usual = (one_period(problem).budgets * scales[1:]) ** -0.5
        excess = feedback.cost - observation.remaining / jnp.maximum(rounds, 1)
        price = moved_price(state, usual if self.step is None else self.step, excess)
        return jnp.clip(price, *(x * scales[0] / scales[1:] for x in _PRICE_LIMITS)), None

    def learn(self, problem: Problem, state: State, sample: Sample) -> State:
        return state

    def prices(self, problem: Problem, state: Array) -> Array:
        return state


@factory
def linear_bid(multiplier: float) -> Policy:
    """For `envs.auctions`: the greatest bid within multiplier × value and the budget left."""
    return LinearBid(checks.number("multiplier", multiplier, at_least=0))


@factory
def paced_bid(*, step: float | None = None) -> Policy:
    """For `envs.auctions`: bid value/λ, then λ ← λ (1 + step (cost − R/rounds left)).

    Under the second-price rule, value/λ is the best bid at the price λ, whatever the market. The
    policy does not score every bid, so it is far faster than one with an oracle. λ starts where the
    greatest value would bid the most that a win can cost.

    Args:
        step: By default 1/√(B × the cost's scale), for one period's budget B.
    """
    return PacedBid(checks.optional_number("step", step, at_least=0))
