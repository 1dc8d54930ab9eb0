"""`check_component`: a few rounds of a user's part, one operation at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from cbwk_jax import envs, oracles, policies
from cbwk_jax.analysis._contracts import ContractError, contracts, watched
from cbwk_jax.analysis._laws import check_laws, has_support
from cbwk_jax.core import checks
from cbwk_jax.core.draws import Draws
from cbwk_jax.engine.job import Rules, checked_job
from cbwk_jax.engine.round import TrialInputs, begin, play_round, promised_law
from cbwk_jax.policies._greedy import Unpaced
from cbwk_jax.runners.choice import choose_runner
from cbwk_jax.runners.devices import choose_devices
from cbwk_jax.types import Budget, Environment, Oracle, Policy, span

_RULES = Rules(horizon=100, stop="never")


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
        inputs = TrialInputs(budgets, draws, env.instance(draws))
        trial = begin(policy, problem, draws, _RULES.stop, jnp.bool_(True))
        promised_law(policy, problem)
        if has_support(env):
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
    promises = {
        name: contract
        for name, contract in known[protocol].items()
        if getattr(type(part), name) is not getattr(protocol, name)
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
        check_laws(part, _RULES.horizon)
    say("compiling it into the kernel")
    passed = f"{type(part).__name__} passed {rounds} rounds"
    try:
        choose_runner("kernel", job, policy, _RULES, choose_devices(None, 1))
    except ValueError as refusal:
        return f"{passed}, and will run on the slower scan: {refusal}"
    return f"{passed}, and the kernel takes it"
