"""One round of one trial: environment → policy → ledger → updates → record."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax._changing import available_arms
from cbwk_jax._stepwise import News, stepwise
from cbwk_jax.core import checks
from cbwk_jax.core.arrays import any_of, take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.periods import period_of
from cbwk_jax.engine.delays import Post, deliver, open_post
from cbwk_jax.engine.job import Rules
from cbwk_jax.engine.ledger import (
    Ledger,
    add_to_totals,
    allowance,
    cleared,
    held_to,
    reopened,
    settle,
)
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
class TrialInputs:
    """What stays fixed through a trial."""

    budgets: Array
    draws: Draws
    instance: State


@component
class TrialState:
    """What changes in a trial.

    After the stop `state` runs on unread, since freezing it would copy it every round;
    `queue` and `prices` keep their last paid values. With periods, the stopping rule applies to
    the ledger of the `period`. Only late feedback needs a `post`.
    """

    state: State
    ledger: Ledger
    pulls: Array
    queue: Array
    prices: Array
    period: Ledger | None = None
    post: Post | None = None


def begin(policy: Policy, problem: Problem, draws: Draws, stop: str, live: Array) -> TrialState:
    state, k = policy.init(problem, draws), problem.spec.n_resources
    return TrialState(
        state,
        Ledger.open(k, "never" if problem.periods else stop, live),
        jnp.zeros(problem.spec.n_actions, jnp.int32),
        jnp.asarray(policy.queue(problem, state), float),
        jnp.asarray(policy.prices(problem, state), float),
        Ledger.open(k, stop, live) if problem.periods else None,
        open_post(policy, problem, state, draws),
    )


def renewed(problem: Problem, trial: TrialState, t: Array, stop: str) -> TrialState:
    """With the books of round t's period."""
    if trial.period is None or problem.periods is None:
        return trial
    begins, post = t == period_of(t, problem.horizon, problem.periods)[1], trial.post
    if post and post.pending:
        spent = cleared(post.pending.spent, problem, begins)
        post = replace(post, pending=replace(post.pending, spent=spent))
    return replace(trial, period=reopened(trial.period, problem, t, begins, stop), post=post)


def remaining(problem: Problem, trial: TrialState, t: Array) -> Array:
    """As far as the policy can know."""
    if trial.post and trial.post.pending:
        return allowance(problem, t) - trial.post.pending.spent.value
    return allowance(problem, t) - (trial.period or trial.ledger).spent(len(problem.budgets))


def observe(
    env: Environment, policy: Policy, instance: State, context: State, t: Array, left: Array
) -> Observation:
    spec, features = env.spec, env.features(instance, context)
    checks.shapes("features", features, (spec.n_arms, spec.n_features))
    means = env.means(instance, context) if policy.sees_means else None
    available = available_arms(env, instance, context)
    if available is not None and spec.null_arm:
        available = jnp.append(available, True)
    row = env.row(context) if stepwise(policy).sees_row else None
    return Observation(features, t, left, means, available=available, row=row)


def act(
    policy: Policy, problem: Problem, trial: TrialState, observation: Observation, draws: Draws
) -> Decision:
    """The first half of a round."""
    decision = policy.decide(problem, trial.state, observation, draws)
    priced = [decision.cost_estimate, trial.prices]
    checks.shapes("cost_estimate and prices", priced, (problem.spec.n_resources,))
    return decision


def respond(
    env: Environment, instance: State, context: State, noise: State, arm: Array
) -> tuple[Array, Array]:
    """The arm's mean and observed reward and costs, each `[1 + K]`."""
    spec = env.spec
    real_arm = jnp.clip(arm, 0, spec.n_arms - 1)
    mean = env.mean(instance, context, real_arm)
    seen = env.observe(mean, real_arm, noise)
    checks.shapes("the env's mean and observe", [mean, seen], (1 + spec.n_resources,))
    if spec.null_arm:
        mean, seen = (jnp.where(arm == spec.n_arms, 0.0, x) for x in (mean, seen))
    return mean, seen


