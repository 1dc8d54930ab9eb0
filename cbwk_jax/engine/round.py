"""One round of one trial. Every engine, and the `Simulator`, plays this same code.

`play_context` is the outline: the policy observes the context and decides, the environment
responds, and `absorb` books the outcome in the ledger and passes it to the policy. Throughout,
`mean` is the arm's true mean reward and costs, and `seen` the observed ones. A round is *paid* if
the stopping rule accepts it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import Sum, any_of, counted, if_played, select, take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.periods import period_of
from cbwk_jax.core.protocols.environment import reacts
from cbwk_jax.engine import reacting
from cbwk_jax.engine.delays import DelayBuffer, LateRound, empty_buffer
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
from cbwk_jax.engine.steps import PendingCosts, build_observation, decide, take_outcome
from cbwk_jax.engine.tally import Tally
from cbwk_jax.types import (
    Decision,
    EarlyFeedback,
    Environment,
    Observation,
    Policy,
    Problem,
    QueueLaw,
    Refusal,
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

    Attributes:
        state: The policy's state. Freezing it at the stop would copy it in every round, so it keeps
            changing, but no result reads it.
        queue: As of the last paid round, like `prices` and `recorded`.
        period: With periods, the current period's ledger, to which the stopping rule applies.
        delayed: Feedback that has yet to arrive. `pending_costs` is the spending known so far.
        tally: The running totals of the constraints, if there are any.
        instance: The instance of a world that reacts. `TrialInputs` holds that of any other.
    """

    state: State
    ledger: Ledger
    pulls: Array
    queue: Array
    prices: Array
    recorded: dict[str, Array] | None = None
    period: Ledger | None = None
    pending_costs: PendingCosts | None = None
    delayed: DelayBuffer | None = None
    tally: Tally | None = None
    instance: State = None


def _reports(policy: Policy, problem: Problem, state: State) -> tuple[Array, Array, Any]:
    """The policy's queue, its prices, and its `recorded` values."""
    queue, prices = policy.queue(problem, state), policy.prices(problem, state)
    checks.shapes("prices", prices, (problem.spec.n_prices,))
    recorded = reacting.checked_records(policy.recorded(problem, state))
    return jnp.asarray(queue, float), jnp.asarray(prices, float), recorded or None


def promised_law(policy: Policy, problem: Problem) -> QueueLaw | None:
    """The policy's `QueueLaw`. None if the queue waits for late outcomes, and so cannot obey it."""
    law = policy.queue_law(problem) if policy.moves_at_once or not problem.spec.delays else None
    if law is not None and jnp.ndim(law.start):
        raise ValueError(
            "a QueueLaw's start is the round from which it holds, so one number, and not a first "
            f"queue; got shape {list(jnp.shape(law.start))}"
        )
    return law


def begin(policy: Policy, problem: Problem, draws: Draws, stop: str, live: Array) -> TrialState:
    state, spec = policy.init(problem, draws), problem.spec
    zeros, are_costs_late = jnp.zeros(spec.n_resources), spec.delays and spec.delays.cost.longest
    return TrialState(
        state,
        Ledger.open(spec.n_resources, "never" if problem.periods else stop, live),
        jnp.zeros(spec.n_actions, jnp.int32),
        *_reports(policy, problem, state),
        Ledger.open(spec.n_resources, stop, live) if problem.periods else None,
        PendingCosts(Sum(zeros, zeros), zeros) if are_costs_late else None,
        empty_buffer(policy, problem, state, draws),
        Tally.open(spec.constraints.count) if spec.constraints else None,
    )


def begin_in(
    env: Environment, policy: Policy, problem: Problem, draws: Draws, live: Array
) -> TrialState:
    """`begin`, with the first instance of a world that reacts."""
    trial = begin(policy, problem, draws, problem.stop, live)
    if not reacts(env):
        return trial
    return replace(trial, instance=reacting.in_its_run(env, problem).instance(draws))


def world_of(
    env: Environment, inputs: TrialInputs, trial: TrialState, rules: Rules
) -> tuple[Environment, State]:
    """The environment as this run plays it, and its instance now."""
    if not reacts(env):
        return env, inputs.instance
    return reacting.in_its_run(env, rules.problem(env, inputs.budgets)), trial.instance


