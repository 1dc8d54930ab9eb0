"""The running totals of a trial's constraints. Like budgets, they count observed outcomes."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import Sum
from cbwk_jax.core.periods import period_of
from cbwk_jax.engine.grades import Grades, sure_slack
from cbwk_jax.engine.ledger import cleared
from cbwk_jax.types import Problem, component


def rounds_counted(problem: Problem, t: Array) -> Array:
    """The rounds that constraints count before round t: the period's, or with carry-over all."""
    if problem.periods is None or problem.carry_over:
        return t
    return t - period_of(t, problem.horizon, problem.periods)[1]


@component
class Tally:
    """What constraints need besides the costs, which the ledger holds.

    Attributes:
        rewards: `[2]`, the period's total reward as observed, and as reported to the policy.
        earlier: `[C]`, the `violation` when this period began.
        violation: `[C]`, the sum of the periods' violations so far, or with carry-over the worst.
    """

    rewards: Sum
    earlier: Array
    violation: Array

    @staticmethod
    def open(n_constraints: int) -> Tally:
        zeros = jnp.zeros(n_constraints)
        return Tally(Sum(jnp.zeros(2), jnp.zeros(2)), zeros, zeros)

    def reopened(self, problem: Problem, begins: Array) -> Tally:
        earlier = jnp.where(begins, self.violation, self.earlier)
        return replace(self, rewards=cleared(self.rewards, problem, begins), earlier=earlier)

    def slack(self, problem: Problem, t: Array, known_costs: Array, grades: Grades | None) -> Array:
        constraints, rounds = problem.spec.constraints, rounds_counted(problem, t)
        assert constraints
        known = jnp.append(self.rewards.value[1], known_costs)
        if grades is None:
            return constraints.slack(known, rounds)
        known = known.at[0].add(grades.unheard_error - grades.told)
        return sure_slack(constraints, known, rounds, grades.standard_error(problem.spec.scales[0]))

    def after(self, problem: Problem, t: Array, rewards: Array, costs: Array) -> Tally:
        """The tally after round t, given the round's `rewards` and the period's total `costs`."""
        assert problem.spec.constraints
        sums, rounds = self.rewards + rewards, rounds_counted(problem, t) + 1
        own = problem.spec.constraints.violation(jnp.append(sums.value[0], costs), rounds)
        whole = jnp.maximum(self.earlier, own) if problem.carry_over else self.earlier + own
        return Tally(sums, self.earlier, whole)