def book(
    problem: Problem,
    trial: TrialState,
    observation: Observation,
    decision: Decision,
    mean: Array,
    seen: Array,
    stop: str,
) -> tuple[Ledger, Ledger | None, Array]:
    """The trial's ledger after this round, the period's, and what the round cost."""
    arm, n_actions = jnp.asarray(decision.arm, jnp.int32), problem.spec.n_actions
    # One sum stands for several checks: it is finite only if every term is.
    probe = seen[0] + decision.reward_estimate + decision.cost_estimate + trial.prices
    is_valid, idle = (arm >= 0) & (arm < n_actions) & ~any_of(~jnp.isfinite(probe)), None
    if (available := observation.available) is not None:
        is_valid, idle = (
            is_valid & take(available, jnp.clip(arm, 0, n_actions - 1)),
            ~available.any(),
        )
    limit = allowance(problem, observation.round)
    own, cost = settle(trial.period or trial.ledger, mean, seen, is_valid, limit, stop, idle)
    if trial.period is None:
        return own, None, cost
    ledger = add_to_totals(trial.ledger, trial.period, own, mean, cost)
    ledger = held_to(ledger, problem.budgets) if stop == "skip" else ledger
    return ledger, own, jnp.where(ledger.live, cost, 0.0)


def tell(
    policy: Policy,
    problem: Problem,
    trial: TrialState,
    observation: Observation,
    decision: Decision,
    seen: Array,
    paid: Array,
    draws: Draws,
    stop: str,
) -> tuple[State, Post | None]:
    """The policy's state, once it has heard all that it may."""
    state, steps = trial.state, stepwise(policy)
    may_skip = stop == "skip" or problem.periods or observation.available is not None
    if not may_skip and not trial.post:
        feedback = Feedback(seen[0], seen[1:])
        return policy.update(problem, state, observation, decision, feedback), None
    seen = jnp.where(paid, seen, 0.0)
    if trial.post:
        return deliver(steps, problem, state, trial.post, observation, decision, seen, paid, draws)
    feedback = Feedback(seen[0], seen[1:])
    state, note = steps.advance(problem, state, observation, decision, feedback, paid)
    return steps.learn(problem, state, News(note, feedback, observation.round, paid)), None


def absorb(
    policy: Policy,
    problem: Problem,
    trial: TrialState,
    observation: Observation,
    decision: Decision,
    mean: Array,
    seen: Array,
    draws: Draws,
    stop: str,
) -> tuple[TrialState, Array, Array]:
    """The second half: book the round and learn from it. Also whether it was paid, and its cost."""
    ledger, period, cost = book(problem, trial, observation, decision, mean, seen, stop)
    paid, arm = ledger.rounds > trial.ledger.rounds, jnp.asarray(decision.arm, jnp.int32)
    seen = jnp.append(seen[0], cost) if stop == "skip" else seen
    state, post = tell(policy, problem, trial, observation, decision, seen, paid, draws, stop)
    if post and post.pending and stop == "skip":  # what an overdraft took is known at once
        spent = post.pending.spent.plus(jnp.where(paid, 0.0, cost))
        post = replace(post, pending=replace(post.pending, spent=spent))
    return (
        TrialState(
            state,
            ledger,
            trial.pulls + (jnp.arange(problem.spec.n_actions) == jnp.where(paid, arm, -1)),
            jnp.where(paid, policy.queue(problem, state), trial.queue),
            jnp.where(paid, policy.prices(problem, state), trial.prices),
            period,
            post,
        ),
        paid,
        cost,
    )


def play_round(
    env: Environment, policy: Policy, inputs: TrialInputs, trial: TrialState, t: Array, rules: Rules
) -> tuple[TrialState, Trace]:
    problem, instance = rules.problem(env, inputs.budgets), inputs.instance
    draws, trial = inputs.draws.at(t), renewed(problem, trial, t, rules.stop)
    context, noise = env.context(instance, draws), env.noise(draws)
    observation = observe(env, policy, instance, context, t, remaining(problem, trial, t))
    decision = act(policy, problem, trial, observation, draws)
    arm = jnp.asarray(decision.arm, jnp.int32)
    mean, seen = respond(env, instance, context, noise, arm)
    trial, paid, cost = absorb(
        policy, problem, trial, observation, decision, mean, seen, draws, rules.stop
    )

    def if_paid(amount: Array) -> Array:
        return jnp.where(paid, jnp.asarray(amount, float), 0.0)

    return trial, Trace(
        context=env.row(context),
        action=jnp.where(paid, arm, -1),
        reward_seen=if_paid(seen[0]),
        cost_seen=jnp.asarray(cost, float),
        reward_mean=if_paid(mean[0]),
        cost_mean=if_paid(mean[1:]),
        reward_estimate=if_paid(decision.reward_estimate),
        cost_estimate=if_paid(decision.cost_estimate),
        queue=trial.queue,
        probability=if_paid(decision.probability),
        available=observation.available,
    )
