"""The checked arguments that say which trials to play."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax import _checks
from cbwk_jax._arrays import n_bytes
from cbwk_jax.draws import Draws
from cbwk_jax.types import Environment, Policy, Problem, component, static


@component
class Job:
    """Trials `first_trial` to `first_trial + n_trials − 1` of `env`, at `budgets` `[n, K]`."""

    env: Environment
    budgets: Array
    seed: Array
    first_trial: Array
    horizon: int = static()
    n_trials: int = static()


@dataclass(frozen=True)
class Rules:
    """The static side of a run. With `stacked`, each policy leaf has a leading axis of variants."""

    horizon: int
    stop: str
    trace: bool = False
    stacked: bool = False

    def problem(self, env: Environment, budgets: Array) -> Problem:
        return Problem(env.spec, budgets, self.horizon)


def checked_job(
    env: Any, horizon: Any, budgets: Any, n_trials: Any, seed: Any, first_trial: Any
) -> Job:
    _checks.kind("env", env, Environment, "envs.linear()")
    k = env.spec.n_resources
    amounts = _checks.array("budgets", budgets, above=0)
    if amounts.ndim not in (1, 2) or amounts.shape[1:] not in ((), (k,)) or not amounts.size:
        raise ValueError(
            f"budgets must have shape [n], or [n, {k}] for this environment's {k} resource(s), "
            f"with n at least 1; got shape {list(amounts.shape)}"
        )
    if amounts.ndim == 1:
        amounts = amounts[:, None].repeat(k, axis=1)
    n_trials = _checks.count("n_trials", n_trials)
    first_trial = _checks.word("first_trial", first_trial)
    if not _checks.traced(first_trial) and int(first_trial) + n_trials > 2**32:
        raise ValueError(
            f"first_trial + n_trials must not pass 2**32, got {first_trial} + {n_trials}"
        )
    horizon = _checks.count("horizon", horizon)
    return Job(env, amounts, _checks.word("seed", seed), first_trial, horizon, n_trials)


def check_policy(name: str, policy: Any, job: Job) -> None:
    _checks.kind(name, policy, Policy, "policies.aupd(oracles.ridge())")
    policy.check(Problem(job.env.spec, np.ones(job.env.spec.n_resources), job.horizon))  # type: ignore[arg-type]


def bytes_per_trial(job: Job, policy: Policy) -> int:
    """What one trial touches in a round: its state, its instance, features and estimates."""
    spec = job.env.spec
    scratch = 4 * spec.n_actions * (2 * spec.n_features + 4 * (1 + spec.n_resources))
    return n_bytes(_carried.eval_shape(job.env, policy, job.horizon)) + scratch


def _carry(env: Environment, policy: Policy, horizon: int) -> Any:
    draws = Draws.for_trial(0, 0)
    problem = Problem(env.spec, jnp.ones(env.spec.n_resources), horizon)
    return env.instance(draws), policy.init(problem, draws)


_carried = jax.jit(_carry, static_argnums=2)  # for its cache of shapes; it is never run
