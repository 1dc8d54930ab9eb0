"""The arguments that say which trials to play, and their checks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import n_bytes
from cbwk_jax.core.component import parts_of
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.labels import by_resource, is_labelled, resource_labels
from cbwk_jax.core.periods import MOST_PERIODS
from cbwk_jax.core.protocols.constraints import checked_constraints
from cbwk_jax.core.protocols.environment import reacts
from cbwk_jax.engine.delays import empty_buffer
from cbwk_jax.engine.edits import has_users_code, notice_env_edits
from cbwk_jax.engine.measuring import Amended, measured
from cbwk_jax.engine.reacting import check_nothing_is_frozen, checked_records, in_its_run
from cbwk_jax.types import Environment, Oracle, Policy, Problem, Spec, component, static

_PROBES = 1024


def as_given(env: Environment) -> Environment:
    """The user's environment, without the wrappers that `checked_job` added."""
    return as_given(env.env) if isinstance(env, Amended) else env


def with_constraints(spec: Spec, constraints: Any, minimize: Any) -> Spec:
    found = checked_constraints(constraints, minimize, resource_labels(spec))
    return spec if found is None else replace(spec, constraints=found)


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
    carry_over: bool = static(default=False)

    def rules(self, stop: str, trace: bool | str = False, stacked: bool = False) -> Rules:
        return Rules(self.horizon, stop, trace, stacked, self.periods, self.carry_over)

    @property
    def problem(self) -> Problem:
        """The problem with budgets of 1, for checks that depend only on shapes."""
        budgets: Any = np.ones(self.env.spec.n_resources, self.budgets.dtype)
        return self.rules("never").problem(self.env, budgets)


@dataclass(frozen=True)
class Rules:
    """A run's static settings.

    With `stacked`, each policy leaf has a leading axis of variants. A `trace` of `"means"` holds a
    `MetRound` for each round, in place of a `Trace`.
    """

    horizon: int
    stop: str
    trace: bool | str = False
    stacked: bool = False
    periods: int | None = None
    carry_over: bool = False

    def problem(self, env: Environment, budgets: Array) -> Problem:
        rules: Any = {"periods": self.periods, "carry_over": self.carry_over, "stop": self.stop}
        spec = replace(env.spec, arm_costs=None)  # they would reveal the true means
        return Problem(spec, budgets, self.horizon, **rules).given(budgets)

    def outlasts_stop(self, env: Environment) -> bool:
        """Whether rounds after the stop are played: for a trace, constraints or the env's state."""
        return bool(self.trace) or env.spec.constraints is not None or reacts(env)


def _is_list_of_budgets(series: Any, spec: Spec) -> bool:
    """Whether a Series is labelled by budget, such as small and large, and not by resource."""
    keys, k = list(series.keys()), spec.n_resources
    could_be_resources = len(keys) == k > 1 and all(isinstance(key, str) for key in keys)
    return not could_be_resources and not set(map(str, keys)) & set(spec.resource_names or ())


def budgets_by_name(budgets: Any, spec: Spec) -> Any:
    """Put budgets that are labelled by resource in the spec's order. Others are unchanged."""
    resources = spec.resource_names, spec.n_resources
    if isinstance(budgets, list | tuple):
        return [by_resource("budgets", row, *resources) for row in budgets]
    is_series = getattr(budgets, "ndim", 0) == 1
    if not is_labelled(budgets) or (is_series and _is_list_of_budgets(budgets, spec)):
        return budgets
    columns = by_resource("budgets", budgets, *resources)
    shapes = {checks.amounts("budgets", column).shape for column in columns} - {()}
    if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
        raise ValueError("budgets must give each resource one number, or lists of one length")
    xp = jnp if checks.traced(columns) else np
    return xp.column_stack(xp.broadcast_arrays(*map(xp.asarray, columns)))


def checked_budgets(budgets: Any, spec: Spec) -> Any:
    """The n budgets of a job, as `[n, K]`."""
    amounts, k = checks.amounts("budgets", budgets_by_name(budgets, spec)), spec.n_resources
    if amounts.ndim not in (1, 2) or amounts.shape[1:] not in ((), (k,)) or not amounts.size:
        raise ValueError(
            f"budgets must have shape [n], or [n, {k}] for this environment's {k} resource(s), "
            f"with n at least 1; got shape {list(amounts.shape)}"
        )
    return amounts[:, None].repeat(k, axis=1) if amounts.ndim == 1 else amounts


