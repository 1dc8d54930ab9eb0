"""The calls that a round makes to the policy: show it an observation, then give it the outcome.

The simulator, the agent and the replay of logs share them, so a policy acts alike in all three.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.messages import PendingSample
from cbwk_jax.types import Decision, EarlyFeedback, Observation, Policy, Problem, Spec, State


def build_observation(
    policy: Policy,
    spec: Spec,
    features: Array,
    round: Array,
    remaining: Array,
    *,
    available: Array | None = None,
    means: Array | None = None,
    row: Array | None = None,
    slack: Array | None = None,
) -> Observation:
    """The observation, with `means` and `row` only for a policy that asks for them.

    A shared context's `features` may be a single row, and `available` may leave out the null arm.
    """
    if available is not None and len(available) < spec.n_actions:
        available = jnp.append(available, True)
    return Observation(
        jnp.broadcast_to(features, (spec.n_arms, spec.n_features)),
        round,
        remaining,
        means if policy.sees_means else None,
        available=available,
        row=row if policy.sees_row else None,
        slack=slack,
    )


def decide(
    policy: Policy, problem: Problem, state: State, observation: Observation, draws: Draws
) -> Decision:
    decision = policy.decide(problem, state, observation, draws)
    checks.shapes("cost_estimate", decision.cost_estimate, (problem.spec.n_resources,))
    return decision


def take_outcome(
    policy: Policy,
    problem: Problem,
    state: State,
    observation: Observation,
    decision: Decision,
    feedback: EarlyFeedback,
    *,
    is_observed: bool,
) -> tuple[State, PendingSample]:
    """End a round: call `policy.advance`, and `policy.learn` too if the outcome `is_observed`.

    Otherwise the caller passes the pending sample to `policy.learn` once the outcome arrives.
    """
    state, memo = policy.advance(problem, state, observation, decision, feedback)
    pending = PendingSample.of(problem.spec, observation, decision.arm, memo)
    if is_observed:
        sample = pending.completed(feedback, observation.round, feedback.played)
        state = policy.learn(problem, state, sample)
    return state, pending


def sample_targets(policy: Policy, problem: Problem) -> tuple[str, ...]:
    """The `targets` of the samples in which each late outcome reaches the policy."""
    return ("reward", "costs") if policy.learns_apart(problem) else ("all",)


def blank_round(policy: Policy, problem: Problem, state: State, draws: Draws, learns: bool) -> Any:
    """Play a dummy round, for tracing. Return the decision, next state and pending sample."""
    spec, zero = problem.spec, jnp.int32(0)
    observation = build_observation(
        policy,
        spec,
        jnp.zeros(spec.n_features),
        zero,
        problem.budgets,
        available=jnp.ones(spec.n_arms, bool) if spec.restricts_arms else None,
        means=jnp.zeros((1 + spec.n_resources, spec.n_arms)),
        row=zero,
        slack=spec.constraints.rates if spec.constraints else None,
    )
    decision, yes = decide(policy, problem, state, observation, draws), jnp.bool_(True)
    revealed = jnp.zeros(spec.n_revealed) if spec.n_revealed and learns else None
    feedback = EarlyFeedback(jnp.zeros(()), problem.rate, yes, yes, revealed=revealed)
    round = observation, decision, feedback
    return decision, *take_outcome(policy, problem, state, *round, is_observed=learns)


@jax.tree_util.register_dataclass
@dataclass(slots=True)
class PendingCosts:
    """Spending as a policy knows it, while some costs have yet to arrive.

    The simulator keeps it in arrays, and an agent in exact integers. The methods change it in
    place, which saves an agent a tenth of its time, so traced code must work on a copy.

    Attributes:
        spent: The period's costs, in which each late one counts as its estimate.
        correction: The summed errors of the estimates whose costs arrived since the last paid
            round.
    """

    spent: Any = 0
    correction: Any = 0

    def add(self, estimate: Any) -> None:
        self.spent += estimate

    def correct(self, error: Any, error_in_period: Any) -> None:
        """Replace an estimate by its cost. An earlier period's error leaves `spent` unchanged."""
        self.spent += error_in_period
        self.correction += error

    def charge(self, estimate: Any, skipped: Any = False) -> Any:
        """The cost to tell the policy. It uses up the correction, unless the round is `skipped`."""
        told = estimate + self.correction
        self.correction *= skipped
        return told
