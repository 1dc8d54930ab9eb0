"""One round of one trial: environment → policy → ledger → updates → record."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax import _checks
from cbwk_jax._arrays import any_of, take
from cbwk_jax._changing import available_arms
from cbwk_jax._periods import period_of
from cbwk_jax._stepwise import News, stepwise
from cbwk_jax.draws import Draws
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
from cbwk_jax.engine.post import Post, deliver, open_post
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


def begin(policy: Policy, problem: Problem, draws: Draws, stop: str, live: Array) -> Progress:
    state, k = policy.init(problem, draws), problem.spec.n_resources
    return Progress(
        state,
        Ledger.open(k, "never" if problem.periods else stop, live),
        jnp.zeros(problem.spec.n_actions, jnp.int32),
        jnp.asarray(policy.queue(problem, state), float),
        jnp.asarray(policy.prices(problem, state), float),
        Ledger.open(k, stop, live) if problem.periods else None,
        open_post(policy, problem, state, draws),
    )


def renewed(problem: Problem, progress: Progress, t: Array, stop: str) -> Progress:
    """With the books of round t's period."""
    if progress.period is None or problem.periods is None:
        return progress
    begins, post = t == period_of(t, problem.horizon, problem.periods)[1], progress.post
    if post and post.pending:
        spent = cleared(post.pending.spent, problem, begins)
        post = replace(post, pending=replace(post.pending, spent=spent))
    return replace(progress, period=reopened(progress.period, problem, t, begins, stop), post=post)


def remaining(problem: Problem, progress: Progress, t: Array) -> Array:
    """As far as the policy can know."""
    if progress.post and progress.post.pending:
        return allowance(problem, t) - progress.post.pending.spent.value
    return allowance(problem, t) - (progress.period or progress.ledger).spent(len(problem.budgets))


def observe(
    env: Environment, policy: Policy, instance: State, context: State, t: Array, left: Array
) -> Observation:
    spec, features = env.spec, env.features(instance, context)
    _checks.shapes("features", features, (spec.n_arms, spec.n_features))
    means = env.means(instance, context) if policy.sees_means else None
    available = available_arms(env, instance, context)
    if available is not None and spec.null_arm:
        available = jnp.append(available, True)
    row = env.row(context) if stepwise(policy).sees_row else None
    return Observation(features, t, left, means, available=available, row=row)


def act(
    policy: Policy, problem: Problem, progress: Progress, observation: Observation, draws: Draws
) -> Decision:
    """The first half of a round."""
    decision = policy.decide(problem, progress.state, observation, draws)
    priced = [decision.cost_estimate, progress.prices]
    _checks.shapes("cost_estimate and prices", priced, (problem.spec.n_resources,))
    return decision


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


def book(
    problem: Problem,
    progress: Progress,
    observation: Observation,
    decision: Decision,
    mean: Array,
    seen: Array,
    stop: str,
) -> tuple[Ledger, Ledger | None, Array]:
    """The trial's ledger after this round, the period's, and what the round cost."""
    arm, n_actions = jnp.asarray(decision.arm, jnp.int32), problem.spec.n_actions
    # One sum stands for several checks: it is finite only if every term is.
    probe = seen[0] + decision.reward_estimate + decision.cost_estimate + progress.prices
    sound, idle = (arm >= 0) & (arm < n_actions) & ~any_of(~jnp.isfinite(probe)), None
    if (available := observation.available) is not None:
        sound, idle = sound & take(available, jnp.clip(arm, 0, n_actions - 1)), ~available.any()
    limit = allowance(problem, observation.round)
    own, cost = settle(progress.period or progress.ledger, mean, seen, sound, limit, stop, idle)
    if progress.period is None:
        return own, None, cost
    ledger = add_to_totals(progress.ledger, progress.period, own, mean, cost)
    ledger = held_to(ledger, problem.budgets) if stop == "skip" else ledger
    return ledger, own, jnp.where(ledger.live, cost, 0.0)


def tell(
    policy: Policy,
    problem: Problem,
    progress: Progress,
    observation: Observation,
    decision: Decision,
    seen: Array,
    paid: Array,
    draws: Draws,
    stop: str,
) -> tuple[State, Post | None]:
    """The policy's state, once it has heard all that it may."""
    state, steps = progress.state, stepwise(policy)
    may_skip = stop == "skip" or problem.periods or observation.available is not None
    if not may_skip and not progress.post:
        feedback = Feedback(seen[0], seen[1:])
        return policy.update(problem, state, observation, decision, feedback), None
    seen = jnp.where(paid, seen, 0.0)
    if progress.post:
        return deliver(
            steps, problem, state, progress.post, observation, decision, seen, paid, draws
        )
    feedback = Feedback(seen[0], seen[1:])
    state, note = steps.advance(problem, state, observation, decision, feedback, paid)
    return steps.learn(problem, state, News(note, feedback, observation.round, paid)), None


def absorb(
    policy: Policy,
    problem: Problem,
    progress: Progress,
    observation: Observation,
    decision: Decision,
    mean: Array,
    seen: Array,
    draws: Draws,
    stop: str,
) -> tuple[Progress, Array, Array]:
    """The second half: book the round and learn from it. Also whether it was paid, and its cost."""
    ledger, period, cost = book(problem, progress, observation, decision, mean, seen, stop)
    paid, arm = ledger.rounds > progress.ledger.rounds, jnp.asarray(decision.arm, jnp.int32)
    seen = jnp.append(seen[0], cost) if stop == "skip" else seen
    state, post = tell(policy, problem, progress, observation, decision, seen, paid, draws, stop)
    if post and post.pending and stop == "skip":  # what an overdraft took is known at once
        spent = post.pending.spent.plus(jnp.where(paid, 0.0, cost))
        post = replace(post, pending=replace(post.pending, spent=spent))
    return (
        Progress(
            state,
            ledger,
            progress.pulls + (jnp.arange(problem.spec.n_actions) == jnp.where(paid, arm, -1)),
            jnp.where(paid, policy.queue(problem, state), progress.queue),
            jnp.where(paid, policy.prices(problem, state), progress.prices),
            period,
            post,
        ),
        paid,
        cost,
    )


def play_round(
    env: Environment, policy: Policy, setting: Setting, progress: Progress, t: Array, rules: Rules
) -> tuple[Progress, Trace]:
    problem, instance = rules.problem(env, setting.budgets), setting.instance
    draws, progress = setting.draws.at(t), renewed(problem, progress, t, rules.stop)
    context, noise = env.context(instance, draws), env.noise(draws)
    observation = observe(env, policy, instance, context, t, remaining(problem, progress, t))
    decision = act(policy, problem, progress, observation, draws)
    arm = jnp.asarray(decision.arm, jnp.int32)
    mean, seen = respond(env, instance, context, noise, arm)
    progress, paid, cost = absorb(
        policy, problem, progress, observation, decision, mean, seen, draws, rules.stop
    )

    def if_paid(amount: Array) -> Array:
        return jnp.where(paid, jnp.asarray(amount, float), 0.0)

    return progress, Trace(
        context=env.row(context),
        action=jnp.where(paid, arm, -1),
        reward_seen=if_paid(seen[0]),
        cost_seen=jnp.asarray(cost, float),
        reward_mean=if_paid(mean[0]),
        cost_mean=if_paid(mean[1:]),
        reward_estimate=if_paid(decision.reward_estimate),
        cost_estimate=if_paid(decision.cost_estimate),
        queue=progress.queue,
        probability=if_paid(decision.probability),
        available=observation.available,
    )
