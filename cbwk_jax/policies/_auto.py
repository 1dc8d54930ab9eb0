"""`auto`, the recommended policy. Its rule works in units where every range has length 1."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import first_largest, if_played, take, total
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.oracles import bayes, forgetting
from cbwk_jax.oracles._prior import without_default_prior
from cbwk_jax.policies import _reserve
from cbwk_jax.policies._awaited import Awaited
from cbwk_jax.policies._compose import lagrangian
from cbwk_jax.policies._learner import Learning, checked_learner
from cbwk_jax.policies._optimism import Beliefs, optimistic_point, plays_left
from cbwk_jax.policies._paced import (
    HIGHEST_PRICE,
    adagrad_step,
    bill_over_reward,
    early_end_target,
    loosened,
    unit_rate,
)
from cbwk_jax.policies._selection import affordable, among
from cbwk_jax.types import (
    Budget,
    Decision,
    EarlyFeedback,
    Observation,
    Oracle,
    Policy,
    Problem,
    Sample,
    State,
    component,
)

FIRST_WORTH = 0.17  # the reward a round that all the budgets are first thought to be worth
STEP = 0.13


def price_step(prices: Array, rate: Array) -> Array:
    """η: each price moves with its own size, and with what all the budgets are worth."""
    return STEP * (0.1 / rate) ** 0.15 * (prices + 0.2 * total(prices * rate) / rate + 0.17)


def recent_squares(squares: Array, excess: Array, round: Array) -> Array:
    """Σg², with round t's weight in proportion to t, so that one early shock fades."""
    return squares * (round + 1) / (round + 2) + 2 * excess**2


def pressure(even: Array, rate: Array) -> Array:
    """b/target, which answers at once to a cost so large that steps would take too long."""
    return 1 / jnp.clip(even / rate, 0.1, 10.0)


def running_mean(mean: Array, value: Array, round: Array) -> Array:
    """It gives round t the weight 4/(t + 4)."""
    return mean + (value - mean) * (4 / (round + 4))


def best_by_rank(scores: Array, ranks: Array) -> Array:
    """The best arm, with ties to the highest rank, or -1 if a score is NaN."""
    best = scores.max()
    return jnp.where(jnp.isnan(best), -1, first_largest(jnp.where(scores == best, ranks, -1.0)))


@component
class AutoState:
    """`ranks` are drawn for each trial, so that the arms' order decides nothing.

    `usual` averages the chosen arms' reward and costs, `fallback` the cheapest arms', and
    `leader` the most played arm's; with a null arm they are None. Late feedback is `awaited`.
    """

    learned: list[State]
    ranks: Array
    plays: Array
    prices: Array
    squares: Array
    pressure: Array
    usual: Array | None
    fallback: Array | None
    leader: Array | None
    awaited: Awaited | None = None

    @property
    def most_played(self) -> Array:
        return best_by_rank(self.plays, self.ranks)

    @property
    def charged(self) -> Array:
        """λ, capped where a usual round would stop paying."""
        prices = self.prices * self.pressure
        if self.usual is None:
            return prices
        return prices / jnp.maximum(bill_over_reward(prices, self.usual), 1.0)


def _left(problem: Problem, observation: Observation) -> tuple[Array, Array]:
    """R, and the rounds that it has to last."""
    rounds = jnp.maximum(problem.rounds_left(observation.round), 1).astype(float)
    return observation.remaining / problem.spec.scales[1:], rounds


def _left_in_all(problem: Problem, observation: Observation) -> tuple[Array, Array]:
    """The same over all periods to come, since what is learned now still pays in them."""
    remaining, rounds = _left(problem, observation)
    if problem.periods is None:
        return remaining, rounds
    later = jnp.maximum(problem.horizon - observation.round - rounds, 0.0)
    return remaining + later * unit_rate(problem), rounds + later


