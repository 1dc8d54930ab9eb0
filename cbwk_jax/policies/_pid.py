"""A PID controller on spending, as used in ad pacing."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.policies._paced import unit_rate
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._selection import BestAffordable
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.types import Decision, Feedback, Observation, Oracle, Policy, Problem, component


@component
class Errors:
    """e, the spending so far beyond the even pace; Σe, its sum over rounds; and Δe."""

    now: Array
    summed: Array
    change: Array


@component
class Controller(Pacing):
    kp: Array | None
    ki: Array | None
    kd: Array

    def init(self, problem: Problem) -> Errors:
        return Errors(*[jnp.zeros_like(problem.budgets)] * 3)

    def prices(self, problem: Problem, state: Errors) -> Array:
        rate, unit = unit_rate(problem), problem.spec.scales
        kp = (rate * problem.horizon) ** -0.5 if self.kp is None else self.kp
        ki = kp**2 * rate / 4 if self.ki is None else self.ki
        signal = kp * state.now + ki * state.summed + self.kd * state.change
        return jnp.maximum(signal, 0.0) * (unit[0] / unit[1:])

    def update(
        self,
        problem: Problem,
        state: Errors,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Errors:
        change = (feedback.cost - problem.rate) / problem.spec.scales[1:]
        now = state.now + change
        # Prices cannot be negative, so the sum is clipped at 0 too, which prevents windup.
        return Errors(now, jnp.maximum(state.summed + now, 0.0), change)


@factory
def pid(
    oracle: Oracle,
    *,
    kp: float | None = None,
    ki: float | None = None,
    kd: float = 0.0,
    cost_oracle: Oracle | None = None,
) -> Policy:
    """Play the best affordable r̂ − λ·č, with λ = [kp e + ki Σe + kd Δe]⁺, as in ad pacing.

    e is what has been spent beyond the even pace. Rewards and costs are divided by their scales.

    Args:
        kp: By default 1/√B.
        ki: By default kp² b/4: critical damping, if a unit of price cuts spending by b a round.
        kd: 0 makes it the usual PI controller.
    """
    pacing = Controller(
        checks.optional_number("kp", kp, at_least=0),
        checks.optional_number("ki", ki, at_least=0),
        checks.number("kd", kd, at_least=0),
    )
    return composed(oracle, pacing, selection=BestAffordable(), cost_oracle=cost_oracle)
