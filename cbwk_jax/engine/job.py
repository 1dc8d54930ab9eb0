"""The checked arguments that say which trials to play."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax._changing import check_world
from cbwk_jax.core import checks
from cbwk_jax.core.arrays import n_bytes
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.periods import MOST_PERIODS
from cbwk_jax.engine.delays import open_post
from cbwk_jax.engine.edits import notice_env_edits
from cbwk_jax.engine.measuring import measured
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
    periods: int | None = static(default=None)
    carry_over: bool | None = static(default=None)

    def rules(self, stop: str, trace: bool = False, stacked: bool = False) -> Rules:
        return Rules(self.horizon, stop, trace, stacked, self.periods, self.carry_over)


@dataclass(frozen=True)
class Rules:
    """The static side of a run. With `stacked`, each policy leaf has a leading axis of variants."""

    horizon: int
    stop: str
    trace: bool = False
    stacked: bool = False
    periods: int | None = None
    carry_over: bool | None = None

    def problem(self, env: Environment, budgets: Array) -> Problem:
        periods, carry_over = self.periods, self.carry_over
        return Problem(env.spec, budgets, self.horizon, periods=periods, carry_over=carry_over)


def checked_budgets(budgets: Any, k: int) -> Any:
    """`[n, K]`."""
    amounts = checks.array("budgets", budgets, above=0)
    if amounts.ndim not in (1, 2) or amounts.shape[1:] not in ((), (k,)) or not amounts.size:
        raise ValueError(
            f"budgets must have shape [n], or [n, {k}] for this environment's {k} resource(s), "
            f"with n at least 1; got shape {list(amounts.shape)}"
        )
    return amounts[:, None].repeat(k, axis=1) if amounts.ndim == 1 else amounts


def checked_periods(periods: Any, horizon: int) -> int:
    most = min(horizon, MOST_PERIODS)
    return 1 if periods is None else checks.count("periods", periods, at_most=most)


def checked_job(
    env: Any,
    horizon: Any,
    budgets: Any,
    n_trials: Any,
    seed: Any,
    first_trial: Any,
    periods: Any = None,
    carry_over: Any = False,
) -> Job:
    checks.kind("env", env, Environment, "envs.linear()")
    notice_env_edits(env)
    amounts = checked_budgets(budgets, env.spec.n_resources)
    n_trials = checks.count("n_trials", n_trials)
    first_trial = checks.word("first_trial", first_trial)
    if not checks.traced(first_trial) and int(first_trial) + n_trials > 2**32:
        raise ValueError(
            f"first_trial + n_trials must not pass 2**32, got {first_trial} + {n_trials}"
        )
    horizon = checks.count("horizon", horizon)
    check_world(env, horizon)
    env = measured(env, horizon)
    job = Job(env, amounts, checks.word("seed", seed), first_trial, horizon, n_trials)
    if (periods := checked_periods(periods, horizon)) == 1:
        return job
    return replace(job, periods=periods, carry_over=bool(carry_over) or None)


def check_policy(name: str, policy: Any, job: Job) -> None:
    checks.kind(name, policy, Policy, "policies.aupd(oracles.ridge())")
    policy.check(job.rules("never").problem(job.env, np.ones(job.env.spec.n_resources)))  # type: ignore[arg-type]


def bytes_per_trial(job: Job, policy: Policy) -> int:
    """What one trial touches in a round: its state, its instance, features and estimates.

    Feedback on its way counts too.
    """
    spec = job.env.spec
    scratch = 4 * spec.n_actions * (2 * spec.n_features + 4 * (1 + spec.n_resources))
    return n_bytes(_carried.eval_shape(job.env, policy, job.horizon)) + scratch


def _carry(env: Environment, policy: Policy, horizon: int) -> Any:
    draws = Draws.for_trial(0, 0)
    problem = Problem(env.spec, jnp.ones(env.spec.n_resources), horizon)
    state = policy.init(problem, draws)
    return env.instance(draws), state, open_post(policy, problem, state, draws)


_carried = jax.jit(_carry, static_argnums=2)  # for its cache of shapes; it is never run
