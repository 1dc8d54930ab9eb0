"""Refusing a budget of 0 that would end a learner's run before it could find the free arms."""

from __future__ import annotations

from functools import partial

import jax
import numpy as np
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.component import parts_of
from cbwk_jax.core.draws import Draws
from cbwk_jax.engine.job import Job
from cbwk_jax.types import Environment, Oracle, Policy

_PROBES = 1024


@partial(jax.jit, static_argnums=2)
def _has_free_gain(env: Environment, is_empty: Array, horizon: int) -> Array:
    """Whether, in a sample of rounds, some arm earns a reward and uses no empty resource."""

    def in_trial(trial: Array) -> Array:
        draws = Draws.for_trial(0, trial)
        instance = env.instance(draws)
        draws = draws.at(draws.integers("probe", horizon))
        means = env.means(instance, env.context(instance, draws))
        return ((means[0] > 0) & ((means[1:] <= 0) | ~is_empty[:, None]).all(axis=0)).any()

    return lax.map(in_trial, np.arange(_PROBES, dtype=np.uint32)).any()


def _learns_costs(policy: Policy) -> bool:
    return not policy.sees_means and bool(parts_of(policy, Oracle))


def check_empty_budgets(job: Job, policies: list[Policy], stop: str) -> None:
    """Auctions are exempt since bids are known, and periods since each one resumes the run."""
    is_final = stop in ("strict", "paper") and not job.periods and not job.env.spec.auction
    if not is_final or not any(map(_learns_costs, policies)) or checks.traced(job.env, job.budgets):
        return
    for is_empty in np.unique(np.asarray(job.budgets) <= 0, axis=0):
        with jax.ensure_compile_time_eval():
            if is_empty.any() and _has_free_gain(job.env, is_empty, job.horizon):
                raise ValueError(
                    f'with a budget of 0, stop="{stop}" ends a run at the first arm that costs '
                    'anything, so a policy that learns cannot find the free ones. Pass stop="skip"'
                )
