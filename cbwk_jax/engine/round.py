"""One round of one trial: environment → policy → ledger → updates → record."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax import _checks
from cbwk_jax._arrays import any_of
from cbwk_jax.draws import Draws
from cbwk_jax.engine.job import Rules
from cbwk_jax.engine.ledger import Ledger, settle
from cbwk_jax.engine.results import Trace
from cbwk_jax.types import (
    Decision,
    Environment,
    Feedback,
    Observation,
    Policy,
    Problem,
    State,
    component,
)


@component
class Setting:
    """What stays fixed through a trial."""

    budgets: Array
    draws: Draws
    instance: State


@component
class Progress:
    """What changes in a trial.

    After the stop `state` runs on unread, since freezing it would copy it every round;
    `queue` and `prices` keep their last paid values.
    """

    state: State
    ledger: Ledger
    pulls: Array
    queue: Array
    prices: Array


def begin(policy: Policy, problem: Problem, draws: Draws, stop: str, live: Array) -> Progress:
    state = policy.init(problem, draws)
    return Progress(
        state,
        Ledger.open(problem.spec.n_resources, stop, live),
        jnp.zeros(problem.spec.n_actions, jnp.int32),
        jnp.asarray(policy.queue(problem, state), float),
        jnp.asarray(policy.prices(problem, state), float),
    )


def act(
    policy: Policy,
    problem: Problem,
    progress: Progress,
    features: Array,
    means: Array | None,
    t: Array,
    draws: Draws,
) -> tuple[Observation, Decision]:
    """The first half of a round: what the policy sees, and what it decides."""
    spec = problem.spec
    _checks.shapes("features", features, (spec.n_arms, spec.n_features))
    remaining = problem.budgets - progress.ledger.spent(spec.n_resources)
    observation = Observation(features, t, remaining, means)
    decision = policy.decide(problem, progress.state, observation, draws)
    priced = [decision.cost_estimate, progress.prices]
    _checks.shapes("cost_estimate and prices", priced, (spec.n_resources,))
    return observation, decision


def respond(
    env: Environment, instance: State, context: State, noise: State, arm: Array
) -> tuple[Array, Array]:
    """The arm's mean and observed reward and costs, each `[1 + K]`."""
    spec = env.spec
    real_arm = jnp.clip(arm, 0, spec.n_arms - 1)
    mean = env.mean(instance, context, real_arm)
    seen = env.observe(mean, real_arm, noise)
    _checks.shapes("the env's mean and observe", [mean, seen], (1 + spec.n_resources,))
    if spec.null_arm:
        mean, seen = (jnp.where(arm == spec.n_arms, 0.0, x) for x in (mean, seen))
    return mean, seen


def absorb(
    policy: Policy,
    problem: Problem,
    progress: Progress,
    observation: Observation,
    decision: Decision,
    mean: Array,
    seen: Array,
    stop: str,
) -> tuple[Progress, Array]:
    """The second half: book the round and learn from it. Also says whether it was paid for."""
    arm, n_actions = jnp.asarray(decision.arm, jnp.int32), problem.spec.n_actions
    # One sum stands for several checks: it is finite only if every term is.
    probe = seen[0] + decision.reward_estimate + decision.cost_estimate + progress.prices
    sound = (arm >= 0) & (arm < n_actions) & ~any_of(~jnp.isfinite(probe))
    ledger = settle(progress.ledger, mean, seen, sound, problem.budgets, stop)
    paid = ledger.rounds > progress.ledger.rounds

    feedback = Feedback(seen[0], seen[1:])
    state = policy.update(problem, progress.state, observation, decision, feedback)
    return Progress(
        state,
        ledger,
        progress.pulls + (jnp.arange(n_actions) == jnp.where(paid, arm, -1)),
        jnp.where(paid, policy.queue(problem, state), progress.queue),
        jnp.where(paid, policy.prices(problem, state), progress.prices),
    ), paid


def play_round(
    env: Environment, policy: Policy, setting: Setting, progress: Progress, t: Array, rules: Rules
) -> tuple[Progress, Trace]:
    problem, instance = rules.problem(env, setting.budgets), setting.instance
    draws = setting.draws.at(t)
    context, noise = env.context(instance, draws), env.noise(draws)
    features = env.features(instance, context)
    means = env.means(instance, context) if policy.sees_means else None
    observation, decision = act(policy, problem, progress, features, means, t, draws)
    arm = jnp.asarray(decision.arm, jnp.int32)
    mean, seen = respond(env, instance, context, noise, arm)
    progress, paid = absorb(
        policy, problem, progress, observation, decision, mean, seen, rules.stop
    )

    def if_paid(amount: Array) -> Array:
        return jnp.where(paid, jnp.asarray(amount, float), 0.0)

    return progress, Trace(
        context=env.row(context),
        action=jnp.where(paid, arm, -1),
        reward_seen=if_paid(seen[0]),
        cost_seen=if_paid(seen[1:]),
        reward_mean=if_paid(mean[0]),
        cost_mean=if_paid(mean[1:]),
        reward_estimate=if_paid(decision.reward_estimate),
        cost_estimate=if_paid(decision.cost_estimate),
        queue=progress.queue,
        probability=if_paid(decision.probability),
    )
