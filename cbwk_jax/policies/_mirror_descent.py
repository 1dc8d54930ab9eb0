"""Dual mirror descent, after Balseiro, Lu and Mirrokni."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import any_of
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._pacing import Pacing, plain
from cbwk_jax.policies._pgd import ProjectedGradient, checked_margin
from cbwk_jax.policies._selection import BestAffordable
from cbwk_jax.policies._shared.composed import Composed, composed
from cbwk_jax.policies._shared.queues import advance_queue, check_per_resource
from cbwk_jax.policies._shared.scales import checked_step, price_step
from cbwk_jax.types import (
    Decision,
    Estimate,
    Feedback,
    Observation,
    Oracle,
    Policy,
    Problem,
    State,
    component,
    static,
)


@component
class DualDescent(Pacing):
    """λ ← [λ + step (c − b)]⁺, from λ = `start`. Arms are scored on the oracle's means.

    c is the played arm's observed cost if `observed` is set, and otherwise its estimated cost.
    """

    step: Array | None
    start: Array | None
    observed: bool = static()
    is_scaled: bool = static(default=False)

    def check(self, problem: Problem) -> None:
        check_per_resource("start", self.start, problem)

    def init(self, problem: Problem) -> Array:
        return jnp.zeros_like(problem.budgets) + (0.0 if self.start is None else self.start)

    def prices(self, problem: Problem, state: Array) -> Array:
        return state

    def outlook(
        self, problem: Problem, state: Array, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        return plain(estimate)

    def update(
        self,
        problem: Problem,
        state: Array,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Array:
        step = price_step(problem, self.step, self.is_scaled)
        cost = feedback.cost if self.observed else decision.cost_estimate
        return advance_queue(state, step * cost, step * problem.rate)


@component
class MirrorDescent(ProjectedGradient):
    """The same rule from λ = 0 on estimated costs, stored as the queue Q = λ/step."""

    def outlook(
        self, problem: Problem, state: Array, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        return plain(estimate)


@component
class PassesWhenShort(Composed):
    """Plays the null arm if the best arm is unaffordable, but reports the best arm's estimates."""

    def decide(
        self, problem: Problem, state: State, observation: Observation, draws: Draws
    ) -> Decision:
        best = super().decide(problem, state, observation, draws)
        if not problem.spec.null_arm:
            return best
        is_short = any_of(best.cost_estimate > observation.remaining)
        return replace(best, arm=jnp.where(is_short, problem.spec.n_arms, best.arm))


@factory
def mirror_descent(
    oracle: Oracle,
    *,
    step: float | None = None,
    cost_oracle: Oracle | None = None,
    as_published: bool = False,
    start: Any = None,
    units: str = "ranges",
) -> Policy:
    """After Balseiro, Lu and Mirrokni: play argmax r̄ − λ·c̄, then λ ← [λ + step (c̄ − b)]⁺.

    This is `pgd` with no margin, on the oracle's means, among the affordable arms. With
    `oracles.exact()` it shows the regret that is due to pacing alone.

    Args:
        oracle: As in `aupd`. Its bounds go unused.
        step: By default 1/√T.
        as_published: Choose the best arm even if it is unaffordable, and move the prices by its
            cost. The null arm, if there is one, is then played in its place.
        start: The first prices: one number or one per resource; by default 0. If they are given,
            the policy keeps no queue, and reports its prices instead.
    """
    is_scaled, size = checks.is_scaled(units), checked_step(step)
    pacing: Pacing = MirrorDescent(size, checked_margin(0), is_scaled)
    if start is not None:
        pacing = DualDescent(size, checks.array("start", start, at_least=0), False, is_scaled)
    selection = None if as_published else BestAffordable()
    policy = composed(oracle, pacing, selection=selection, cost_oracle=cost_oracle, units=units)
    return PassesWhenShort(**vars(policy)) if as_published else policy
