"""AUPD (Guo and Liu 2025): a virtual queue sets the price of each resource."""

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
    """V = v_scale · b√T, for the smallest budget (AUPD, Algorithm 1)."""
    return v_scale * (budgets / horizon).min() * math.sqrt(horizon)


def equalising_gain(budgets: Array) -> Array:
    """B/B_k, which turns each resource's budget into the smallest (AUPD, footnote 1)."""
    return budgets.min() / budgets


@component
class VirtualQueue(Queued):
    v_scale: Array
    is_scaled: bool = static(default=False)

    def queue_law(self, problem: Problem) -> QueueLaw:
        budgets = problem.budgets / units(problem, self.is_scaled)[1]
        target = problem.rate
        if problem.n_soft:  # no stop holds a constraint, so its queue aims inside the bound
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

    Its proved bound needs confidence bounds that hold, as `ridge(radius=self_normalised(...))` has.
    The oracles' default widths are narrower, and carry no guarantee.

    With unequal budgets, resource k's estimates are multiplied by B/B_k, and its queue is
    reported in those units. Each constraint gets a queue too, on what was observed and with
    `pgd`'s margin. That is this project's own extension.

    Args:
        oracle: Models reward, and costs too unless `cost_oracle` is given.
        v_scale: V = v_scale · b√T. It is 1 in the theorem and 0.1 in the paper's experiment.
        cost_oracle: Models costs.
        units: The paper has rewards and costs from 0 to 1. `"ranges"` divides each by its scale to
            apply the rule and its defaults, and `"raw"` applies them to the values as they are.
            Either way, arguments that you give and the queue are in your units. In raw units the
            rule also ignores refused rounds, and gives every tie to the first arm.
    """
    pacing = VirtualQueue(checks.number("v_scale", v_scale, above=0), checks.is_scaled(units))
    return composed(oracle, pacing, cost_oracle=cost_oracle, units=units)