def in_its_period(problem: Problem, trial: TrialState, t: Array, stop: str) -> TrialState:
    """The trial, with a new period opened if round t begins one."""
    if trial.period is None or problem.periods is None:
        return trial
    begins, costs = t == period_of(t, problem.horizon, problem.periods)[1], trial.pending_costs
    costs = costs and replace(costs, spent=cleared(costs.spent, problem, begins))
    period = reopened(trial.period, problem, t, begins, stop)
    tally = trial.tally and trial.tally.reopened(problem, begins)
    delayed = trial.delayed and trial.delayed.reopened(problem, begins)
    return replace(trial, period=period, pending_costs=costs, delayed=delayed, tally=tally)


def _known_costs(problem: Problem, trial: TrialState) -> Array:
    """The period's spending as the policy knows it, with estimates for late costs."""
    if trial.pending_costs:
        return trial.pending_costs.spent.value
    return (trial.period or trial.ledger).spent(len(problem.budgets))


def remaining(problem: Problem, trial: TrialState, t: Array) -> Array:
    """The budgets left before round t, as far as the policy can know."""
    return allowance(problem, t) - _known_costs(problem, trial)


def slack(problem: Problem, trial: TrialState, t: Array) -> Array | None:
    """The constraints' slack before round t, as far as the policy can know."""
    if trial.tally is None:
        return None
    grades = trial.delayed.grades if trial.delayed else None
    return trial.tally.slack(problem, t, _known_costs(problem, trial), grades)


def observe(
    env: Environment, policy: Policy, instance: State, context: State, t: Array, left: Array
) -> Observation:
    spec, features = env.spec, env.features(instance, context)
    checks.shapes("features", features, (spec.n_arms, spec.n_features))
    available = env.available_arms(instance, context) if spec.restricts_arms else None
    checks.shapes("available", available, (spec.n_arms,))
    return build_observation(
        policy,
        spec,
        features,
        t,
        left,
        available=None if available is None else jnp.asarray(available, bool),
        means=env.means(instance, context) if policy.sees_means else None,
        row=env.row(context),
    )


def within_budget(problem: Problem, trial: TrialState, t: Array, decision: Decision) -> Decision:
    """In an auction that `caps_bids`, lower a bid to the greatest that the budget still covers."""
    if not (auction := problem.spec.auction) or not auction.caps_bids:
        return decision
    n, arm = problem.spec.n_arms, jnp.asarray(decision.arm, jnp.int32)
    left = allowance(problem, t)[0] - (trial.period or trial.ledger).spent(1)[0]
    most = auction.greatest_within(left)
    is_over = (arm >= 0) & (arm < n) & ((arm > most) | (most == n))
    return replace(decision, arm=jnp.where(is_over, most, arm))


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


def _reveal(env: Environment, instance: State, context: State, noise: State, arm: Array) -> Any:
    """The result of `env.reveal`: zeros for the null arm, and None if the env reveals nothing."""
    if not (spec := env.spec).n_revealed:
        return None
    revealed = env.reveal(instance, context, jnp.clip(arm, 0, spec.n_arms - 1), noise)
    checks.shapes("the env's reveal", revealed, (spec.n_revealed,))
    return jnp.where(arm < spec.n_arms, jnp.asarray(revealed, float), 0.0)


def _book(
    problem: Problem,
    trial: TrialState,
    observation: Observation,
    decision: Decision,
    mean: Array,
    seen: Array,
    stop: str,
) -> tuple[Ledger, Ledger | None, Array]:
    """Apply the stopping rule. Return the trial's ledger, the period's, and the cost paid."""
    arm, n_actions = jnp.asarray(decision.arm, jnp.int32), problem.spec.n_actions
    # One check covers all these values, since a sum is finite only if every term is.
    prices = trial.prices.sum() if trial.tally else trial.prices
    probe = seen[0] + decision.reward_estimate + decision.cost_estimate + prices
    is_valid, idle = (arm >= 0) & (arm < n_actions) & ~any_of(~jnp.isfinite(probe)), None
    if (available := observation.available) is not None:
        is_valid &= take(available, jnp.clip(arm, 0, n_actions - 1))
        idle = ~available.any()
    limit = allowance(problem, observation.round)
    own, cost = settle(trial.period or trial.ledger, mean, seen, is_valid, limit, stop, idle)
    if trial.period is None:
        return own, None, cost
    ledger = add_to_totals(trial.ledger, trial.period, own, mean, cost)
    ledger = held_to(ledger, problem.budgets) if stop == "skip" else ledger
    return ledger, own, jnp.where(ledger.live, cost, 0.0)


