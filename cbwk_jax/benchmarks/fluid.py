"""The public benchmark functions. Each is solved for each trial's own instance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.benchmarks.kinds import BenchmarkSpec
from cbwk_jax.benchmarks.solving import solve
from cbwk_jax.engine.job import checked_job
from cbwk_jax.types import Constraint, Environment


def fluid_value(
    env: Environment,
    horizon: int,
    budgets: Any,
    n_trials: int = 1,
    seed: Any = 0,
    *,
    first_trial: Any = 0,
    allow_stop: bool = True,
    devices: Sequence[Any] | None = None,
    engine: str = "auto",
    stop: str = "strict",
    periods: int | None = None,
    carry_over: bool = False,
    constraints: Sequence[Constraint] | None = None,
    minimize: str | None = None,
) -> Array:
    """T·ν as `[budget, trial]`: the most that a policy which knew the means could expect to earn.

    Given the same arguments as `run_trials`, it draws the same instances, so regret is
    `fluid_value(...) - trials.reward`. It follows a world's order, demand, phases and available
    arms. It raises ValueError if the value would not be an upper bound, or if its plan would spend
    the income from negative costs before that arrives.

    With `constraints` it is the best value that meets them, and with `minimize` the least spending
    of that resource. If they cannot be met, the ValueError gives the best bound that could be.

    Args:
        env: As in `run_trials`, like all the arguments but `allow_stop`.
        allow_stop: Let the benchmark stop early, so that it is always defined. False gives the
            paper's ν* (eq. 2-4), which plays in every round and is NaN where that is infeasible.

    Examples:
        >>> import cbwk_jax as cb
        >>> env = cb.envs.table([[[1.0]]], [[0.5]], [[[1.0]]])
        >>> round(cb.fluid_value(env, 10, [4]).item(), 3)
        2.0
        >>> cb.fluid_value(env, 10, [4], allow_stop=False).item()
        nan
    """
    rest = periods, carry_over, constraints, minimize
    job = checked_job(env, horizon, budgets, n_trials, seed, first_trial, *rest)
    if (job.periods or job.env.spec.constraints) and not allow_stop:
        raise ValueError(
            "allow_stop=False is the paper's benchmark, which has no periods or constraints"
        )
    benchmark = BenchmarkSpec.of("fluid" if allow_stop else "paper", job, stop)
    return jnp.asarray(solve(job, benchmark, devices, engine).value)


def fluid_prices(
    env: Environment,
    horizon: int,
    budgets: Any,
    n_trials: int = 1,
    seed: Any = 0,
    *,
    first_trial: Any = 0,
    devices: Sequence[Any] | None = None,
    engine: str = "auto",
    stop: str = "strict",
) -> Array:
    """λ as `[budget, trial, K]`: how much one more unit of each resource adds to `fluid_value`.

    These are the dual prices of the fluid program, which a pacing rule's prices should approach.
    Where the value has a kink in a budget, the price lies between the slopes on its two sides.
    The arguments are those of `run_trials`, with one period.

    Examples:
        >>> import cbwk_jax as cb
        >>> env = cb.envs.table([[[1.0]]], [[0.5]], [[[2.0]]])
        >>> cb.fluid_prices(env, 10, [4, 40]).ravel().round(3).tolist()
        [0.25, 0.0]
    """
    job = checked_job(env, horizon, budgets, n_trials, seed, first_trial)
    return jnp.asarray(solve(job, BenchmarkSpec.of("prices", job, stop), devices, engine).value)


def hindsight_value(
    env: Environment,
    horizon: int,
    budgets: Any,
    n_trials: int = 1,
    seed: Any = 0,
    *,
    first_trial: Any = 0,
    devices: Sequence[Any] | None = None,
    engine: str = "auto",
    stop: str = "strict",
    periods: int | None = None,
    carry_over: bool = False,
    constraints: Sequence[Constraint] | None = None,
    minimize: str | None = None,
) -> Array:
    """`[budget, trial]`: the optimum on the means of all T contexts that each trial draws.

    It is `fluid_value` for a policy that is also told the contexts to come, so it needs no
    `support`, and its mean over trials is the tighter bound. The arguments are `run_trials`'.

    Examples:
        >>> import cbwk_jax as cb
        >>> env = cb.envs.table(None, [[1.0], [3.0], [2.0]], [[[1.0]]] * 3, order="given")
        >>> [round(cb.hindsight_value(env, 3, [2], stop=s).item(), 3) for s in ("strict", "skip")]
        [4.0, 5.0]
    """
    rest = periods, carry_over, constraints, minimize
    job = checked_job(env, horizon, budgets, n_trials, seed, first_trial, *rest)
    return jnp.asarray(solve(job, BenchmarkSpec.of("hindsight", job, stop), devices, engine).value)


def slater_margin(
    env: Environment,
    horizon: int,
    budgets: Any,
    n_trials: int = 1,
    seed: Any = 0,
    *,
    first_trial: Any = 0,
    devices: Sequence[Any] | None = None,
    engine: str = "auto",
) -> Array:
    """δ as `[budget, trial]`: the largest share of every budget that some policy leaves unspent.

    This is the δ of AUPD's assumption 3. It is 1 with a null arm and non-negative costs, and
    negative where the paper's program is infeasible. The arguments are those of `run_trials`.
    """
    job = checked_job(env, horizon, budgets, n_trials, seed, first_trial)
    return jnp.asarray(solve(job, BenchmarkSpec("margin", job.horizon), devices, engine).value)
