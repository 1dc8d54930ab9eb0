"""The policy's steps as pure functions of an `AgentState`, and the agent's paced exploration."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import select, take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.keys import words_as_keys
from cbwk_jax.core.protocols.delays import Delay, Delays
from cbwk_jax.core.protocols.messages import PendingSample
from cbwk_jax.engine.grades import sure_slack
from cbwk_jax.engine.segments import with_settled_types
from cbwk_jax.engine.steps import build_observation, decide, take_outcome
from cbwk_jax.policies._selection import any_allowed
from cbwk_jax.types import (
    Budget,
    Decision,
    EarlyFeedback,
    Observation,
    Policy,
    Problem,
    Spec,
    State,
    component,
)

_MONEY_PER_SHARE = 4  # so `explore=0.05` may take a fifth of the spare budget


def as_live(spec: Spec) -> Spec:
    """The spec for live use: any arm may be unavailable, and outcomes may be late and split."""
    return replace(
        spec, restricts_arms=True, delays=Delays(Delay(2), Delay(1)), arm_costs=None, n_revealed=0
    )


@component
class Exploration:
    """Random choices, paced to the budgets. `share` is `explore`; `costs` are `[K, A]` means."""

    share: Array
    costs: Array

    def shares(
        self, problem: Problem, allowed: Array, remaining: Array, rounds_left: Array
    ) -> Array:
        """For each arm, the chance that it is played if the uniform draw of an arm picks it.

        A costlier arm may only use the money that is spare after the cheapest arm in every round
        left.
        """
        costs = jnp.minimum(self.costs, jnp.asarray(problem.greatest_cost))
        least = jnp.where(allowed, costs, costs.max(axis=1, keepdims=True)).min(axis=1)
        least = least * (not problem.spec.null_arm)
        extra, rounds = costs - least[:, None], rounds_left.astype(float)
        spare = jnp.maximum(remaining - rounds * least, 0.0)[:, None]
        rate = jnp.minimum(_MONEY_PER_SHARE * self.share, 1.0) * spare / rounds
        paced = jnp.where(2 * extra <= spare, rate / jnp.maximum(extra, 1e-30), 0.0)
        return jnp.minimum(jnp.where(extra > 0, paced, 1.0).min(axis=0), self.share)


@component
class Request:
    """`allowed` are the `available` actions that can be paid for."""

    features: Array
    available: Array
    allowed: Array


@component
class Moment:
    """The agent's position when a request arrives. `round` keeps counting past the horizon.

    With constraints, `totals` has the period's requests, reward and costs, and last the standard
    error of that reward.
    """

    round: Array
    rounds_left: Array
    row: Array
    remaining: Array
    totals: Array | None


@component
class AgentState:
    """A policy, its `state`, and the values that pass between the compiled steps and Python.

    Attributes:
        exploration: None if the agent never explores.
        explored: The latest result of `Exploration.shares`, for the log.
        change: The factor by which the budget rate has changed since the last plan.
        feedback: What is known as a round ends, or an outcome to learn. In the second case,
            `played` says that it was observed, and `is_cost_observed` that it is not a repeat.
        sample: The round of a choice, and its pending sample.
    """

    policy: Policy
    problem: Problem
    seed: Array
    exploration: Exploration | None
    change: Array
    request: Request
    moment: Moment
    decision: Decision
    feedback: EarlyFeedback
    state: State = None
    sample: tuple[Array, PendingSample] | None = None
    explored: Array | None = None

    @property
    def round(self) -> Array:
        """The round that the policy sees, which stops at T − 1."""
        return jnp.minimum(self.moment.round, self.problem.horizon - 1)

    @property
    def now(self) -> Problem:
        end, overtime = self.round + self.moment.rounds_left, self.moment.round - self.round
        return replace(self.problem, period_end=end, overtime=overtime)

    @property
    def slack(self) -> Array | None:
        constraints, totals = self.problem.spec.constraints, self.moment.totals
        if not constraints or totals is None:
            return None
        return sure_slack(constraints, totals[1:-1], totals[0], totals[-1])

    def observation(self, available: Array) -> Observation:
        shown = self.request.features, self.round, self.moment.remaining
        spec, row = self.problem.spec, self.moment.row
        return build_observation(
            self.policy, spec, *shown, available=available, row=row, slack=self.slack
        )


def start(agent: AgentState) -> AgentState:
    return replace(agent, state=agent.policy.init(agent.now, Draws.for_trial(agent.seed, 0)))


def choose(agent: AgentState) -> AgentState:
    draws, spec = Draws.for_trial(agent.seed, 0).at(agent.moment.round), agent.problem.spec

    def among(allowed: Array) -> Decision:
        return decide(agent.policy, agent.now, agent.state, agent.observation(allowed), draws)

    own = decision = among(agent.request.allowed)
    if (exploration := agent.exploration) is not None:
        # The probability is conditional on the policy's own draw, so it is right for any policy.
        arms = agent.request.allowed[: spec.n_arms]
        arm, chance = any_allowed(arms, draws, "explored arm")
        left = agent.moment.remaining, agent.moment.rounds_left
        shares = arms * exploration.shares(agent.problem, arms, *left)
        forced = replace(among(jnp.arange(spec.n_actions) == arm), arm=arm)
        decision = select(draws.uniform("explore") < take(shares, arm), forced, own)
        explored = chance * (shares * (jnp.arange(spec.n_arms) == decision.arm)).sum()
        followed = (1 - chance * shares.sum()) * (decision.arm == own.arm)
        decision = replace(decision, probability=jnp.minimum(explored + followed, 1.0))
        agent = replace(agent, explored=shares)
    greatest = take(
        jnp.asarray(agent.problem.greatest_cost).T, jnp.clip(decision.arm, 0, spec.n_arms - 1)
    )
    costs = jnp.minimum(decision.cost_estimate, greatest)  # a user's policy may ignore the cap
    return replace(agent, decision=replace(decision, cost_estimate=costs))


def end_round(agent: AgentState) -> AgentState:
    round = agent.observation(agent.request.available), agent.decision, agent.feedback
    state, pending = take_outcome(agent.policy, agent.now, agent.state, *round, is_observed=False)
    return replace(agent, state=state, sample=(agent.moment.round, pending))


def _learn(agent: AgentState, targets: str) -> AgentState:
    assert agent.sample
    round, pending = agent.sample
    sample = pending.completed(agent.feedback, round, agent.feedback.played, targets)
    sample = replace(sample, is_repeat=jnp.logical_not(agent.feedback.is_cost_observed))
    return replace(agent, state=agent.policy.learn(agent.now, agent.state, sample))


LEARN = {targets: partial(_learn, targets=targets) for targets in ("reward", "costs", "all")}


def refit(agent: AgentState) -> AgentState:
    rounds = jnp.minimum(agent.moment.round, agent.problem.horizon)
    return replace(agent, state=agent.policy.refit(agent.now, agent.state, rounds))


def replan(agent: AgentState) -> AgentState:
    budget = Budget(agent.round, agent.moment.remaining, agent.change, slack=agent.slack)
    state = agent.policy.replan(agent.now, agent.state, budget)
    return replace(agent, state=state, change=jnp.ones_like(agent.change))


@jax.jit
def later_shapes(agent: AgentState) -> Any:
    """The state and the pending sample, for `eval_shape`. It is jitted only to cache the shapes."""
    first = start(words_as_keys(agent))
    later = LEARN["all"](end_round(first))
    return with_settled_types(first.state, later.state), later.sample
