"""The horizon in segments, and what is checked and recorded as each ends.

A segment ends at a point of the curve, or where the policy refits or plans again.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import if_due
from cbwk_jax.engine.job import Rules
from cbwk_jax.engine.reacting import with_envs_records
from cbwk_jax.engine.results import Totals, curve_rounds
from cbwk_jax.engine.round import TrialInputs, TrialState, in_its_period, remaining, slack, world_of
from cbwk_jax.types import Budget, Environment, Policy, Problem, State

# Larger leaves are not searched for NaN: they are histories, whose values were checked on arrival.
# A world may stack the states of many rivals, so its limit is higher.
_LARGEST_CHECKED_LEAF, _LARGEST_IN_A_WORLD = 4096, 2**18


class Schedule(NamedTuple):
    """Numbers of rounds: the curve's `points`, `pauses` to refit or replan, and their union."""

    points: np.ndarray
    pauses: tuple[int, ...]
    ends: np.ndarray


def due_rounds(policy: Policy, problem: Problem) -> tuple[set[int], set[int]]:
    """The rounds at which `refit` is due, and those at which `replan` is."""
    refits = {int(t) for t in policy.refit_rounds(problem) if t < problem.horizon}
    replans = {int(t) for t in policy.replan_rounds(problem) if 0 < t < problem.horizon}
    return refits, replans


def schedule(policy: Policy, problem: Problem) -> Schedule:
    points, pauses = curve_rounds(problem.horizon), sorted(set.union(*due_rounds(policy, problem)))
    return Schedule(points, tuple(pauses), np.union1d(points, pauses).astype(np.int32))


def spending(trial: TrialState) -> TrialState:
    """The trial without its large parts: all that `between_rounds` needs besides the state."""
    return replace(trial, state=None, delayed=None, instance=None)


def between_rounds(
    policy: Policy, problem: Problem, state: State, trial: TrialState, t: Array, stop: str
) -> State:
    """The policy's state after the refit and the new plan that are due before round t."""

    def replan(state: State) -> State:
        now = in_its_period(problem, trial, t, stop)
        left = remaining(problem, now, t)
        budget = Budget(t, left, jnp.ones_like(left), slack=slack(problem, now, t))
        return policy.replan(problem, state, budget)

    refits, replans = due_rounds(policy, problem)
    state = if_due(lambda x: policy.refit(problem, x, t), state, t, refits, refits | replans)
    return if_due(replan, state, t, replans, refits | replans)


def with_settled_types(first: TrialState, later: TrialState) -> TrialState:
    """Give each Python number in the `first` state its dtype after a round, as `lax.scan` does."""
    return jax.tree.map(
        lambda a, b: jnp.asarray(a, b.dtype) if jax.typeof(a).weak_type else a, first, later
    )


def _without_nan(is_valid: Array, state: State, largest: int) -> Array:
    for leaf in jax.tree.leaves(state):
        if jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.size <= largest:
            is_valid &= ~jnp.isnan(leaf).any()
    return is_valid


def flag_nan_state(trial: TrialState, due: Array | bool = True) -> TrialState:
    """Flag a trial whose state holds a NaN. `argmax` can hide one from the round's own checks."""
    is_valid = jnp.isfinite(trial.queue + trial.prices).all()
    is_valid = _without_nan(is_valid, trial.state, _LARGEST_CHECKED_LEAF)
    ledger, is_valid = trial.ledger, is_valid | jnp.logical_not(due)
    finite = ledger.finite & (is_valid | ~ledger.live)
    if trial.instance is not None:  # a world that reacts goes on after the policy has stopped
        is_clean = _without_nan(jnp.bool_(True), trial.instance, _LARGEST_IN_A_WORLD)
        finite &= is_clean | jnp.logical_not(due)
        is_valid &= finite
    return replace(trial, ledger=replace(ledger, finite=finite, live=ledger.live & is_valid))


def totals(env: Environment, inputs: TrialInputs, trial: TrialState, rules: Rules) -> Totals:
    ledger, violation = trial.ledger, trial.tally.violation if trial.tally else None
    spent = ledger.spent(len(trial.prices) - (0 if violation is None else len(violation)))
    recorded = with_envs_records(trial.recorded, *world_of(env, inputs, trial, rules))
    return Totals(ledger.reward, spent, trial.prices, trial.queue, recorded, violation)
