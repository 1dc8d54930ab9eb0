"""`check_component`: a few rounds of a user's part, one operation at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cbwk_jax import envs, oracles, policies
from cbwk_jax.analysis._contracts import ContractError, contracts, watched
from cbwk_jax.core import checks
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.labels import resource_labels
from cbwk_jax.core.protocols.environment import is_steady, reacts
from cbwk_jax.engine.job import Rules, checked_job
from cbwk_jax.engine.reacting import fixed_instance
from cbwk_jax.engine.round import TrialInputs, begin_in, play_round, promised_law
from cbwk_jax.policies._greedy import Unpaced
from cbwk_jax.runners.choice import choose_runner
from cbwk_jax.runners.devices import choose_devices
from cbwk_jax.types import Budget, Environment, EnvironmentWrapper, Oracle, Policy, span

_RULES = Rules(horizon=100, stop="never")
_INSTANCES, _DRAWS, _MOST_NUMBERS = 4, 20_000, 2**22
_SIGMAS = 6.0
_ROUNDING = 1e-4  # as a share of a target's scale
_LOOSEST_SUPPORT = 0.2  # standard deviations, for a support that approximates a continuous law


def _setting_for(part: Any, env: Environment) -> tuple[Environment, Policy]:
    """An environment and a policy to play, one of which is or contains this part."""
    if isinstance(part, Environment):
        return part, policies.uniform(oracles.arm_mean())
    if isinstance(part, oracles.FunctionClass):
        part = oracles.regression_bounds(part)
    if isinstance(part, Oracle):
        part = part if type(part).forget is Oracle.forget else oracles.forgetting(part, 1000)
        return env, policies.uniform(part)
    if isinstance(part, policies.Pacing):
        return env, policies.compose(oracles.arm_mean(), part)
    if isinstance(part, policies.Selection):
        return env, policies.compose(oracles.arm_mean(), Unpaced(), selection=part)
    return env, part


@contextlib.contextmanager
def _during(when: str, is_traced: bool) -> Iterator[None]:
    try:
        yield
    except ContractError as fault:
        when = "Traced, as the engines run it" if is_traced else when
        raise ValueError(f"{when}, {fault}") from fault.__cause__


def _play(env: Environment, policy: Policy, budgets: Any, n_rounds: int) -> None:
    problem, draws = _RULES.problem(env, budgets), Draws.for_trial(0, 0)
    is_traced = checks.traced(budgets)
    with _during("At the start", is_traced):
        inputs = TrialInputs(budgets, draws, fixed_instance(env, draws))
        trial = begin_in(env, policy, problem, draws, jnp.bool_(True))
        promised_law(policy, problem)
        if _has_support(env):
            env.support(inputs.instance)
    for t in range(n_rounds):
        with _during(f"In round {t}", is_traced):
            trial, _ = play_round(env, policy, inputs, trial, jnp.int32(t), _RULES)
    with _during("In a refit", is_traced):
        for due in policy.refit_rounds(problem)[:1]:
            policy.refit(problem, trial.state, jnp.int32(due))
    with _during("In a new plan", is_traced):
        budget = Budget(jnp.int32(n_rounds), budgets, jnp.ones_like(budgets))
        policy.replan(problem, trial.state, budget)


def check_component(
    part: Any, *, env: Environment | None = None, rounds: int = 8, progress: bool = True
) -> str:
    """Run your own part eagerly for a few rounds, then trace it, and try it on the kernel.

    Eager rounds are plain Python, so `print` and a debugger work in them. An environment's draws
    must also keep to its ranges, average to its means, and agree with its support.

    Args:
        part: A `Policy`, `Oracle`, `Pacing`, `Selection`, `FunctionClass` or `Environment`.
        env: Where to play. By default 5 arms and a null arm, 4 features and 2 resources, so that
            no two axes have one length.
        rounds: How many to play, of a horizon of 100.
        progress: Print each stage as it begins, since together they take some seconds.

    Returns:
        A sentence that says whether the kernel takes the part, and if not, why.

    Raises:
        ValueError: Naming the round and the method, with the shape expected and the shape got, the
            first NaN, or what the method raised; or the statistic on which an environment differs.
    """
    env = envs.linear(n_arms=5, n_features=4, n_resources=2, null_arm=True) if env is None else env
    env = part if isinstance(part, Environment) else env
    spec = checks.kind("env", env, Environment, "envs.linear()").spec
    rounds = checks.count("rounds", rounds, at_most=_RULES.horizon)
    known = contracts(spec)
    protocol = next((protocol for protocol in known if isinstance(part, protocol)), Policy)
    checks.kind("part", part, protocol, "an instance of your own Policy, Oracle or other part")
    # Watching a method that the part leaves out would make it seem to define it.
    base = EnvironmentWrapper if isinstance(part, EnvironmentWrapper) else protocol
    promises = {
        name: contract
        for name, contract in known[protocol].items()
        if getattr(type(part), name) is not getattr(base, name)
    }

    def say(doing: str) -> None:
        if progress:
            print(f"{type(part).__name__}: {doing}", flush=True)

    budgets = _RULES.horizon / 4 * span(spec.ranges)[1:]
    policy = _setting_for(part, env)[1]
    env.check_horizon(_RULES.horizon)
    policy.check(_RULES.problem(env, budgets))
    say(f"playing {rounds} rounds eagerly")
    world, watcher = jax.tree.map(jnp.asarray, _setting_for(watched(part, promises), env))
    _play(world, watcher, budgets, rounds)
    say("tracing a round, with prompt and with late feedback")
    for each in (world, world if spec.delays else envs.delayed(world, reward=2, cost=1)):
        jax.eval_shape(partial(_play, n_rounds=1), each, watcher, budgets)
    job = checked_job(env, _RULES.horizon, budgets[None], 1, 0, 0)
    if isinstance(part, Environment):
        say("comparing its draws with its ranges, means and support")
        _check_laws(part, _RULES.horizon)
    say("compiling it into the kernel")
    passed = f"{type(part).__name__} passed {rounds} rounds"
    try:
        choose_runner("kernel", job, policy, _RULES, choose_devices(None, 1))
    except ValueError as refusal:
        return f"{passed}, and will run on the slower scan: {refusal}"
    return f"{passed}, and the kernel takes it"


# ---- An environment's draws, against the ranges, means and support on which regret rests


def _has_support(env: Environment) -> bool:
    if reacts(env):  # no benchmark reads it
        return False
    if isinstance(env, EnvironmentWrapper) and type(env).support is EnvironmentWrapper.support:
        return type(env).context is EnvironmentWrapper.context and _has_support(env.env)
    return type(env).support is not Environment.support


@partial(jax.jit, static_argnums=(2, 3))
def _drawn(env: Environment, trial: Array, n: int, horizon: int) -> Any:
    """Means and outcomes `[n, 1 + K, A]` in one instance; and the support's means and weights."""
    own, arms = Draws.for_trial(0, trial), jnp.arange(env.spec.n_arms, dtype=jnp.int32)
    instance = env.instance(own)

    def one(i: Array) -> tuple[Array, Array]:
        draws = Draws.for_trial(1 + i // horizon, trial).at(i % horizon)
        context = env.context(instance, draws)
        means = jax.vmap(env.mean, (None, None, 0), 1)(instance, context, arms)
        return means, jax.vmap(env.observe, (1, 0, None), 1)(means, arms, env.noise(draws))

    stated = None
    if _has_support(env):
        pieces = env.demand_by_round(instance, own, 0, horizon)
        if is_steady(pieces) and not pieces[0].is_doubtful:
            stated = pieces[0].means(), pieces[0].weights
    return *lax.map(one, jnp.arange(n, dtype=jnp.uint32), batch_size=min(n, 100)), stated


def _place(env: Environment, target: int, arm: int) -> str:
    name = "reward" if target == 0 else f"cost in {resource_labels(env.spec)[target - 1]!r}"
    return f"arm {arm}'s {name}"


def _outside_the_ranges(env: Environment, means: np.ndarray, slack: np.ndarray) -> str:
    low, high = np.asarray(env.spec.ranges).T[..., None]
    for i, target, arm in np.argwhere(~((low - slack <= means) & (means <= high + slack)))[:1]:
        return (
            f"mean: {_place(env, target, arm)} is {means[i, target, arm]:g}, outside spec.ranges, "
            f"which run from {low[target, 0]:g} to {high[target, 0]:g}"
        )
    return ""


def _biased_outcomes(env: Environment, means: np.ndarray, seen: np.ndarray, slack: Any) -> str:
    """Low and high means are also tested separately, since clipping biases them oppositely."""
    low, high = np.quantile(means, [0.25, 0.75], axis=0)
    for where in (np.ones(means.shape, bool), means <= low, means >= high):
        stated, found = (x.mean(axis=0, where=where) for x in (means, seen))
        n, spread = where.sum(axis=0), (seen - means).std(axis=0, where=where)
        # A rare outcome may not have come up at all, and then shows no spread.
        rare = 3 * _SIGMAS * np.maximum(abs(seen).max(axis=0), slack / _ROUNDING) / n
        allowed = _SIGMAS * spread / np.sqrt(n) + np.minimum(rare, abs(stated)) + slack
        for target, arm in np.argwhere(~(abs(found - stated) <= allowed)):
            return (
                f"observe: {_place(env, target, arm)} averages {found[target, arm]:.4g} over "
                f"{n[target, arm]} draws whose mean() averages {stated[target, arm]:.4g}"
            )
    return ""


def _other_support(env: Environment, means: np.ndarray, stated: Any, slack: np.ndarray) -> str:
    """Compare what the fluid value rests on: averages, spreads, and each arm's gap to the best."""
    points, weights = (np.asarray(x, float) for x in stated)
    centre, n = means.mean(axis=0), len(means)
    is_continuous = len(np.unique(means.reshape(n, -1), axis=0)) > n / 2
    loose = is_continuous * min(4 * np.sqrt(weights @ weights), _LOOSEST_SUPPORT)
    for what, of in {
        "averages": lambda x: x,
        "has a mean deviation of": lambda x: abs(x - centre),
        "trails the greatest by": lambda x: x.max(axis=2, keepdims=True) - x,
    }.items():
        drawn, listed = of(means), of(points)
        found, expected = drawn.mean(axis=0), np.tensordot(weights, listed, 1)
        variance = np.maximum(drawn.var(axis=0), np.tensordot(weights, (listed - expected) ** 2, 1))
        allowed = (_SIGMAS / np.sqrt(n) + loose) * np.sqrt(variance) + slack
        for target, arm in np.argwhere(abs(found - expected) > allowed):
            return (
                f"support: {_place(env, target, arm)} {what} {expected[target, arm]:.4g} over it, "
                f"and {found[target, arm]:.4g} over {n} contexts that context() draws"
            )
    return ""


def _check_laws(env: Environment, horizon: int) -> None:
    """Raise ValueError where draws contradict the ranges, the means or the support."""
    n = int(np.clip(_MOST_NUMBERS // (env.spec.n_arms * len(env.spec.ranges)), 1000, _DRAWS))
    slack = _ROUNDING * np.asarray(env.spec.scales)[:, None]
    for trial in np.arange(_INSTANCES, dtype=np.uint32):
        *drawn, stated = _drawn(env, trial, n, horizon)
        means, seen = (np.asarray(x, float) for x in drawn)
        fault = (
            _outside_the_ranges(env, means, slack)
            or _biased_outcomes(env, means, seen, slack)
            or (stated and _other_support(env, means, stated, slack))
        )
        if fault:
            raise ValueError(f"In trial {trial}, {type(env).__name__}.{fault}")
