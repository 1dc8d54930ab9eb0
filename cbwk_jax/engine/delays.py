"""Feedback on its way to the policy, in rings as long as the longest delay."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax._stepwise import News, Stepwise, stepwise
from cbwk_jax.core.arrays import Sum, take
from cbwk_jax.core.delays import Delays
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import Decision, Feedback, Observation, Policy, Problem, State, component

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
class Pending:
    """Spending as the policy knows it, with estimates for the costs that have yet to arrive.

    `errors` `[n, 2, K]` are those of the estimates, by the round in which they come to light: all
    of them, and those that the period still cares about. `untold` came to light in skipped rounds.
    """

    spent: Sum
    errors: Array
    untold: Array

    def after(
        self, t: Array, due: Array, held: Array, cost: Array, played: Array, counts: Array | bool
    ) -> tuple[Pending, Array]:
        """Also what the policy is charged in this round."""
        error = jnp.stack([cost - held, jnp.where(counts, cost - held, 0.0)])
        # Every write comes before the read, or XLA would copy the whole ring in each round.
        n = len(self.errors)
        errors = _put(self.errors, t + n - 1, jnp.zeros_like(error))
        errors = errors.at[due % n].add(error, **_IN_RANGE)
        found = _get(errors, t)
        charged = held + found[0] + self.untold
        spent = self.spent.plus(held).plus(found[1])
        return Pending(spent, errors, jnp.where(played, 0.0, charged)), charged


@component
class Arrivals:
    """For random delays, a linked list of the rounds whose news is due in each coming round.

    `links` `[2n]` are the first of each list, and then each round's next. A round that lies n or
    more before the list's own is from an earlier turn of the ring, and ends the list.
    """

    links: Array

    def adding(self, t: Array, due: Array) -> Arrivals:
        """One write for both links lets either engine make it in place."""
        n = len(self.links) // 2
        places, links = jnp.stack([due % n, n + t % n]), jnp.stack([t, self.first(due)])
        return Arrivals(self.links.at[places].set(links.astype(jnp.int32), **_IN_RANGE))

    def first(self, due: Array) -> Array:
        return take(self.links, due % (len(self.links) // 2))

    def after(self, sent: Array) -> Array:
        n = len(self.links) // 2
        return take(self.links, n + sent % n)


@component
class Post:
    """`letters` hold each round's note, outcome and whether it was played.

    `arrivals` has an entry for each part that the policy hears: None if its delay is fixed.
    """

    letters: Any
    arrivals: dict[str, Arrivals | None]
    pending: Pending | None


def _delays(delays: Delays, draws: Draws, horizon: int) -> dict[str, Any]:
    """What would arrive after the horizon never does, however late it is."""
    own = {part: delay.drawn(draws, f"{part} delay") for part, delay in vars(delays).items()}
    if all(isinstance(delay, int) for delay in own.values()):
        own["both"] = max(own.values())
    else:
        own["both"] = jnp.maximum(*own.values())
    return {
        part: min(x, horizon) if isinstance(x, int) else jnp.minimum(x, horizon)
        for part, x in own.items()
    }


def blank_observation(policy: Policy, problem: Problem) -> Observation:
    spec = problem.spec
    return Observation(
        jnp.zeros((spec.n_arms, spec.n_features)),
        jnp.int32(0),
        problem.budgets,
        jnp.zeros((1 + spec.n_resources, spec.n_arms)) if policy.sees_means else None,
        available=jnp.ones(spec.n_actions, bool) if spec.restricts_arms else None,
        row=jnp.int32(0) if stepwise(policy).sees_row else None,
    )


def open_post(policy: Policy, problem: Problem, state: State, draws: Draws) -> Post | None:
    if (delays := problem.spec.delays) is None:
        return None
    steps, zeros = stepwise(policy), jnp.zeros(1 + problem.spec.n_resources)
    n, each = min(delays.longest, problem.horizon) + 1, _delays(delays, draws, problem.horizon)

    def letter() -> Any:
        like, known = blank_observation(policy, problem), Feedback(zeros[0], zeros[1:])
        decision, played = policy.decide(problem, state, like, draws), jnp.bool_(True)
        return steps.advance(problem, state, like, decision, known, played)[1], zeros, played

    letters = jax.tree.map(lambda x: jnp.zeros((n, *x.shape), x.dtype), jax.eval_shape(letter))
    empty = Arrivals(jnp.full(2 * n, -n, jnp.int32))
    parts = ("reward", "cost") if steps.hears_apart(problem) else ("both",)
    arrivals = {p: None if isinstance(each[p], int) else empty for p in parts}
    pending = Pending(Sum(zeros[1:], zeros[1:]), jnp.zeros((n, 2, len(zeros) - 1)), zeros[1:])
    return Post(letters, arrivals, pending if delays.cost.longest else None)


def _news(letter: Any, round: Array, part: str) -> News:
    note, seen, played = letter
    reward = jnp.zeros_like(seen[0]) if part == "cost" else seen[0]
    cost = jnp.zeros_like(seen[1:]) if part == "reward" else seen[1:]
    return News(note, Feedback(reward, cost), round, played, part)


def deliver(
    policy: Stepwise,
    problem: Problem,
    state: State,
    post: Post,
    observation: Observation,
    decision: Decision,
    seen: Array,
    played: Array,
    draws: Draws,
) -> tuple[State, Post]:
    """Advance the policy, post this round's outcome, and hand over all that is due."""
    delays, t = problem.spec.delays, observation.round
    assert delays
    each, pending = _delays(delays, draws, problem.horizon), post.pending
    known = Feedback(decision.reward_estimate if delays.reward.longest else seen[0], seen[1:])
    if pending is not None:
        held = jnp.where(played & (decision.arm < problem.spec.n_arms), decision.cost_estimate, 0.0)
        counts = not problem.periods or problem.carry_over or each["cost"] < problem.rounds_left(t)
        pending, charged = pending.after(t, t + each["cost"], held, seen[1:], played, counts)
        known = replace(known, cost=charged)
    state, note = policy.advance(problem, state, observation, decision, known, played)
    letters, lists = _put(post.letters, t, (note, seen, played)), dict(post.arrivals)
    earliest = t - min(delays.longest, problem.horizon)

    for part, arrivals in post.arrivals.items():
        if arrivals is None:
            # At first nothing is due. Then the ring gives an unplayed round, which stands for this.
            sent = t - each[part]
            letter = (note, seen, played) if each[part] == 0 else _get(letters, sent)
            state = policy.learn(problem, state, _news(letter, jnp.where(sent < 0, t, sent), part))
            continue
        lists[part] = arrivals = arrivals.adding(t, t + each[part])

        def hand_over(carry: Any, part: str = part, arrivals: Arrivals = arrivals) -> Any:
            sent, state = carry
            news = _news(_get(letters, sent), sent, part)
            return arrivals.after(sent), policy.learn(problem, state, news)

        start = arrivals.first(t), state
        state = lax.while_loop(lambda carry: carry[0] >= earliest, hand_over, start)[1]
    return state, Post(letters, lists, pending)
