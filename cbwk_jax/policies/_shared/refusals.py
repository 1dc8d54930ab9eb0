"""What a policy remembers of the rounds that were refused for their cost."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import any_of
from cbwk_jax.types import Decision, EarlyFeedback, Observation, Problem, Spec, component


@component
class Refusals:
    """`excess` `[K, A]` is how far each action's costs exceeded the estimates when last refused.

    One excess may be noise, or belong to one context. So it is added to the estimates only after
    two refusals in a row, and only up to the round `until`. `wait` is the length of that pause. It
    doubles with each refusal, so an arm that never fits is requested about log₂ T times, and is
    reset if the arm proves affordable. `is_latest` marks an action whose refusal was the last
    event.
    """

    excess: Array
    until: Array
    wait: Array
    is_latest: Array

    @staticmethod
    def start(problem: Problem) -> Refusals | None:
        """None if the run refuses nothing, as in an agent, which offers only affordable arms."""
        if not problem.may_refuse or problem.overtime is not None:
            return None
        k, n = problem.spec.n_resources, problem.spec.n_actions
        return Refusals(
            jnp.zeros((k, n)), jnp.full(n, -1.0, float), jnp.zeros(n), jnp.zeros(n, bool)
        )

    def _are_too_expensive(self, observation: Observation, costs: Array) -> Array:
        return any_of(costs + self.excess > jnp.maximum(observation.remaining, 0.0)[:, None])

    def worth_asking(
        self, spec: Spec, observation: Observation, scores: Array, costs: Array
    ) -> Array:
        """`[A]`: the available actions, less those that would probably be refused again.

        If no other arm is worth playing, all stay, since a refusal loses no more than passing.
        """
        fits = ~self._are_too_expensive(observation, costs) | (observation.round > self.until)
        available = True if observation.available is None else observation.available
        is_other = fits & available & (scores >= 0 if spec.null_arm else True)
        return (fits | ~is_other[: spec.n_arms].any()) & available

    def after(
        self,
        problem: Problem,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> Refusals:
        if (refusal := feedback.refusal) is None:
            return self
        is_own, estimate = jnp.arange(len(self.wait)) == decision.arm, decision.cost_estimate
        is_refused = is_own & refusal.occurred
        was_wrong = (
            is_own & feedback.played & self._are_too_expensive(observation, estimate[:, None])
        )
        # Under the strict rule a refusal loses the rest of a period.
        first = problem.horizon / (problem.periods or 1) if problem.stop == "strict" else 1.0
        wait = jnp.maximum(2 * self.wait, first * self.is_latest).clip(0, 2.0**31)
        return Refusals(
            jnp.where(is_refused, jnp.maximum(refusal.cost - estimate, 0.0)[:, None], self.excess),
            jnp.where(is_refused, observation.round + wait, self.until),
            jnp.where(is_refused, wait, self.wait * ~was_wrong),
            jnp.where(refusal.occurred | feedback.played, is_refused, self.is_latest),
        )
