"""AUPD (Guo and Liu 2025): a virtual queue sets the price of each resource.

Other policies share its eq. 6, `composed.lagrangian`, and its eq. 7, `queues.advance_queue`.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.policies._shared.queues import Queued, target_with_margin
from cbwk_jax.policies._shared.scales import step_unit, units
from cbwk_jax.types import Oracle, Policy, Problem, QueueLaw, component, static


def trade_off(budgets: Array, horizon: int, v_scale: Array) -> Array:
    """V = v_scale · b√T, where b = B/T for the smallest budget (Algorithm 1)."""
    return v_scale * (budgets / horizon).min() * math.sqrt(horizon)


def equalising_gain(budgets: Array) -> Array:
    """B/B_k, which rescales each resource so that all budgets equal the least (footnote 1)."""
    return budgets.min() / budgets


@component
class VirtualQueue(Queued):
    """Q ← [Q + č − b]⁺ and λ = Q/V, with each resource multiplied by its `equalising_gain`."""

    v_scale: Array
    is_scaled: bool = static(default=False)

    def queue_law(self, problem: Problem) -> QueueLaw:
        budgets = problem.budgets / units(problem, self.is_scaled)[1]
        target = problem.rate
        if problem.n_soft:  # no stopping rule enforces a constraint, so aim inside its bound
            is_soft = jnp.arange(len(target)) >= len(target) - problem.n_soft
            target = jnp.where(is_soft, target_with_margin(problem, None, self.is_scaled), target)
        return QueueLaw(equalising_gain(budgets), target, jnp.zeros(()))

    def prices(self, problem: Problem, state: Array) -> Array:
        budgets = problem.budgets / units(problem, self.is_scaled)[1]
        step = equalising_gain(budgets) / trade_off(budgets, problem.horizon, self.v_scale)
        return state * (step * step_unit(problem, self.is_scaled))


@factory
def aupd(
    oracle: Oracle,
    *,
    v_scale: float = 1.0,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """AUPD's Algorithm 1: play argmax V r̂ − Σ Q č, then Q ← [Q + č − b]⁺.

    The paper's regret bound needs valid confidence bounds, as in
    `ridge(radius=self_normalised(...))`. The oracles' default widths are narrower, with no
    guarantee.

    With unequal budgets, resource k's estimates are multiplied by B/B_k, and its queue is reported
    in those units. As an extension of the paper, each constraint gets a queue too, which is charged
    the observed outcomes and has `pgd`'s margin.

    Args:
        oracle: Models reward, and costs too unless `cost_oracle` is given.
        v_scale: V = v_scale · b√T. It is 1 in the theorem and 0.1 in the paper's experiment.
        cost_oracle: Models costs.
        units: The paper has rewards and costs from 0 to 1. `"ranges"` divides each by its scale
            before applying the rule and its defaults, and `"raw"` does not. Either way, your
            arguments and the queue are in your units. With `"raw"` the rule also ignores refused
            rounds, and gives every tie to the first arm.
    """
    pacing = VirtualQueue(checks.number("v_scale", v_scale, above=0), checks.is_scaled(units))
    return composed(oracle, pacing, cost_oracle=cost_oracle, units=units)
