"""What to trace of an environment and of a policy, to notice that a user has edited one."""

from __future__ import annotations

import contextlib
from typing import Any

import jax.numpy as jnp
import numpy as np

from cbwk_jax.core.draws import Draws
from cbwk_jax.engine.delays import blank_observation
from cbwk_jax.engine.derivatives import without_derivative
from cbwk_jax.identity.edits import notice_edits
from cbwk_jax.types import Environment, Feedback, Policy, Problem

_DRAWS: Any = Draws(*np.zeros(3, np.uint32))


def _env_calls(env: Environment, draws: Draws) -> Any:
    instance = env.instance(draws)
    context, arm = env.context(instance, draws), jnp.int32(0)
    seen = env.observe(env.mean(instance, context, arm), arm, env.noise(draws))
    support = None
    with contextlib.suppress(ValueError):  # it has none
        support = env.support(instance)
    shown = env.features(instance, context), env.means(instance, context), env.row(context)
    return env.spec, seen, support, shown


def _policy_calls(policy: Policy, problem: Problem, draws: Draws) -> Any:
    state, observation = policy.init(problem, draws), blank_observation(policy, problem)
    decision = policy.decide(problem, state, observation, draws)
    feedback = Feedback(jnp.zeros(()), problem.rate)
    state = policy.update(problem, state, observation, decision, feedback)
    reports = policy.prices(problem, state), policy.queue(problem, state), policy.queue_law(problem)
    refits = np.array(policy.refit_rounds(problem), int)
    return decision, state, reports, refits, policy.refit(problem, state, observation.round)


def notice_env_edits(env: Environment) -> None:
    notice_edits(_env_calls, env, _DRAWS)


def notice_policy_edits(policy: Policy, problem: Problem) -> None:
    without_derivative(notice_edits(_policy_calls, policy, problem, _DRAWS))
