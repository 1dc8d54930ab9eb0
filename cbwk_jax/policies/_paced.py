"""`paced`, this project's own policy. docs/reference/paced.md states its rule.

Rewards and costs are divided by their scales. R is the remaining budget, b is B/T, p is a price
before `pressure`, and g is a round's cost less its target. `auto` shares some of these functions.
"""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import total
from cbwk_jax.core.description import factory
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._selection import BestAffordable
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.types import (
    Budget,
    Decision,
    Estimate,
    Feedback,
    Observation,
    Oracle,
    Policy,
    Problem,
    component,
)

HIGHEST_PRICE = 1e15  # its square still fits float32


def narrowed(estimate: Estimate, reward_share: Array, cost_share: Array) -> tuple[Array, Array]:
    """r̃ and c̃: the means, moved these shares of the way to their optimistic bounds."""
    reward, cost = estimate.mean[0], estimate.mean[1:]
    return (
        reward + reward_share * (estimate.upper[0] - reward),
        cost + cost_share * (estimate.lower[1:] - cost),
    )


def price_scale(prices: Array, rate: Array) -> Array:
    """0.4 p + 0.6 (p·b)/b + 0.15: steps grow with the price, and with the value of all budgets."""
    return 0.4 * prices + 0.6 * total(prices * rate) / rate + 0.15


def adagrad_step(prices: Array, step: Array, excess: Array, squares: Array) -> Array:
    """p ← [p + step · g/√Σg²]⁺, capped since lasting overspending makes p grow exponentially."""
    return jnp.clip(prices + step * excess / jnp.sqrt(squares), 0.0, HIGHEST_PRICE)


def pressure(even: Array, rate: Array) -> Array:
    """clip(b/target, 0.1, 10), a factor on p that reacts to a large cost faster than steps can."""
    return 1 / jnp.clip(even / rate, 0.1, 10.0)


def shrunk_squares(squares: Array, change: Array) -> Array:
    """Σg² after b has changed by this factor. It shrinks, so that the steps grow again."""
    return jnp.maximum(squares * jnp.minimum(change, 1 / change) ** 2, 1e-30)


def unit_rate(problem: Problem) -> Array:
    """b, divided by each cost's scale."""
    return problem.rate / problem.spec.scales[1:]


def charge_ratio(prices: Array, usual: Array) -> Array:
    """ρ = λ·c°/r°, for a `usual` round's reward r° and costs c°. Above 1, prices are too high."""
    return total(prices * usual[1:]) / jnp.maximum(usual[0], 1e-9)


def early_end_target(prices: Array, usual: Array, remaining: Array) -> Array:
    """R min(ρ, 1)⁴ (λ·c°)/(λ·R), at most R: R over the rounds that it will last, faded by ρ."""
    burn = total(prices * usual[1:]) / jnp.maximum(total(prices * remaining), 1e-9)
    fade = jnp.clip(charge_ratio(prices, usual), 0.0, 1.0) ** 4
    return remaining * jnp.minimum(burn * fade, 1.0)


@component
class Pace:
    """p, Σg² and the factor on p. `usual` is the running mean (r°, c°), or None with a null arm."""

    prices: Array
    squares: Array
    pressure: Array
    usual: Array | None


@component
class Paced(Pacing):
    """Each method is one part of the rule, so that the ablation can replace it alone."""

    step: Array
    reward_width: Array
    cost_width: Array

    replans_each_period = False
    takes_constraints = False

    def first_prices(self, rate: Array) -> Array:
        """p = (0.3/b)^0.3/K, which is higher for a tighter budget."""
        return (0.3 / rate) ** 0.3 / len(rate)

    def target(self, problem: Problem, observation: Observation) -> Array:
        """R/(T − t): the remaining budget, spread evenly over the remaining rounds."""
        return observation.remaining / jnp.maximum(problem.rounds_left(observation.round), 1)

    def charge(self, decision: Decision, feedback: Feedback) -> Array:
        """The cost that moves the prices, which is the observed one."""
        return feedback.cost

    def pressure(self, problem: Problem, target: Array) -> Array:
        return pressure(target, problem.rate)

    def share_left(self, problem: Problem, observation: Observation) -> Array:
        """s = min R/B. The bounds narrow with s, since exploring pays only while budget remains."""
        return jnp.clip((observation.remaining / problem.budgets).min(), 0.0, 1.0)

    def move(self, prices: Array, rate: Array, excess: Array, squares: Array) -> Array:
        """The prices after a round in which spending passed the target by `excess`."""
        step = self.step * (0.1 / rate) ** 0.12 * price_scale(prices, rate)
        return adagrad_step(prices, step, excess, squares)

    def may_end_early(self, problem: Problem) -> bool:
        """Without a null arm, running out early can earn more than lasting on cheap, poor arms."""
        return not problem.spec.null_arm

    def init(self, problem: Problem) -> Pace:
        rate = unit_rate(problem)
        usual = jnp.zeros(1 + len(rate)) if self.may_end_early(problem) else None
        squares = jnp.maximum(rate**2, 1e-30)
        return Pace(self.first_prices(rate), squares, jnp.ones_like(rate), usual)

    def replan(self, problem: Problem, state: Pace, budget: Budget) -> Pace:
        return replace(state, squares=shrunk_squares(state.squares, budget.change))

    def prices(self, problem: Problem, state: Pace) -> Array:
        unit = problem.spec.scales
        prices = state.prices * state.pressure
        if state.usual is not None:
            prices /= jnp.maximum(charge_ratio(prices, state.usual), 1.0)
        return prices * (unit[0] / unit[1:])

    def outlook(
        self, problem: Problem, state: Pace, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        share_left = self.share_left(problem, observation)
        return narrowed(estimate, self.reward_width * share_left, self.cost_width * share_left)

    def update(
        self,
        problem: Problem,
        state: Pace,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Pace:
        unit, usual = problem.spec.scales, state.usual
        target = even = self.target(problem, observation)
        if usual is not None:
            chosen = jnp.append(decision.reward_estimate, decision.cost_estimate) / unit
            usual += (chosen - usual) * (4 / (observation.round + 4))
            left = observation.remaining / unit[1:]
            early = early_end_target(state.prices * state.pressure, usual, left)
            target = jnp.maximum(even, early * unit[1:])
        excess = (self.charge(decision, feedback) - target) / unit[1:]
        squares = state.squares + excess**2
        prices = self.move(state.prices, unit_rate(problem), excess, squares)
        return Pace(prices, squares, self.pressure(problem, even), usual)


@factory
def paced(
    oracle: Oracle,
    *,
    step: float = 0.16,
    reward_width: float = 0.5,
    cost_width: float = 0.15,
    cost_oracle: Oracle | None = None,
) -> Policy:
    """Pace by adaptive price steps, and explore less as the budget runs down.

    This policy is the project's own, and has no proved bound. Its defaults suit any units, but were
    fitted on linear problems with little noise; elsewhere use `auto`. Without a null arm it may
    choose to run out early, so under `stop="never"` it can overspend; `pgd` suits soft budgets.

    Args:
        oracle: Models reward, and costs too unless `cost_oracle` is given.
        step: How fast prices move, relative to their size.
        reward_width: The share of the oracle's width that is used on reward while no budget is
            spent.
        cost_width: Likewise on costs.
        cost_oracle: Models costs.
    """
    pacing = Paced(
        checks.number("step", step, at_least=0),
        checks.number("reward_width", reward_width, at_least=0),
        checks.number("cost_width", cost_width, at_least=0, at_most=1),
    )
    return composed(oracle, pacing, selection=BestAffordable(), cost_oracle=cost_oracle)
