"""Constraints as further resources, so that any pacing rule can price them.

A constraint's row is its linear function of the reward and costs. Pacing rules assume costs that
are not negative and budgets that are positive, so each row and its bound are raised by a constant.
The objective takes the reward's place.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.types import (
    Budget,
    Constraints,
    Decision,
    Estimate,
    Feedback,
    Observation,
    Problem,
    QueueLaw,
    Spec,
    State,
    component,
    span,
)

_Known = TypeVar("_Known", Observation, Budget)
_LEAST_RATE = 1e-3  # the least raised bound, as a share of its row's scale


def _constraints(spec: Spec) -> Constraints:
    assert spec.constraints
    return spec.constraints


def row_scales(spec: Spec) -> Array:
    """`[C]`: the length of each row's range, which is the unit of its defaults."""
    return span(_constraints(spec).ranges(spec.usual_ranges))


def gain_and_uses(spec: Spec, reward: Array, cost: Array) -> tuple[Array, Array]:
    """The objective, and what is priced: the costs, followed by the rows of any constraints."""
    if spec.constraints is None:
        return reward, cost
    outcome = jnp.concatenate([jnp.asarray(reward)[None], cost])
    return spec.constraints.gain(outcome), jnp.concatenate([cost, spec.constraints.uses(outcome)])


def _raised_by(spec: Spec) -> Array:
    """`[K + C]`: the constant that is added to each row, and 0 for the real resources."""
    constraints = _constraints(spec)
    least = constraints.ranges(spec.usual_ranges)[:, 0]
    lift = jnp.maximum(-least, _LEAST_RATE * row_scales(spec) - constraints.rates)
    return jnp.append(jnp.zeros(spec.n_resources), lift)


def _problem(problem: Problem) -> Problem:
    spec, k = problem.spec, problem.spec.n_resources
    constraints, lift = _constraints(spec), _raised_by(spec)[k:]
    rows = constraints.ranges(spec.usual_ranges) + lift[:, None]
    ranges = jnp.vstack(
        [jnp.sort(constraints.gain(spec.usual_ranges)), spec.usual_ranges[1:], rows]
    )
    own = Spec(ranges, spec.n_arms, spec.n_features, spec.null_arm, delays=spec.delays)
    budgets = jnp.append(problem.budgets, (constraints.rates + lift) * problem.horizon)
    problem = replace(problem, is_empty=None, greatest_cost=None)
    return replace(problem, spec=own, budgets=budgets, n_soft=constraints.count)


def _with_slack(problem: Problem, known: _Known) -> _Known:
    """Append each constraint's remaining budget: its slack, plus its rate for each round left."""
    assert known.slack is not None
    k, assured = problem.spec.n_resources, _problem(problem).rate * problem.rounds_left(known.round)
    return replace(known, remaining=jnp.append(known.remaining, known.slack + assured[k:]))


def _estimate(spec: Spec, estimate: Estimate) -> Estimate:
    """Append the rows' estimates, with the widest bounds that the targets' bounds allow."""
    constraints, lift = _constraints(spec), _raised_by(spec)[spec.n_resources :, None]
    weights = constraints.uses(jnp.eye(len(estimate.mean)))[..., None]
    ends = jnp.stack([weights * estimate.lower, weights * estimate.upper])
    rows = constraints.uses(estimate.mean), ends.min(axis=0).sum(1), ends.max(axis=0).sum(1)
    sizes = jax.tree.map(
        lambda x: jnp.sqrt(((weights * x) ** 2).sum(axis=1)), (estimate.deviation, estimate.noise)
    )
    added = Estimate(*(row + lift for row in rows), *sizes)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), estimate, added)


@component
class WithConstraints(Pacing):
    """Shows `rule` the K resources and the C constraints as K + C resources."""

    rule: Pacing

    def check(self, problem: Problem) -> None:
        jax.eval_shape(lambda problem: self.rule.check(_problem(problem)), problem)

    def init(self, problem: Problem) -> State:
        return self.rule.init(_problem(problem))

    def prices(self, problem: Problem, state: State) -> Array:
        return self.rule.prices(_problem(problem), state)

    def update(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> State:
        """Charge constraints the observed outcome: no stop would make up for optimistic errors."""
        gain = gain_and_uses(problem.spec, decision.reward_estimate, decision.cost_estimate)[0]
        objective, uses = gain_and_uses(problem.spec, feedback.reward, feedback.cost)
        observed = Feedback(objective, uses + _raised_by(problem.spec))
        charged = jnp.append(decision.cost_estimate, observed.cost[problem.spec.n_resources :])
        chosen = replace(decision, reward_estimate=gain, cost_estimate=charged)
        seen = _with_slack(problem, observation)
        return self.rule.update(_problem(problem), state, seen, chosen, observed)

    def outlook(
        self, problem: Problem, state: State, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        """Only the reward and the real costs, from which the caller computes the rows."""
        seen, believed = _with_slack(problem, observation), _estimate(problem.spec, estimate)
        reward, costs = self.rule.outlook(_problem(problem), state, seen, believed)
        return reward, costs[: problem.spec.n_resources]

    def replan(self, problem: Problem, state: State, budget: Budget) -> State:
        change = jnp.append(budget.change, jnp.ones(_constraints(problem.spec).count))
        own = replace(_with_slack(problem, budget), change=change)
        return self.rule.replan(_problem(problem), state, own)

    def recorded(self, problem: Problem, state: State) -> dict[str, Array]:
        return self.rule.recorded(_problem(problem), state)

    def queue(self, problem: Problem, state: State) -> Array:
        return self.rule.queue(_problem(problem), state)

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        """With late feedback, a trace does not show what the constraints were charged."""
        spec = problem.spec
        if (law := self.rule.queue_law(_problem(problem))) is None:
            return None
        n = spec.n_resources if spec.delays else spec.n_prices
        return replace(law, gain=law.gain[:n], target=(law.target - _raised_by(spec))[:n])
