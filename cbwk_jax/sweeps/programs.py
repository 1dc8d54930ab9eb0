"""Hashes of what a sweep's policies and its environment compute."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from cbwk_jax.benchmarks.specs import BenchmarkSpec
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.traces import traced_hash
from cbwk_jax.engine.job import Job
from cbwk_jax.engine.round import TrialInputs, begin, play_round
from cbwk_jax.engine.segments import schedule
from cbwk_jax.types import Environment, Policy


def policy_program(job: Job, policy: Policy, stop: str) -> str:
    rules = job.rules(stop)

    def run(env: Environment, policy: Policy, budgets: Any, draws: Draws, t: Any) -> Any:
        problem = rules.problem(env, budgets)
        first = begin(policy, problem, draws, stop, jnp.bool_(True))
        inputs = TrialInputs(budgets, draws, env.instance(draws))
        later, row = play_round(env, policy, inputs, first, t, rules)
        refits = np.array(schedule(policy, problem).refits, int)
        return later, row, refits, len(refits) and policy.refit(problem, later.state, t)

    draws = Draws(job.seed, job.seed, job.seed)
    return traced_hash(run, job.env, policy, job.budgets[0], draws, np.int32(0))


def means_program(job: Job) -> str:
    """What the fluid value is solved from."""
    draws = Draws(job.seed, job.seed, job.seed)
    return traced_hash(BenchmarkSpec("fluid", job.horizon).table, job.env, draws)