@component
class Auto(Learning):
    memory: Array | None = None

    def init(self, problem: Problem, draws: Draws) -> AutoState:
        rate, n = unit_rate(problem), problem.spec.n_actions
        mean = None if problem.spec.null_arm else jnp.zeros(1 + len(rate))
        return AutoState(
            self.learner.init(problem, draws),
            draws.uniform("ranks", (n,)),
            jnp.zeros(n),
            jnp.minimum(FIRST_WORTH / (len(rate) * rate), HIGHEST_PRICE),
            jnp.maximum(rate**2, 1e-30),
            jnp.ones_like(rate),
            mean,
            mean,
            mean,
            Awaited.nothing(problem.spec) if problem.spec.delays else None,
        )

    def _outlook(
        self, problem: Problem, state: AutoState, observation: Observation
    ) -> tuple[Beliefs, Array, Array]:
        """The beliefs, each arm's score, and the costs c̃ that went into it."""
        spec, unit = problem.spec, problem.spec.scales[:, None]
        estimate = self.learner.predict(problem, state.learned, observation)
        variance = (estimate.uncertainty / unit) ** 2
        noise = variance if estimate.noise is None else (estimate.noise / unit) ** 2
        if state.awaited is not None:
            variance = state.awaited.once_heard(variance, noise)
        beliefs = Beliefs(
            estimate.mean / unit, variance, noise, spec.usual_ranges / unit, state.plays
        )
        d = spec.n_features if spec.scaling is None else len(spec.scaling.centre)
        n = plays_left(beliefs, *_left_in_all(problem, observation))
        reward, cost = optimistic_point(beliefs, state.charged, n, max(d, 1))
        return beliefs, among(observation.available, lagrangian(reward, cost, state.charged)), cost

    def decide(
        self, problem: Problem, state: AutoState, observation: Observation, draws: Draws
    ) -> Decision:
        beliefs, scores, cost = self._outlook(problem, state, observation)
        (remaining, rounds), available = _left(problem, observation), observation.available
        if state.fallback is not None and state.leader is not None:
            cheapest = _reserve.cheapest(beliefs, unit_rate(problem), available)
            spare = remaining - rounds * state.fallback[1:]
            least = _reserve.reserve_penalty(
                beliefs, cost, cheapest, state.charged, state.fallback, spare
            )
            spare, step = remaining - rounds * state.leader[1:], state.leader - state.fallback
            volatility_penalty = _reserve.volatility_penalty(
                beliefs, cost, state.most_played, state.charged, step, spare
            )
            scores -= jnp.maximum(least, volatility_penalty)
        if state.awaited is not None:
            cost = jnp.where(state.awaited.is_unheard(state.plays), beliefs.mean[1:], cost)
            remaining = jnp.maximum(remaining, 0.0)
        arm = best_by_rank(affordable(scores, cost, remaining, available), state.ranks)
        chosen = take(beliefs.mean.T, jnp.maximum(arm, 0)) * problem.spec.scales
        return Decision(arm, chosen[0], chosen[1:], jnp.ones(()))

    def advance(
        self,
        problem: Problem,
        state: AutoState,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> tuple[AutoState, Any]:
        beliefs, scores, _ = self._outlook(problem, state, observation)
        t, rate, moved = observation.round, unit_rate(problem), dict[str, Array]()
        t = t if self.memory is None else jnp.minimum(t, self.memory)
        remaining, rounds = _left(problem, observation)
        target = even = remaining / rounds
        if state.usual is not None and state.fallback is not None and state.leader is not None:
            chosen = jnp.append(decision.reward_estimate, decision.cost_estimate)
            usual = running_mean(state.usual, chosen / problem.spec.scales, t)
            cheapest = _reserve.cheapest(beliefs, rate, observation.available)
            fallback, leader = (
                running_mean(mean, _reserve.fallback_round(beliefs, arm, rounds), t)
                for mean, arm in [(state.fallback, cheapest), (state.leader, state.most_played)]
            )
            moved = {"usual": usual, "fallback": fallback, "leader": leader}
            early = early_end_target(state.prices * state.pressure, usual, remaining)
            target = jnp.maximum(even, early)
        # Prices answer to the arm that they favour, even while the reserve holds it back.
        favoured = jnp.maximum(best_by_rank(scores, state.ranks), 0)
        excess = take(beliefs.mean.T, favoured)[1:] - target
        squares = recent_squares(state.squares, excess, t)
        prices = adagrad_step(state.prices, price_step(state.prices, rate), excess, squares)
        moved |= {"prices": prices, "squares": squares, "pressure": pressure(even, rate)}
        actions, played = jnp.arange(len(scores)), feedback.played
        chosen, awaited, memo = (actions == decision.arm) & played, state.awaited, None
        if awaited is not None:
            asked = (chosen & (actions < problem.spec.n_arms)).astype(float)
            awaited = awaited.asking(state.plays, asked, feedback.is_cost_observed)
            memo = asked.sum(), awaited.guesses
            # While guesses are held against the budget, what remains says nothing of prices.
            played &= awaited.settled == awaited.guesses
        after = replace(state, **if_played(played, moved, {k: vars(state)[k] for k in moved}))
        return replace(after, plays=state.plays + chosen, awaited=awaited), memo

    def learn(self, problem: Problem, state: AutoState, sample: Sample) -> AutoState:
        state, is_own = (
            super().learn(problem, state, sample),
            jnp.arange(len(state.plays)) == sample.arm,
        )
        if sample.is_past:
            return replace(state, plays=state.plays + sample.weight * is_own)
        if state.awaited is None:
            return state
        weight, guesses = sample.memo
        # A choice that expired leaves its arm as untried as it was.
        lost = sample.has_costs * (weight - sample.weight) * is_own
        awaited = state.awaited.having_heard(sample, weight * is_own, guesses)
        return replace(state, plays=state.plays - lost, awaited=awaited)

    def replan(self, problem: Problem, state: AutoState, budget: Budget) -> AutoState:
        return replace(state, squares=loosened(state.squares, budget.change))

    def replan_rounds(self, problem: Problem) -> tuple[int, ...]:
        return ()

    def prices(self, problem: Problem, state: AutoState) -> Array:
        unit = problem.spec.scales
        return state.charged * (unit[0] / unit[1:])


@factory
def auto(
    *, oracle: Oracle | None = None, cost_oracle: Oracle | None = None, memory: float | None = None
) -> Policy:
    """The recommended policy. It needs nothing set, and depends on no units and no order of arms.

    It learns the noise, explores by what is left to gain, and keeps enough to finish the horizon on
    the cheapest arm where that earns more. It is this project's own, and has no proved bound.
    Without a null arm it may choose to run out early, so under `stop="never"` it can overspend.

    Args:
        oracle: In place of `oracles.bayes()`, for which its constants were fitted.
        cost_oracle: Models costs apart.
        memory: In rounds, for a world that changes: an outcome so old counts 1/e as much as a new
            one. The oracles must define `forget`, as `bayes` and `ridge` do. One that has a memory
            of its own keeps that.
    """
    given = [bayes() if oracle is None else oracle, cost_oracle]
    # It tries every arm by its own rule, which needs the model's means.
    given = [without_default_prior(each) for each in given]
    if memory is not None:
        given = [each and forgetting(each, memory) for each in given]
    return Auto(checked_learner(*given), checks.optional_number("memory", memory))
