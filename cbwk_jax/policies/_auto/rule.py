"""`auto`, the recommended policy. docs/reference/auto.md states its rule.

`decide` scores each arm by r̃ − λ·c̃, where r̃ and c̃ are optimistic estimates, and `advance` moves
the prices λ. In this package, rewards and costs are divided by their scales. R is the remaining
budget, b is B/T, and a target is the reward or one of the costs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import any_of, first_largest, if_played, take, total
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.oracles import bayes, forgetting, kaplan_meier
from cbwk_jax.oracles._prior import without_default_prior
from cbwk_jax.policies._auto.awaited import Awaited
from cbwk_jax.policies._auto.constraint_prices import (
    MOST_FEATURES,
    ConstraintPrices,
    is_reward_guessed,
)
from cbwk_jax.policies._auto.optimism import (
    Beliefs,
    correlation,
    error_products,
    has_good_arm,
    optimistic_point,
    untried_as_free,
)
from cbwk_jax.policies._auto.prices import (
    are_joint,
    draws_on,
    first_prices,
    price_step,
    recent_squares,
    running_mean,
    spending_target,
)
from cbwk_jax.policies._auto.rechecks import Rechecks
from cbwk_jax.policies._auto.reserve import (
    cheapest,
    fallback_round,
    margin_for_requests,
    reserve_penalty,
)
from cbwk_jax.policies._paced import adagrad_step, charge_ratio, pressure, shrunk_squares, unit_rate
from cbwk_jax.policies._selection import affordable, among, ties_to_null_arm
from cbwk_jax.policies._shared.composed import lagrangian, one_period
from cbwk_jax.policies._shared.learner import Learning, checked_learner
from cbwk_jax.types import (
    Budget,
    Decision,
    EarlyFeedback,
    Observation,
    Oracle,
    Policy,
    Problem,
    Sample,
    Spec,
    State,
    component,
)


def best_by_rank(scores: Array, ranks: Array) -> Array:
    """The best arm, with ties to the highest rank, or -1 if a score is NaN."""
    best = scores.max()
    return jnp.where(jnp.isnan(best), -1, first_largest(jnp.where(scores == best, ranks, -1.0)))


def bid_scores(spec: Spec, means: Array, worth: Array, observation: Observation) -> Array:
    """Score affordable bids on their means. Pacing explores, by raising bids until they win."""
    assert spec.auction
    bids = jnp.pad(spec.auction.bids, (0, int(spec.null_arm)), constant_values=-jnp.inf)
    scores = lagrangian(worth[0] * means[0], means[1:], -worth[1:])
    return affordable(scores, bids[None], observation.remaining, observation.available)


@component
class AutoState:
    """Each of the last six fields is None in a run that does not need it.

    Attributes:
        ranks: A random order of the actions for each trial, which breaks ties.
        prices: p, which `pressure` multiplies to give λ. `squares` is G, which scales its steps.
        products: A discounted sum of the products of the targets' errors, `[1 + K, 1 + K]`.
        usual: (r°, c°): running means of the arm that scores best on its means, with no null arm.
        fallback: Likewise, of the cheapest arm.
        refused: What each arm would have cost when it was last refused, `[K, A]`.
    """

    learned: list[State]
    ranks: Array
    plays: Array
    prices: Array
    squares: Array
    pressure: Array
    products: Array
    usual: Array | None
    fallback: Array | None
    refused: Array | None
    awaited: Awaited | None
    rechecks: Rechecks | None
    constraints: ConstraintPrices | None = None

    def worth(self, problem: Problem) -> Array:
        """w `[1 + K]`, for which an arm's score is w·(r, c). Without constraints it is (1, −λ)."""
        if self.constraints is None:
            return jnp.append(1.0, -self.charged(problem))
        return self.constraints.worth(problem.spec) - jnp.append(0.0, self.charged(problem))

    def uncapped(self, spec: Spec) -> Array:
        prices = self.prices * self.pressure
        return prices if self.constraints is None else prices * self.constraints.gain_unit(spec)

    def with_gain(self, problem: Problem, usual: Array) -> Array:
        """Under constraints, `usual` with its score before budgets' prices in place of its reward.

        Ending early is the cheapest way to meet a floor, but not what a user who minimizes a cost
        wants. So the gain is then ∞, which rules out an early end, if the cheapest arm would last.
        """
        if self.constraints is None or self.fallback is None:
            return usual
        gain = total(self.constraints.worth(problem.spec) * usual)
        if problem.spec.constraints and problem.spec.constraints.minimized:
            is_short = any_of(self.fallback[1:] * self.pressure > unit_rate(problem))
            gain = jnp.where(is_short, gain, jnp.inf)
        return usual.at[0].set(gain)

    def charged(self, problem: Problem) -> Array:
        """λ, scaled down if need be so that a usual round's λ·c° does not exceed its reward r°."""
        prices = self.uncapped(problem.spec) * draws_on(problem)
        if self.usual is None:
            return prices
        ratio = charge_ratio(prices, self.with_gain(problem, self.usual))
        return prices / jnp.maximum(ratio * are_joint(problem), 1.0)


