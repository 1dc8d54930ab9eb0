"""Checking an engine's trace against a plain float64 loop that is forced to play the same arms."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core.draws import Draws
from cbwk_jax.engine.measuring import measured
from cbwk_jax.engine.results import Trace, Trials
from cbwk_jax.engine.round import respond
from cbwk_jax.types import Budget, Environment, Feedback, Observation, Policy, Problem

RTOL, ATOL = 1e-3, 2e-4


@jax.jit
def _follow(env: Environment, policy: Policy, budgets: Array, draws: Draws, trace: Trace) -> Any:
    """For each round, pairs of what the trace has and what it should have."""
    problem, instance = Problem(env.spec, budgets, len(trace.action)), env.instance(draws)
    refits, replans = policy.refit_rounds(problem), policy.replan_rounds(problem)

    def step(carry: Any, row: Trace) -> Any:
        state, t, remaining = carry
        now, prices = draws.at(t), policy.prices(problem, state)
        context = env.context(instance, now)
        seen = Observation(
            env.features(instance, context), t, remaining, env.means(instance, context)
        )
        own = policy.decide(problem, state, seen, now)
        made = {"reward_estimate": row.reward_estimate, "cost_estimate": row.cost_estimate}
        feedback = Feedback(row.reward_seen, row.cost_seen)
        state = policy.update(problem, state, seen, replace(own, arm=row.action, **made), feedback)
        costs = jnp.where(own.arm == row.action, own.cost_estimate, row.cost_estimate)
        pairs = {
            # Another arm may be chosen only in a near tie.
            "score": [x.reward_estimate - prices @ x.cost_estimate for x in (row, own)],
            "cost_estimate": [row.cost_estimate, costs],
            "queue": [row.queue, policy.queue(problem, state)],
            "outcome": [
                jnp.append(row.reward_seen, row.cost_seen),
                respond(env, instance, context, env.noise(now), row.action)[1],
            ],
        }
        budget = Budget(t + 1, remaining - row.cost_seen, jnp.ones_like(remaining))
        for rounds, work in [
            (refits, lambda s: policy.refit(problem, s, budget.round)),
            (replans, lambda s: policy.replan(problem, s, budget)),
        ]:
            if rounds:
                state = lax.cond(jnp.isin(t + 1, jnp.array(rounds)), work, lambda s: s, state)
        return (state, budget.round, budget.remaining), pairs

    return lax.scan(step, (policy.init(problem, draws), jnp.int32(0), budgets), trace)[1]


def errors(
    env: Environment, policy: Policy, trials: Trials, budget: int, trial: int
) -> dict[str, float]:
    """For one run with seed 0: each quantity's worst error, as a share of what is allowed."""

    def widened(x: Any) -> np.ndarray:
        return np.asarray(x, float if np.asarray(x).dtype.kind == "f" else None)

    trace = jax.tree.map(lambda x: np.asarray(x)[budget, trial], trials.trace)
    env = measured(env, trials.horizon)
    given = env, policy, trials.budgets[budget], Draws.for_trial(0, trial), trace
    inputs, n = jax.tree.map(widened, given), int(trials.rounds[budget, trial])
    with jax.enable_x64():
        pairs = jax.device_get(_follow(*inputs))
    return {
        name: float((abs(ours - exact) / (ATOL + RTOL * abs(exact)))[:n].max())
        for name, (ours, exact) in pairs.items()
    }