def _refusal(trial: TrialState, observation: Observation, seen: Array, paid: Array) -> Refusal:
    """An unpaid round is no refusal if its period had already stopped, or no arm was available."""
    occurred = (trial.period or trial.ledger).live & ~paid
    if observation.available is not None:
        occurred &= observation.available.any()
    return Refusal(occurred, jnp.where(occurred, seen[1:], 0.0))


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
    revealed: Array | None = None,
) -> tuple[TrialState, Array, Array]:
    """Book a round and update the policy. Return the trial, whether it paid, and the cost."""
    ledger, period, cost = _book(problem, trial, observation, decision, mean, seen, stop)
    paid, arm = ledger.rounds > trial.ledger.rounds, jnp.asarray(decision.arm, jnp.int32)
    refusal = _refusal(trial, observation, seen, paid) if problem.may_refuse else None
    seen = jnp.append(seen[0], cost) if stop == "skip" else seen
    round = policy, problem, trial.state, observation, decision
    costs, buffer = trial.pending_costs, trial.delayed
    zeros = jax.tree.map(jnp.zeros_like, (seen, revealed))
    if buffer:
        outcome, revealed = if_played(paid, (seen, revealed), zeros)
        late = LateRound(problem, observation, decision, outcome, paid, draws, revealed)
        feedback, buffer, costs = late.early_feedback(buffer, costs)
        state, pending = take_outcome(*round, replace(feedback, refusal=refusal), is_observed=False)
        state, buffer = late.deliver(policy, state, buffer, pending)
        if costs and stop == "skip":  # an overdraft's cost is known at once, despite the delay
            costs.add(jnp.where(paid, 0.0, cost))
    else:
        may_skip = stop == "skip" or problem.periods or observation.available is not None
        played: Any = paid if may_skip else True
        seen, revealed = if_played(played, (seen, revealed), zeros)
        extras: Any = {"refusal": refusal, "revealed": revealed}
        feedback = EarlyFeedback(seen[0], seen[1:], played, True, **extras)
        state, _ = take_outcome(*round, feedback, is_observed=True)
    before = trial.queue, trial.prices, trial.recorded
    queue, prices, recorded = select(paid, _reports(policy, problem, state), before)
    pulls = counted(trial.pulls, arm, paid)
    if tally := trial.tally:
        rewards = jnp.where(paid, jnp.stack([seen[0], feedback.reward]), 0.0)
        spent = (period or ledger).spent(len(cost))
        tally = tally.after(problem, observation.round, rewards, spent)
    parts = state, ledger, pulls, queue, prices, recorded, period, costs, buffer, tally
    return TrialState(*parts, trial.instance), paid, cost


def play_round(
    env: Environment, policy: Policy, inputs: TrialInputs, trial: TrialState, t: Array, rules: Rules
) -> tuple[TrialState, Any]:
    world, instance = world_of(env, inputs, trial, rules)
    context = world.context(instance, inputs.draws.at(t))
    return play_context(env, policy, inputs, trial, t, rules, context)


def play_context(
    env: Environment,
    policy: Policy,
    inputs: TrialInputs,
    trial: TrialState,
    t: Array,
    rules: Rules,
    context: State,
) -> tuple[TrialState, Any]:
    """Play round t in this context. Return the trial after it, and the round's row of the trace."""
    problem = rules.problem(env, inputs.budgets)
    env, instance = world_of(env, inputs, trial, rules)
    draws, trial = inputs.draws.at(t), in_its_period(problem, trial, t, rules.stop)
    noise = env.noise(draws)
    observation = observe(env, policy, instance, context, t, remaining(problem, trial, t))
    observation = replace(observation, slack=slack(problem, trial, t))
    decision = decide(policy, problem, trial.state, observation, draws)
    decision = within_budget(problem, trial, t, decision)
    arm = jnp.asarray(decision.arm, jnp.int32)
    mean, seen = respond(env, instance, context, noise, arm)
    revealed = _reveal(env, instance, context, noise, arm)
    trial, paid, cost = absorb(
        policy, problem, trial, observation, decision, mean, seen, draws, rules.stop, revealed
    )
    if reacts(env):
        played = jnp.where(paid, arm, env.spec.n_arms)
        trial = replace(
            trial, instance=reacting.next_instance(env, instance, context, played, draws)
        )
    if rules.trace == "means":
        return trial, reacting.MetRound.of(env, instance, context)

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
        recorded=reacting.with_envs_records(trial.recorded, env, trial.instance),
    )