def one_budget(budgets: Any, spec: Spec) -> list[Any]:
    """The budgets `[K]` of one run. They stay in float64, so that an agent can count exactly."""
    budgets = by_resource("budgets", budgets, spec.resource_names, spec.n_resources)
    shape = checks.amounts("budgets", budgets).shape
    if shape not in ((spec.n_resources,), ()):
        raise ValueError(
            f"budgets must be one number for each of {spec.n_resources} resource(s), "
            f"got shape {list(shape)}"
        )
    if checks.traced(budgets):
        return list(jnp.broadcast_to(jnp.asarray(budgets), spec.n_resources))
    return np.broadcast_to(np.asarray(budgets, float), spec.n_resources).tolist()


def checked_problem(
    spec: Any, horizon: Any, budgets: Any, periods: Any = None, carry_over: Any = False
) -> Problem:
    """Check the arguments that runs, agents and evaluations share. The budgets are `[n, K]`."""
    amounts = checked_budgets(budgets, checks.kind("spec", spec, Spec, "env.spec"))
    horizon = checks.count("horizon", horizon)
    most = min(horizon, MOST_PERIODS)
    if periods is None or (periods := checks.count("periods", periods, at_most=most)) == 1:
        return Problem(spec, amounts, horizon)
    return Problem(spec, amounts, horizon, periods=periods, carry_over=bool(carry_over))


def checked_job(
    env: Any,
    horizon: Any,
    budgets: Any,
    n_trials: Any,
    seed: Any,
    first_trial: Any,
    periods: Any = None,
    carry_over: Any = False,
    constraints: Any = None,
    minimize: Any = None,
) -> Job:
    checks.kind("env", env, Environment, "envs.linear()")
    check_nothing_is_frozen(env)
    notice_env_edits(env)
    problem = checked_problem(env.spec, horizon, budgets, periods, carry_over)
    n_trials = checks.count("n_trials", n_trials)
    seed, first_trial = checks.word("seed", seed), checks.word("first_trial", first_trial)
    if not checks.traced(first_trial) and int(first_trial) + n_trials > 2**32:
        raise ValueError(
            f"first_trial + n_trials must not pass 2**32, got {first_trial} + {n_trials}"
        )
    env.check_horizon(horizon := problem.horizon)
    env, periods, carry_over = measured(env, horizon), problem.periods, problem.carry_over
    if (spec := with_constraints(env.spec, constraints, minimize)).constraints:
        env = Amended(spec, env)
    job = Job(env, problem.budgets, seed, first_trial, horizon, n_trials, periods, carry_over)
    if reacts(env):  # some of its code may run only with this horizon or these periods
        notice_env_edits(in_its_run(env, job.problem))
    return job


def check_policy(name: str, policy: Any, problem: Problem, *, has_means: bool = True) -> None:
    """Raise if the policy cannot play the problem. Real traffic and logs have no true means."""
    checks.kind(name, policy, Policy, "policies.aupd(oracles.ridge())")
    if policy.sees_means and not has_means:
        raise ValueError(f"{name} sees true means, which only a simulation has; drop oracles.exact")
    if problem.spec.constraints and not policy.takes_constraints:
        raise ValueError(
            f"{name} cannot take constraints. auto, aupd, pgd, lagrange_cbwlc, resolving and "
            "compose can, and a policy of your own says so with takes_constraints = True"
        )
    policy.check(problem)


def bytes_per_trial(job: Job, policy: Policy) -> int:
    """The bytes that one trial touches in a round: state, instance, late feedback and estimates."""
    spec = job.env.spec
    scratch = 4 * spec.n_actions * (2 * spec.n_features + 4 * (1 + spec.n_resources))
    return n_bytes(_carried.eval_shape(job.env, policy, job.horizon)) + scratch


def recorded_size(job: Job, policy: Policy) -> int:
    """How many numbers the env and the policy record. Built-in policies record none."""
    own = _carried.eval_shape(job.env, policy, job.horizon)[0] if has_users_code(policy) else None
    return sum(x.size for x in jax.tree.leaves((own, env_records(job))))


def env_records(job: Job) -> dict[str, Any]:
    """The shapes of what a world that reacts records."""
    return _env_records.eval_shape(job.env, job.problem) if reacts(job.env) else {}


@jax.jit  # for its cache of shapes; it is never run
def _env_records(env: Environment, problem: Problem) -> dict[str, Array]:
    env = in_its_run(env, problem)
    return checked_records(env.recorded(env.instance(Draws.for_trial(0, 0))))


@partial(jax.jit, static_argnums=2)  # for its cache of shapes; it is never run
def _carried(env: Environment, policy: Policy, horizon: int) -> Any:
    draws = Draws.for_trial(0, 0)
    problem = Problem(env.spec, jnp.ones(env.spec.n_resources), horizon)
    state = policy.init(problem, draws)
    buffer = empty_buffer(policy, problem, state, draws)
    return policy.recorded(problem, state), in_its_run(env, problem).instance(draws), state, buffer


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
