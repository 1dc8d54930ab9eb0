"""Late feedback. It waits in ring buffers, which have a row for each round of the longest delay."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core.arrays import take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.delays import Delays
from cbwk_jax.core.protocols.messages import PendingSample
from cbwk_jax.engine.grades import Grades
from cbwk_jax.engine.steps import PendingCosts, blank_round, sample_targets
from cbwk_jax.engine.tally import rounds_counted
from cbwk_jax.types import (
    Decision,
    EarlyFeedback,
    Feedback,
    Observation,
    Policy,
    Problem,
    State,
    component,
)

_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _put(ring: Any, t: Array, row: Any) -> Any:
    def put(rows: Array, new: Array) -> Array:
        new = jnp.asarray(new, rows.dtype)
        return lax.dynamic_update_index_in_dim(
            rows, new, t % len(rows), 0, allow_negative_indices=False
        )

    return jax.tree.map(put, ring, row)


def _get(ring: Any, t: Array) -> Any:
    def get(rows: Array) -> Array:
        return lax.dynamic_index_in_dim(rows, t % len(rows), 0, False, allow_negative_indices=False)

    return jax.tree.map(get, ring)


@component
class Arrivals:
    """For random delays: for each coming round, a linked list of the rounds whose outcome is due.

    The first n `links` are the heads of the lists, and the other n give each round's successor. An
    entry that is n or more rounds old is left from an earlier turn of the ring, and ends its list.
    """

    links: Array

    def adding(self, t: Array, due: Array) -> Arrivals:
        """Put round t on the list of round `due`. With a single write, it happens in place."""
        n = len(self.links) // 2
        places, links = jnp.stack([due % n, n + t % n]), jnp.stack([t, self.first(due)])
        return Arrivals(self.links.at[places].set(links.astype(jnp.int32), **_IN_RANGE))

    def first(self, due: Array) -> Array:
        return take(self.links, due % (len(self.links) // 2))

    def after(self, sent: Array) -> Array:
        n = len(self.links) // 2
        return take(self.links, n + sent % n)


@component
class DelayBuffer:
    """The feedback that has yet to reach the policy.

    Attributes:
        rounds: A ring that holds for each round its pending sample, outcome and reward estimate,
            whether it was played, what it revealed, and whether a sampled reward will arrive.
        arrivals: For each kind of sample that the policy takes; None if its delay is fixed.
        cost_errors: `[n, 2, K]`, the errors of cost estimates, by the round in which the cost
            arrives: all errors, and those from that round's period. None if costs are not late.
        reward_correction: The summed errors of the estimates whose rewards have arrived since the
            last paid round. None if rewards are not late.
        grades: This period's sampled rewards, if rewards are sampled and there are constraints.
    """

    rounds: Any
    arrivals: dict[str, Arrivals | None]
    cost_errors: Array | None
    reward_correction: Array | None
    grades: Grades | None

    def reopened(self, problem: Problem, begins: Array) -> DelayBuffer:
        if problem.carry_over:
            return self
        return replace(self, grades=jax.tree.map(lambda x: jnp.where(begins, 0.0, x), self.grades))


def _delays(delays: Delays, draws: Draws, horizon: int) -> dict[str, Any]:
    """This round's delay for each kind of sample. Capping it at the horizon changes no result."""
    own = {
        "reward": delays.reward.drawn(draws, "reward delay"),
        "costs": delays.cost.drawn(draws, "cost delay"),
    }
    if all(isinstance(delay, int) for delay in own.values()):
        own["all"] = max(own.values())
    else:
        own["all"] = jnp.maximum(*own.values())
    return {
        part: min(x, horizon) if isinstance(x, int) else jnp.minimum(x, horizon)
        for part, x in own.items()
    }


def empty_buffer(
    policy: Policy, problem: Problem, state: State, draws: Draws
) -> DelayBuffer | None:
    if (delays := problem.spec.delays) is None:
        return None
    n, each = min(delays.longest, problem.horizon) + 1, _delays(delays, draws, problem.horizon)
    zero, k = jnp.zeros(()), problem.spec.n_resources
    is_sampled = delays.reward.observed is not None

    def one_round() -> Any:
        pending = blank_round(policy, problem, state, draws, learns=False)[2]
        estimate = zero if delays.reward.is_late else None
        revealed = jnp.zeros(problem.spec.n_revealed) if problem.spec.n_revealed else None
        arrives = jnp.bool_(True) if is_sampled else None
        return pending, jnp.zeros(1 + k), estimate, jnp.bool_(True), revealed, arrives

    empty = Arrivals(jnp.full(2 * n, -n, jnp.int32))
    return DelayBuffer(
        jax.tree.map(lambda x: jnp.zeros((n, *x.shape), x.dtype), jax.eval_shape(one_round)),
        {x: None if isinstance(each[x], int) else empty for x in sample_targets(policy, problem)},
        jnp.zeros((n, 2, k)) if delays.cost.longest else None,
        zero if delays.reward.is_late else None,
        Grades(*[zero] * 5) if is_sampled and problem.spec.constraints else None,
    )


