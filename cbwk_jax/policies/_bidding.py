"""Bidders that bid a multiple of the impression's value, with no model of the market."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._compose import one_period
from cbwk_jax.policies._fixed import Unchanging
from cbwk_jax.policies._queues import advance_queue
from cbwk_jax.policies._scales import price_step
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


def _check_auction(problem: Problem) -> None:
    spec = problem.spec
    if spec.auction is None or not spec.null_arm or spec.n_resources != 1:
        raise ValueError("a bidder needs the bids of envs.auctions, and this spec has none")


def bid_up_to(problem: Problem, observation: Observation, amount: Array) -> Decision:
    """The greatest bid within the amount and the budget left. Its estimates are those of a win."""
    auction, n = problem.spec.auction, problem.spec.n_arms
    assert auction
    arm = auction.greatest_within(jnp.minimum(amount, observation.remaining[0]))
    if (available := observation.available) is not None:
        lower = jnp.where(
            available[:n] & (jnp.arange(n) <= arm) & (arm < n), jnp.arange(n), -1
        ).max()
        arm = jnp.where(lower < 0, n, lower)
    bid = jnp.where(arm < n, auction.bid(jnp.minimum(arm, n - 1)), 0.0)
    return Decision(arm, (arm < n) * observation.features[0, 0], bid[None], jnp.ones(()))


@component
class LinearBid(Unchanging):
    multiplier: Array

    def check(self, problem: Problem) -> None:
        _check_auction(problem)

    def init(self, problem: Problem, draws: Draws) -> None:
        return None

    def decide(
        self, problem: Problem, state: None, observation: Observation, draws: Draws
    ) -> Decision:
        return bid_up_to(problem, observation, self.multiplier * observation.features[0, 0])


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
        amount = observation.features[0, 0] / jnp.maximum(state[0], 1e-30)
        return bid_up_to(problem, observation, amount)

    def advance(
        self,
        problem: Problem,
        state: Array,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> tuple[Array, Any]:
        step = price_step(one_period(problem), self.step, is_scaled=True)
        return advance_queue(state, step * feedback.cost, step * problem.rate), None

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
    """For `envs.auctions`: bid value/λ, then λ ← [λ + step (cost − b)]⁺ (dual descent).

    Under the second-price rule that is the best bid at the price λ, whatever the market. It needs
    no pass over the bids, so it is far faster than a policy with an oracle. λ starts where the
    greatest value would bid the most that a win can cost.

    Args:
        step: By default 1/√T in each target's scale, where T is the length of a period.
    """
    return PacedBid(checks.optional_number("step", step, at_least=0))
