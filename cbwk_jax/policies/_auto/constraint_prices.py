"""How `auto` prices constraints. docs/reference/auto.md states the rule.

A constraint is met if Σg ≤ 0, where g is divided by its scale. σ² is the running mean of g², n is
the number of rounds left, and the slack is −Σg so far.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import take, total
from cbwk_jax.policies._auto.awaited import Awaited
from cbwk_jax.policies._auto.prices import recent_squares, running_mean
from cbwk_jax.policies._paced import adagrad_step
from cbwk_jax.policies._shared.composed import one_period
from cbwk_jax.policies._shared.soft_constraints import row_scales
from cbwk_jax.types import Decision, Feedback, Observation, Problem, Spec, component

STEP, FIRST_STEP, FIRST_DEVIATION = 0.3, 0.1, 0.5
RESERVE = 0.5
SUFFICIENT = 0.25  # a minimized objective's size is at least this share of `least_sufficient`
MOST_FEATURES = 4  # caps m in `radius`, since one overlooked arm can put a bound out of reach
URGENCY, MOST_URGENT = 0.7, 3.0


def reserve(problem: Problem, deviation: Array, rounds_left: Array) -> Array:
    """σ(√n + √T)/2 · √(1 + ½ ln P) for P periods: a slack that chance is unlikely to use up."""
    rounds = jnp.sqrt(rounds_left) + math.sqrt(one_period(problem).horizon)
    return RESERVE * deviation * rounds * math.sqrt(1 + math.log(problem.periods or 1) / 2)


def urgency(spare: Array, deviation: Array, rounds_left: Array) -> Array:
    """exp(−0.7 z), a factor on the price, where the slack is z deviations σ√n past the reserve."""
    z = spare / (deviation * jnp.sqrt(rounds_left))
    return jnp.exp(jnp.clip(-URGENCY * z, -MOST_URGENT, MOST_URGENT))


def constraint_step(prices: Array, size: Array, variance: Array, round: Array) -> Array:
    """η = 0.3 (μ + 0.1 u/σ), for the price μ and the objective's usual size u.

    The first outcomes may have g = 0 by chance, so σ² includes a first guess that fades as 1/t.
    """
    deviation = jnp.sqrt(variance + FIRST_DEVIATION**2 / (round + 1))
    return STEP * (prices + FIRST_STEP * (size + 1e-9) / deviation)


def least_sufficient(spec: Spec, means: Array, available: Array | None) -> Array:
    """The minimized cost of the cheapest arm that would meet the constraints, or else come nearest.

    `means` are `[1 + K, A]`, in the user's units.
    """
    assert spec.constraints
    constraints, means = spec.constraints, means[:, : spec.n_arms]
    excess = (constraints.uses(means) - constraints.rates[:, None]) / row_scales(spec)[:, None]
    is_offered = True if available is None else available[: spec.n_arms]
    shortfall = jnp.where(is_offered, total(jnp.maximum(excess, 0.0)), jnp.inf)
    return jnp.where(shortfall <= shortfall.min(), abs(constraints.gain(means)), jnp.inf).min()


def is_reward_guessed(spec: Spec, awaited: Awaited | None, arm: Array) -> Array | bool:
    """Whether no reward of this arm has arrived yet. The null arm's is known."""
    if awaited is None:
        return False
    return (arm < spec.n_arms) & take(awaited.rewards == 0, jnp.maximum(arm, 0))


@component
class ConstraintPrices:
    """`prices`, `squares` and `urgency` are `[C]`, and act like a budget's p, G and pressure.

    Attributes:
        variance: σ² `[C]`.
        size: u, the running mean of the objective's absolute value.
    """

    prices: Array
    squares: Array
    urgency: Array
    variance: Array
    size: Array

    @staticmethod
    def start(n: int) -> ConstraintPrices:
        zeros = jnp.zeros(n)
        return ConstraintPrices(zeros, zeros + 1e-30, zeros + 1, zeros, jnp.zeros(()))

    def in_own_units(self, spec: Spec) -> Array:
        """The prices in the user's units: objective per unit of each constraint."""
        return self.prices * self.urgency * (spec.objective_scale / row_scales(spec))

    def gain_unit(self, spec: Spec) -> Array | float:
        """The factor on budgets' prices: u for a minimized cost, which may be far below 1."""
        return self.size if spec.constraints and spec.constraints.minimized else 1.0

    def worth(self, spec: Spec) -> Array:
        """`[1 + K]`, what each target is worth before the budgets are priced."""
        prices = jnp.append(jnp.zeros(spec.n_resources), self.in_own_units(spec))
        return spec.worth(prices) * (spec.scales / spec.objective_scale)

    def moved(
        self,
        problem: Problem,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
        age: Array,
        is_guess: Array | bool,
        means: Array,
        lasting: Array,
    ) -> ConstraintPrices:
        """The state after a played round. A guessed reward moves no price that depends on it.

        The budgets are planned to last for the share `lasting` of the rounds left.
        """
        spec, constraints, unit = problem.spec, problem.spec.constraints, row_scales(problem.spec)
        assert constraints and observation.slack is not None
        expected = jnp.append(decision.reward_estimate, decision.cost_estimate)
        g = -constraints.slack(jnp.append(feedback.reward, feedback.cost), 1) / unit
        variance = running_mean(self.variance, g**2, age)
        size = abs(constraints.gain(expected))
        if constraints.minimized:  # playing only free arms would leave u, and the step, at 0
            sufficient = least_sufficient(spec, means, observation.available)
            size = jnp.maximum(size, SUFFICIENT * sufficient)
        size = running_mean(self.size, size / spec.objective_scale, age)

        deviation = jnp.sqrt(variance + 1e-20)
        rounds = jnp.maximum(problem.rounds_left(observation.round) - 1, 1).astype(float)
        lasts = jnp.maximum(lasting * rounds, 1.0)
        slack, rounds = observation.slack + (rounds - lasts) * constraints.rates, lasts
        spare = slack / unit - g - reserve(problem, deviation, rounds)
        excess = -constraints.slack(expected, 1) / unit - spare / rounds
        excess *= ~(jnp.array([0 in row[:2] for row in constraints.rows]) & is_guess)
        squares = recent_squares(self.squares, excess, age)
        step = constraint_step(self.prices, size, variance, age)
        prices = adagrad_step(self.prices, step, excess, squares)
        return ConstraintPrices(prices, squares, urgency(spare, deviation, rounds), variance, size)
