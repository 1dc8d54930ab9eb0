"""How `auto` prices constraints. Every target and every row has a range of length 1."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.policies._auto_prices import recent_squares, running_mean
from cbwk_jax.policies._compose import one_period
from cbwk_jax.policies._paced import adagrad_step
from cbwk_jax.policies._soft import row_scales
from cbwk_jax.types import Decision, Feedback, Observation, Problem, Spec, component

CSTEP = 0.3
ADD = 1.0
KEEP = 0.3
NOW = 0.5
GAIN = 0.5
CLIP = 2.0
IMPLIED = 1.0


def reserve(deviation: Array, rounds_left: Array, period: int) -> Array:
    """The slack to aim for, so that chance is unlikely to undo it before the end."""
    return deviation * (NOW * jnp.sqrt(rounds_left) + KEEP * period**0.5)


def urgency(spare: Array, deviation: Array, rounds_left: Array) -> Array:
    """A factor on the price, by how many standard deviations of the rounds left it is behind."""
    return jnp.exp(jnp.clip(-GAIN * spare / (deviation * jnp.sqrt(rounds_left)), -CLIP, CLIP))


@component
class ConstraintPrices:
    """`prices`, `squares` and `urgency` are `[C]`, and work as a budget's do.

    Attributes:
        variance: `[C]`, the running mean of g².
        size: That of the objective's absolute value.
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
        """As the objective for each unit of a row."""
        return self.prices * self.urgency * (spec.objective_scale / row_scales(spec))

    def budget_unit(self, spec: Spec) -> Array | float:
        """A cost that is minimized may lie far below its scale, and so must budgets' prices."""
        return self.size if spec.constraints and spec.constraints.minimized else 1.0

    def worth(self, spec: Spec) -> Array:
        """`[1 + K]`, what each target is worth before the budgets are priced."""
        prices = jnp.append(jnp.zeros(spec.n_resources), self.in_own_units(spec))
        return spec.worth(prices) * (spec.scales / spec.objective_scale)

    def spendable(self, spec: Spec, remaining: Array, rounds_left: Array) -> Array:
        """To explore by, a cost that is minimized counts as a budget of what it usually takes."""
        if not (spec.constraints and spec.constraints.minimized):
            return remaining
        is_own = jnp.arange(1, 1 + spec.n_resources) == spec.constraints.minimized
        is_known = is_own & (self.size > 0)
        return jnp.where(
            is_known, jnp.minimum(remaining, IMPLIED * self.size * rounds_left), remaining
        )

    def moved(
        self,
        problem: Problem,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
        t: Array,
    ) -> ConstraintPrices:
        spec = problem.spec
        assert (constraints := spec.constraints) and observation.slack is not None
        expected = jnp.append(decision.reward_estimate, decision.cost_estimate)
        seen, unit = jnp.append(feedback.reward, feedback.cost), row_scales(spec)
        g = -constraints.slack(seen, 1) / unit
        variance = running_mean(self.variance, g**2, t)
        size = running_mean(self.size, abs(constraints.gain(expected)) / spec.objective_scale, t)
        deviation = jnp.sqrt(variance + 1e-20)
        rounds = jnp.maximum(problem.rounds_left(observation.round) - 1, 1).astype(float)
        spare = (
            observation.slack / unit - g - reserve(deviation, rounds, one_period(problem).horizon)
        )
        excess = -constraints.slack(expected, 1) / unit - spare / rounds
        squares = recent_squares(self.squares, excess, t)
        step = CSTEP * (self.prices + ADD * (size + 1e-9) / jnp.maximum(deviation, 1e-6))
        prices = adagrad_step(self.prices, step, excess, squares)
        return ConstraintPrices(prices, squares, urgency(spare, deviation, rounds), variance, size)