def is_never_spent(problem: Problem) -> Array:
    """`[K]`: the resources with a budget of 0 and no negative costs, which no played round uses.

    Estimates just above 0 would rule out the free arms, so `auto` relies on refusals there instead.
    """
    is_empty = False if problem.is_empty is None or problem.stop == "never" else problem.is_empty
    return jnp.asarray(is_empty & (problem.spec.ranges[1:, 0] >= 0))


def _left(problem: Problem, observation: Observation) -> tuple[Array, Array]:
    """R, and the rounds that it has to last."""
    rounds = jnp.maximum(problem.rounds_left(observation.round), 1).astype(float)
    return observation.remaining / problem.spec.scales[1:], rounds


def _left_in_all(problem: Problem, observation: Observation) -> tuple[Array, Array]:
    """`_left` with the later periods included, since what is learned now also pays in them."""
    remaining, rounds = _left(problem, observation)
    if problem.periods is None:
        return remaining, rounds
    later = jnp.maximum(problem.horizon - observation.round - rounds, 0.0)
    return remaining + later * unit_rate(problem), rounds + later


@component
class Auto(Learning):
    memory: Array | None = None

    takes_constraints = True

    def init(self, problem: Problem, draws: Draws) -> AutoState:
        spec, rate = problem.spec, unit_rate(problem)
        n, k = spec.n_actions, spec.n_resources
        is_live, usual = problem.overtime is not None, None if spec.null_arm else jnp.zeros(1 + k)
        tries_arms = not self.learner.knows_all_bids(problem)
        keeps_refusals = tries_arms and problem.may_refuse and not is_live
        return AutoState(
            self.learner.init(problem, draws),
            draws.uniform("ranks", (n,)),
            jnp.zeros(n),
            first_prices(rate) * ~is_never_spent(problem),
            jnp.maximum(rate**2, 1e-30),
            jnp.ones(k),
            jnp.zeros((1 + k, 1 + k)),
            None if spec.constraints and problem.stop == "never" else usual,
            usual,
            jnp.full((k, n), -jnp.inf, float) if keeps_refusals else None,
            Awaited.start(spec) if tries_arms and spec.delays else None,
            Rechecks.start(spec) if tries_arms and (problem.periods or is_live) else None,
            ConstraintPrices.start(spec.constraints.count) if spec.constraints else None,
        )

    def _beliefs(self, problem: Problem, state: AutoState, observation: Observation) -> Beliefs:
        unit = problem.spec.scales[:, None]
        estimate = self.learner.predict(problem, state.learned, observation)
        counts = True if self.sees_means else jnp.append(True, ~is_never_spent(problem))[:, None]
        mean, deviation = estimate.mean * (counts / unit), estimate.uncertainty * (1 / unit)
        noise = deviation if estimate.noise is None else estimate.noise * (1 / unit)
        ranges = problem.spec.usual_ranges / unit
        top = problem.spec.ranges[0, 1] / unit[0, 0]
        counted = state.plays, state.awaited.rewards if state.awaited else state.plays
        return Beliefs(mean, deviation, noise, correlation(state.products), ranges, top, *counted)

    def _outlook(
        self, problem: Problem, state: AutoState, observation: Observation, beliefs: Beliefs
    ) -> tuple[Array, Array]:
        """Each arm's optimistic score r̃ − λ·c̃, and the costs c̃."""
        spec, scaling = problem.spec, problem.spec.scaling
        if state.awaited is not None:
            deviation = state.awaited.deviation_on_arrival(
                beliefs.deviation, beliefs.noise, state.plays
            )
            beliefs = replace(beliefs, deviation=deviation)
        is_apart = spec.shared_context or (scaling is not None and scaling.in_blocks)
        costs = untried_as_free(beliefs) if is_apart else beliefs.mean[1:]
        d = max(spec.n_features if scaling is None else len(scaling.centre), 1)
        d = min(d, MOST_FEATURES) if spec.constraints else d
        left, worth = _left_in_all(problem, observation), state.worth(problem)
        reward, costs = optimistic_point(beliefs, costs, worth, left, d)
        if state.refused is not None:
            costs = jnp.where(state.plays > 0, costs, jnp.maximum(costs, state.refused))
        scores = lagrangian(worth[0] * reward, costs, -worth[1:])
        if state.rechecks is not None:
            unit = state.constraints.gain_unit(spec) if state.constraints else 1.0
            scores += unit * state.rechecks.bonus(spec, one_period(problem).horizon)
        return scores, costs

    def _scores(
        self, problem: Problem, state: AutoState, observation: Observation, beliefs: Beliefs
    ) -> Array:
        """Optimistic scores less the reserve's penalty; −∞ if unavailable or too risky to try."""
        spec = problem.spec
        scores, needs = self._outlook(problem, state, observation, beliefs)
        remaining, rounds = _left(problem, observation)
        if (fallback := state.fallback) is not None:
            arm = cheapest(beliefs, unit_rate(problem), observation.available)
            spare = remaining - rounds * fallback[1:]
            if state.constraints is not None:
                fallback = fallback.at[0].set(total(state.constraints.worth(spec) * fallback))
            costs = jnp.where(beliefs.plays > 0, beliefs.mean[1:], needs)
            if (greatest := problem.greatest_cost) is not None:
                greatest = greatest / spec.scales[1:, None]
                costs = jnp.where(jnp.isfinite(greatest), greatest, costs)  # the worst case
                least = take(greatest.T, arm)
                spare -= margin_for_requests(least, observation.round, rounds, unit_rate(problem))
            scores -= reserve_penalty(costs, arm, state.charged(problem), fallback, spare)
        if problem.stop in ("strict", "paper") and problem.periods is None:
            # An overdraft ends the run, so an untried arm needs R to cover the greatest cost.
            is_unknown = (state.plays == 0) & (beliefs.deviation[1:] > 0)
            is_risky = is_unknown & has_good_arm(beliefs, remaining, rounds)
            needs = jnp.where(is_risky, beliefs.ranges[1:, 1:], needs)
        if state.awaited is not None:
            needs = jnp.where(state.awaited.awaits_all_costs(state.plays), beliefs.mean[1:], needs)
            remaining = jnp.maximum(remaining, 0.0)
        return affordable(scores, needs, remaining, observation.available)

    def decide(
        self, problem: Problem, state: AutoState, observation: Observation, draws: Draws
    ) -> Decision:
        beliefs, spec = self._beliefs(problem, state, observation), problem.spec
        if self.learner.knows_all_bids(problem):
            scores = bid_scores(spec, beliefs.mean, state.worth(problem), observation)
        else:
            scores = self._scores(problem, state, observation, beliefs)
        arm = best_by_rank(ties_to_null_arm(spec, scores, beliefs.mean[1:]), state.ranks)
        chosen = take(beliefs.mean.T, jnp.maximum(arm, 0)) * spec.scales
        return Decision(arm, chosen[0], chosen[1:], jnp.ones(()))

    def _moved(
        self,
        problem: Problem,
        state: AutoState,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
        beliefs: Beliefs,
    ) -> dict[str, Any]:
        """The fields that change after a played round: the prices and the running means."""
        unit = problem.spec.scales
        t, rate, moved = observation.round, unit_rate(problem), dict[str, Any]()
        t = t if self.memory is None else jnp.minimum(t, self.memory)
        remaining, rounds = _left(problem, observation)
        target = even = remaining / rounds
        if state.fallback is not None:
            arm = cheapest(beliefs, rate, observation.available)
            least = fallback_round(beliefs, arm, rounds)
            moved["fallback"] = running_mean(state.fallback, least, t)
        if state.usual is not None:
            worth = state.worth(problem)
            scores = lagrangian(worth[0] * beliefs.mean[0], beliefs.mean[1:], -worth[1:])
            best = jnp.maximum(best_by_rank(among(observation.available, scores), state.ranks), 0)
            moved["usual"] = usual = running_mean(state.usual, take(beliefs.mean.T, best), t)
            usual, prices = state.with_gain(problem, usual), state.uncapped(problem.spec)
            target = spending_target(prices * are_joint(problem), usual, remaining, even)
        if state.constraints is not None:
            is_guess = is_reward_guessed(problem.spec, state.awaited, decision.arm)
            round, means = (observation, decision, feedback), beliefs.mean * unit[:, None]
            lasting = jnp.where(target > jnp.maximum(even, 0.0), even / target, 1.0).min()
            moved["constraints"] = state.constraints.moved(
                problem, *round, t, is_guess, means, lasting
            )
        # A model of the market lags behind rivals that learn, so a bidder paces what it paid.
        cost = feedback.cost if self.learner.knows_all_bids(problem) else decision.cost_estimate
        excess = cost / unit[1:] - target
        squares = recent_squares(state.squares, excess, t)
        step = price_step(state.prices, rate, are_joint(problem))
        prices = adagrad_step(state.prices, step, excess, squares)
        return moved | {"prices": prices, "squares": squares, "pressure": pressure(even, rate)}

    def advance(
        self,
        problem: Problem,
        state: AutoState,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> tuple[AutoState, Any]:
        actions, played, memo = jnp.arange(len(state.plays)), feedback.played, None
        chosen, awaited, refused = (actions == decision.arm) & played, state.awaited, state.refused
        beliefs = self._beliefs(problem, state, observation)
        products = error_products(problem.spec, state.products, beliefs, decision, feedback)
        products = if_played(played, products, state.products)
        if refused is not None and (refusal := feedback.refusal) is not None:
            cost = (refusal.cost / problem.spec.scales[1:])[:, None]
            refused = jnp.where((actions == decision.arm) & refusal.occurred, cost, refused)
        if awaited is not None:
            asked = (chosen & (actions < problem.spec.n_arms)).astype(float)
            awaited = awaited.after_play(state.plays, asked, feedback.is_cost_observed)
            memo = asked.sum(), awaited.guesses
            if problem.greatest_cost is not None:
                # With separate budgets, a refused round still moves the other budgets' prices.
                played |= jnp.logical_not(are_joint(problem))
            # R is unreliable while it includes guessed costs, so the prices wait for those.
            played &= awaited.settled == awaited.guesses
        moved = self._moved(problem, state, observation, decision, feedback, beliefs)
        moved = if_played(played, moved, {name: vars(state)[name] for name in moved})
        rechecks = state.rechecks and state.rechecks.after_round(actions == decision.arm)
        parts = {"products": products, "refused": refused, "awaited": awaited, "rechecks": rechecks}
        return replace(state, plays=state.plays + chosen, **moved, **parts), memo

    def learn(self, problem: Problem, state: AutoState, sample: Sample) -> AutoState:
        if state.rechecks is not None and sample.has_costs:
            may_suspect = sample.round >= one_period(problem).horizon
            outcome = sample.arm, sample.values[1:], sample.weight > 0
            rechecks, changed = state.rechecks.after_outcome(*outcome, may_suspect)
            learned = self.learner.forget_costs(problem, state.learned, changed)
            state = replace(state, learned=learned, rechecks=rechecks)
        state = super().learn(problem, state, sample)
        is_own = jnp.arange(len(state.plays)) == sample.arm
        if state.awaited is None:
            return replace(state, plays=state.plays + sample.is_past * sample.weight * is_own)
        asked, guesses = (0.0, 0.0) if sample.is_past else sample.memo
        if sample.is_repeat is not None:
            asked *= ~sample.is_repeat
        # An expired choice is taken out of its arm's plays, and counts again if its cost arrives.
        plays = state.plays + sample.has_costs * (sample.weight - asked) * is_own
        awaited = state.awaited.after_outcome(sample, asked, guesses)
        return replace(state, plays=plays, awaited=awaited)

    def replan(self, problem: Problem, state: AutoState, budget: Budget) -> AutoState:
        return replace(state, squares=shrunk_squares(state.squares, budget.change))

    def replan_rounds(self, problem: Problem) -> tuple[int, ...]:
        return ()

    def prices(self, problem: Problem, state: AutoState) -> Array:
        spec = problem.spec
        prices = state.charged(problem) * (spec.objective_scale / spec.scales[1:])
        if state.constraints is None:
            return prices
        return jnp.append(prices, state.constraints.in_own_units(spec))


@factory
def auto(
    *, oracle: Oracle | None = None, cost_oracle: Oracle | None = None, memory: float | None = None
) -> Policy:
    """The recommended policy. It needs no settings, and is unaffected by units and the arms' order.

    It learns the noise, and explores an arm more while more plays of it are still possible. In an
    `Agent`, or with periods, it also detects a change in an arm's cost. It is the project's own,
    and has no proved bound. Without a null arm it may choose to run out early, so under
    `stop="never"` it can overspend.

    Args:
        oracle: Replaces the default, which is `oracles.bayes()`, or `oracles.kaplan_meier()` in an
            auction. The rule's constants were fitted for `bayes`.
        cost_oracle: A separate model of the costs.
        memory: For a changing world: an outcome this many rounds old counts 1/e as much as a new
            one. The oracles must define `forget`, as `bayes` and `ridge` do. An oracle that already
            has a memory keeps it.
    """
    given = [bayes() if oracle is None else oracle, cost_oracle]
    # `auto` adds its own optimism, so it needs the model's means without an optimistic prior.
    given = [without_default_prior(each) for each in given]
    given.append(kaplan_meier() if oracle is None and cost_oracle is None else None)
    if memory is not None:
        given = [each and forgetting(each, memory) for each in given]
    learner = replace(checked_learner(*given[:2]), in_auctions=given[2])
    return Auto(learner, checks.optional_number("memory", memory))
