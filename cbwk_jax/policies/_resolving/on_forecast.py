"""`resolving` with a forecast: the program gives each of the forecast's rows a mix of arms."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import first_largest, take
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.periods import released
from cbwk_jax.lp.allocations import allocation
from cbwk_jax.policies._pacing import optimistic
from cbwk_jax.policies._resolving.planner import Planner, even_rate, playable
from cbwk_jax.policies._selection import sample
from cbwk_jax.policies._shared.composed import lagrangian
from cbwk_jax.policies._shared.refusals import Refusals
from cbwk_jax.types import (
    Budget,
    Decision,
    Demand,
    Environment,
    Observation,
    Problem,
    State,
    component,
    static,
)

_TIE = 1e-5  # bid prices are cut by this share, so that rounding cannot reject an equal reward


def surest_first(shares: Array, reach: Array) -> Array:
    """Play each context's largest share first, in the fraction `reach` before the next solve.

    The smaller shares are postponed, since the next solve will know better whether they still pay.
    """
    top = shares.max(axis=1, keepdims=True)
    is_top = jnp.arange(shares.shape[1]) == shares.argmax(axis=1)[:, None]
    raised = jnp.minimum(top / reach, 1.0)
    return jnp.where(is_top, raised, shares * (1 - raised) / jnp.maximum(1 - top, 1e-6))


def _place(pieces: list[Demand], t: Array, row: Array) -> Array:
    """The index of this round's context among those of all pieces, or -1 for an unknown row."""
    place, offset = jnp.int32(-1), 0
    for piece in pieces:
        own = t - piece.start if piece.weights is None else row
        is_here = (piece.start <= t) & (t < piece.end) & (own >= 0) & (own < piece.size)
        place, offset = jnp.where(is_here, offset + own, place), offset + piece.size
    return place


@component
class Allotment:
    """`rules` are each context's shares of the actions, and the program's duals."""

    learned: list[State]
    rules: tuple[Array, Array] | None
    draws: Draws
    refusals: Refusals | None


@component
class Forecasting(Planner):
    """`in_unit_ranges` sets `is_scaled`, so that the forecast's means are scaled like the run's."""

    sees_row = True
    fewest_solves = 50

    forecast: Environment
    is_scaled: bool = static(default=False)

    def _demand(self, problem: Problem, draws: Draws) -> list[Demand]:
        instance = self.forecast.instance(draws)
        return self.forecast.demand_by_round(instance, draws, 0, problem.horizon)

    def check(self, problem: Problem) -> None:
        super().check(problem)
        self.forecast.check_horizon(problem.horizon)
        specs = self.forecast.spec, problem.spec
        own, run = ((s.n_arms, s.null_arm, s.n_features, s.n_resources) for s in specs)
        if own != run:
            raise ValueError(
                f"the forecast has (arms, null arm, features, resources) = {own}, "
                f"and the run's env has {run}"
            )
        ranges = [spec.usual_ranges for spec in specs]
        is_compared = self.is_scaled and self.sees_means and not checks.traced(ranges)
        if is_compared and not np.allclose(ranges[0], ranges[1]):
            raise ValueError("in_unit_ranges needs a forecast with the ranges of the run's env")

    def init(self, problem: Problem, draws: Draws) -> Allotment:
        left = released(problem.limits, 1, problem.periods) if problem.periods else problem.limits
        state = Allotment(self.learner.init(problem, draws), None, draws, Refusals.start(problem))
        return self.replan(problem, state, Budget(jnp.int32(0), left, jnp.ones_like(left)))

    def _contexts(self, piece: Demand) -> tuple[Array, Array | None, Array]:
        spec = piece.env.spec
        if piece.weights is not None and type(piece.env).row is Environment.row:
            raise ValueError(f"a forecast needs rows, and {type(piece.env).__name__} has no row()")
        unit = self.forecast.spec.scales[:, None] if self.is_scaled else 1.0
        return (
            jax.vmap(piece.env.features, (None, 0))(piece.instance, piece.contexts),
            piece.means() / unit if self.sees_means else None,
            jnp.pad(piece.available(), ((0, 0), (0, int(spec.null_arm))), constant_values=True),
        )

    def _reach(self, problem: Problem, pieces: list[Demand], rounds: Array) -> Array:
        """The share of the rounds left in this piece and period that come before the next solve."""

        def until(ends: list[int]) -> Array:
            later = jnp.array(ends, jnp.int32) - rounds
            return jnp.where(later > 0, later, problem.rounds_left(rounds)).min()

        gap, left = until([0, *self.replan_rounds(problem)]), until([0, *(x.end for x in pieces)])
        return jnp.minimum(gap / left, 1.0)

    def replan(self, problem: Problem, state: Allotment, budget: Budget) -> Allotment:
        rounds, rate = budget.round, even_rate(problem, budget)
        pieces, end = self._demand(problem, state.draws), rounds + problem.rounds_left(rounds)
        contexts = jax.tree.map(lambda *x: jnp.concatenate(x), *map(self._contexts, pieces))
        means = self.outlooks(problem, state.learned, budget, *contexts)
        visits = jnp.concatenate([piece.visits(rounds, end) for piece in pieces])
        shares, duals = allocation(means, visits, rate, contexts[2])
        # The program leaves the rest of the rounds unplayed: on the null arm, or at the end.
        if problem.spec.null_arm:
            shares = shares.at[:, -1].add(jnp.maximum(1 - shares.sum(axis=1), 0.0))
        shares /= jnp.maximum(shares.sum(axis=1, keepdims=True), 1e-30)
        shares = surest_first(shares, self._reach(problem, pieces, rounds))
        return replace(state, rules=(shares, duals))

    def decide(
        self, problem: Problem, state: Allotment, observation: Observation, draws: Draws
    ) -> Decision:
        if observation.row is None or state.rules is None:
            raise ValueError(
                "resolving with a forecast needs rows, so its wrapper must set sees_row"
            )
        estimate = self.learner.predict(problem, state.learned, observation)
        reward, cost = optimistic(estimate)
        scores = lagrangian(reward, cost, (1 - _TIE) * state.rules[1])
        scores = playable(problem, state, observation, scores, estimate)
        arm, probability = first_largest(scores), jnp.ones(())
        if not self.bid_prices:
            place = _place(self._demand(problem, state.draws), observation.round, observation.row)
            allowed = scores > -jnp.inf
            shares = take(state.rules[0], jnp.maximum(place, 0)) * allowed
            # What the plan gives to arms that cannot be played goes to the best at the duals.
            shares += (jnp.arange(len(shares)) == arm) * jnp.maximum(1 - shares.sum(), 0.0)
            drawn, probability = sample(shares, draws, allowed)
            arm = jnp.where((place < 0) | (arm < 0), -1, drawn)
        index = jnp.maximum(arm, 0)
        return Decision(arm, take(reward, index), take(cost.T, index), probability)

    def prices(self, problem: Problem, state: Allotment) -> Array:
        assert state.rules
        return state.rules[1]
