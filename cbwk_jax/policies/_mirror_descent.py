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
from cbwk_jax.policies._shared.queues import DualDescent, checked_step
from cbwk_jax.types import (
    Decision,
    Estimate,
    Observation,
    Oracle,
    Policy,
    Problem,
    State,
    component,
)


@component
class MirrorDescent(ProjectedGradient):
    """Projected gradient descent on the oracle's means."""

    def outlook(
        self, problem: Problem, state: Array, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        return plain(estimate)


@component
class PassesWhenShort(Composed):
    """Plays the null arm for one that it cannot pay for. The estimates stay that arm's."""

    def decide(
        self, problem: Problem, state: State, observation: Observation, draws: Draws
    ) -> Decision:
        wish = super().decide(problem, state, observation, draws)
        if not problem.spec.null_arm:
            return wish
        is_short = any_of(wish.cost_estimate > observation.remaining)
        return replace(wish, arm=jnp.where(is_short, problem.spec.n_arms, wish.arm))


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
    """After Balseiro, Lu and Mirrokni: `pgd` with no margin, on means, among affordable arms.

    With `oracles.exact()` it shows what pacing alone costs.

    Args:
        oracle: As in `aupd`. Its bounds go unused.
        step: By default 1/√T.
        cost_oracle: As in `aupd`.
        as_published: Take the best arm whether or not it can be paid for, and move the prices by
            its cost. If it cannot, play the null arm in its place, where there is one.
        start: The first prices: one number or one per resource; by default 0. With them it keeps
            no queue.
        units: As in `aupd`.
    """
    is_scaled = checks.is_scaled(units)
    pacing: Pacing = MirrorDescent(checked_step(step), checked_margin(0), is_scaled)
    if start is not None:
        pacing = DualDescent(
            checked_step(step), checks.array("start", start, at_least=0), False, is_scaled
        )
    if as_published:
        return PassesWhenShort(
            **vars(composed(oracle, pacing, cost_oracle=cost_oracle, units=units))
        )
    return composed(
        oracle, pacing, selection=BestAffordable(), cost_oracle=cost_oracle, units=units
    )