def _errors_found(ring: Array, t: Array, due: Array, errors: Array) -> tuple[Array, Array]:
    """Store this round's `errors` under round `due`. Return the ring, and the errors due now."""
    # Every write comes before the read, or XLA would copy the whole ring in each round.
    ring = _put(ring, t + len(ring) - 1, jnp.zeros_like(errors))
    ring = ring.at[due % len(ring)].add(errors, **_IN_RANGE)
    return ring, _get(ring, t)


@dataclass(frozen=True)
class LateRound:
    """A round whose outcome reaches the policy late. `seen` is 0 unless it was `played`."""

    problem: Problem
    observation: Observation
    decision: Decision
    seen: Array
    played: Array
    draws: Draws
    revealed: Array | None

    @functools.cached_property
    def delays(self) -> dict[str, Any]:
        assert self.problem.spec.delays
        return _delays(self.problem.spec.delays, self.draws, self.problem.horizon)

    def early_feedback(
        self, buffer: DelayBuffer, costs: PendingCosts | None
    ) -> tuple[EarlyFeedback, DelayBuffer, PendingCosts | None]:
        """The feedback for `policy.advance`, with corrected estimates for whatever is late."""
        problem, t, delay = self.problem, self.observation.round, self.delays["costs"]
        reward, cost = self.seen[0], self.seen[1:]
        is_real = self.played & (self.decision.arm < problem.spec.n_arms)
        if (correction := buffer.reward_correction) is not None:
            reward = self.decision.reward_estimate + correction
            buffer = replace(buffer, reward_correction=jnp.where(self.played, 0.0, correction))
        if buffer.grades is not None:
            grades = replace(buffer.grades, asked=buffer.grades.asked + is_real)
            reward, buffer = reward + grades.tell(self.played), replace(buffer, grades=grades)
        if costs is not None and buffer.cost_errors is not None:
            estimate = jnp.where(is_real, self.decision.cost_estimate, 0.0)
            counts = not problem.periods or problem.carry_over or delay < problem.rounds_left(t)
            errors = jnp.stack([cost - estimate, jnp.where(counts, cost - estimate, 0.0)])
            ring, found = _errors_found(buffer.cost_errors, t, t + delay, errors)
            costs = replace(costs)
            costs.add(estimate)
            costs.correct(*found)
            cost = costs.charge(estimate, skipped=~self.played)
            buffer = replace(buffer, cost_errors=ring)
        return EarlyFeedback(reward, cost, self.played, costs is None), buffer, costs

    def deliver(
        self, policy: Policy, state: State, buffer: DelayBuffer, pending: PendingSample
    ) -> tuple[State, DelayBuffer]:
        """Put this round in the buffer, and let the policy learn from all that is due."""
        problem, t, correction = self.problem, self.observation.round, buffer.reward_correction
        estimate = None if correction is None else self.decision.reward_estimate
        assert problem.spec.delays
        arrives = problem.spec.delays.reward.arrives(self.draws, "reward observed")
        own = pending, self.seen, estimate, self.played, self.revealed, arrives
        rounds, lists = _put(buffer.rounds, t, own), dict(buffer.arrivals)
        earliest = t - (len(rounds[1]) - 1)

        def learn(carry: Any, stored: Any, round: Array, targets: str) -> Any:
            state, correction, grades = carry
            pending, seen, estimate, observed, revealed, arrives = stored
            if arrives is not None and targets != "costs":
                observed &= arrives
                seen, revealed = jax.tree.map(lambda x: x * observed, (seen, revealed))
            outcome = Feedback(seen[0], seen[1:], revealed=revealed)
            sample = pending.completed(outcome, round, observed, targets)
            if correction is not None and sample.has_reward:
                correction += jnp.where(observed, seen[0] - estimate, 0.0)
            if grades is not None and sample.has_reward:
                grades = replace(grades)
                is_in_period = round >= t - rounds_counted(problem, t)
                grades.add(seen[0] - estimate, sample.weight * is_in_period)
            return policy.learn(problem, state, sample), correction, grades

        carry = state, correction, buffer.grades
        for targets, arrivals in buffer.arrivals.items():
            delay = self.delays[targets]
            if arrivals is None:
                # Before round `delay` nothing is due, and the ring gives an unplayed round.
                stored = own if delay == 0 else _get(rounds, t - delay)
                carry = learn(carry, stored, jnp.where(t < delay, t, t - delay), targets)
                continue
            lists[targets] = arrivals = arrivals.adding(t, t + delay)

            def learn_next(loop: Any, targets: str = targets, due: Arrivals = arrivals) -> Any:
                sent, carry = loop
                return due.after(sent), learn(carry, _get(rounds, sent), sent, targets)

            start = arrivals.first(t), carry
            carry = lax.while_loop(lambda loop: loop[0] >= earliest, learn_next, start)[1]
        return carry[0], DelayBuffer(rounds, lists, buffer.cost_errors, *carry[1:])
