"""`run_trials`: checks in plain Python, then one call of an engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbwk_jax.core import checks
from cbwk_jax.engine.derivatives import without_derivative
from cbwk_jax.engine.job import (
    Job,
    Rules,
    check_empty_budgets,
    check_policy,
    checked_job,
    recorded_size,
)
from cbwk_jax.engine.ledger import STOPS
from cbwk_jax.engine.results import CURVE_POINTS, Curve, Trials, curve_rounds
from cbwk_jax.runners.choice import choose_runner
from cbwk_jax.runners.devices import choose_devices
from cbwk_jax.types import Constraint, Environment, Policy


def run_trials(
    env: Environment,
    policy: Policy,
    horizon: int,
    budgets: Any,
    n_trials: int = 1,
    seed: Any = 0,
    *,
    first_trial: Any = 0,
    stop: str = "strict",
    trace: bool = False,
    devices: Sequence[Any] | None = None,
    engine: str = "auto",
    periods: int | None = None,
    carry_over: bool = False,
    constraints: Sequence[Constraint] | None = None,
    minimize: str | None = None,
) -> Trials:
    """Play `n_trials` trials of a policy at each budget.

    It works inside your own `jit` and `vmap`. A new seed, budget, parameter value or table
    of the same shape compiles nothing.

    Args:
        env: From `cbwk_jax.envs`, or your own.
        policy: From `cbwk_jax.policies`, or your own.
        horizon: Rounds per trial, T.
        budgets: `[n]`, or `[n, K]` for unequal budgets; each may be 0 or `math.inf`. A dict, a
            Series or a data frame that is labelled by resource is read by name.
        n_trials: Trials per budget. Every budget and policy meets the same draws.
        seed: From 0 to 2³² − 1.
        first_trial: The first trial's number. A trial's draws depend on its number, not its batch.
        stop: `"strict"`: the first round whose observed cost would overdraw a resource is
            neither paid nor rewarded, and ends the trial. `"paper"`: equation 8; mean costs
            are counted, and so is the crossing round. `"never"`: play on, and overspend.
            `"skip"`: refuse a round whose mean cost does not fit, and play on. If the mean fits
            and the observed cost does not, the round earns nothing and takes what is left.
        trace: Whether to record every round.
        devices: Where to spread the trials. By default, all of `jax.devices()`.
        engine: `"kernel"`: one native loop, on all the CPU's cores or on GPUs; it raises
            ValueError if it cannot play the job. `"scan"`: XLA, on `devices`. `"auto"`: the
            kernel where it applies and is faster. Both meet the same draws.
        periods: Split the budgets evenly over so many periods, the ith starting at round ⌊iT/P⌋.
            The stopping rule then ends a period, and not the trial.
        carry_over: Add what a period leaves to the next.
        constraints: From `at_least` and `at_most`. Each should hold over the whole run, or over
            each period. They never stop it, and `trials.violation` says how far they were missed.
        minimize: The name of a resource to spend least of, in place of earning most reward.

    Examples:
        >>> import cbwk_jax as cb
        >>> env = cb.envs.table([[[1.0]]], [[0.5]], [[[1.0]]])
        >>> trials = cb.run_trials(env, cb.policies.greedy(cb.oracles.exact()), 10, [4])
        >>> trials.reward.item(), trials.rounds.item()
        (2.0, 4)
    """
    rest = periods, carry_over, constraints, minimize
    job = checked_job(env, horizon, budgets, n_trials, seed, first_trial, *rest)
    spec = job.env.spec
    check_policy("policy", policy, job.problem)
    policy, amounts = without_derivative((policy, job.budgets))
    job = replace(job, budgets=amounts)
    where = choose_devices(devices, job.n_trials, job, policy)
    rules = job.rules(checks.choice("stop", stop, STOPS), bool(trace))
    check_empty_budgets(job, [policy], stop)
    _check_results_fit(job, rules, where, recorded_size(job, policy))
    runner = choose_runner(engine, job, policy, rules, where)

    outcome = jax.tree.map(lambda x: x[0], runner.play(job, job.n_trials))
    trials = Trials(
        outcome.reward,
        outcome.spent,
        outcome.rounds,
        outcome.pulls,
        outcome.finite,
        Curve(curve_rounds(job.horizon), **vars(outcome.curve)),  # type: ignore[arg-type]
        outcome.trace,
        job.budgets.copy(),
        job.first_trial,
        jax.tree.map(lambda x: x[:, 0], outcome.queue_law),
        job.horizon,
        rules.stop,
        scales=spec.scales,
        feature_scales=getattr(spec.scaling, "sizes", None),
        engine=runner.engine,
        _scan_stood_in=np.False_ if outcome.by_scan is None else outcome.by_scan.any(),  # type: ignore[arg-type]
        periods=job.periods,
        carry_over=job.carry_over,
        violation=outcome.violation,
        constraints=spec.constraints,
        _resources=spec.resource_names if spec.constraints else None,
    )
    return jax.device_put(trials)


def _check_results_fit(job: Job, rules: Rules, devices: tuple[Any, ...], recorded: int) -> None:
    k, runs = job.env.spec.n_prices, len(job.budgets) * job.n_trials

    def check(what: str, numbers_per_run: int, advice: str) -> None:
        # Each device holds its share twice. The host and the first device hold all the results.
        whole = runs * numbers_per_run * jnp.result_type(float).itemsize
        shares = 2 * whole / len(devices)
        checks.fits_in_memory(what, advice, on_host=whole, on_each=shares, devices=devices)
        checks.fits_in_memory(what, advice, on_each=whole, devices=jax.local_devices()[:1])

    if rules.trace:
        masks = job.env.spec.n_actions // 4 if job.env.spec.restricts_arms else 0
        check(
            f"trace=True with horizon={job.horizon}, n_trials={job.n_trials} "
            f"and {len(job.budgets)} budget(s)",
            job.horizon * (6 + 4 * k + masks + recorded),
            "trace fewer trials at a time, with first_trial=",
        )
    check(
        f"n_trials={job.n_trials} at {len(job.budgets)} budget(s)",
        min(job.horizon, CURVE_POINTS) * (1 + 3 * k + recorded),
        "use sweep(), which works in batches",
    )
