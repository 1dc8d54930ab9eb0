"""The `resolving` factory, and its default form, which plans on the most recent contexts."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import cast_like, first_largest, if_played, take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.lp.allocations import constrained_plans, priced_plans
from cbwk_jax.policies._auto.prices import running_mean
from cbwk_jax.policies._pacing import optimistic
from cbwk_jax.policies._resolving.on_forecast import Forecasting
from cbwk_jax.policies._resolving.planner import Planner, even_rate, playable
from cbwk_jax.policies._selection import sample
from cbwk_jax.policies._shared.composed import lagrangian, one_period
from cbwk_jax.policies._shared.learner import checked_learner
from cbwk_jax.policies._shared.refusals import Refusals
from cbwk_jax.policies._shared.soft_constraints import gain_and_uses, row_scales
from cbwk_jax.types import (
    Budget,
    Decision,
    EarlyFeedback,
    Environment,
    Observation,
    Oracle,
    Policy,
    Problem,
    State,
    component,
    static,
)

_MARGIN = 0.1  # times √T and a constraint's scale: how far inside its bound a plan aims


@component
class ResolvingState:
    """`rules` are from `priced_plans`. The next three fields hold the last `window` contexts.

    `optimism` `[C]` is the running mean of how far the constraints' rows exceeded their estimates.
    """

    learned: list[State]
    rules: Array
    features: Array
    means: Array | None
    available: Array | None
    optimism: Array | None = None
    refusals: Refusals | None = None


@component
class Resolving(Planner):
    window: int = static()

    takes_constraints = True

    def init(self, problem: Problem, draws: Draws) -> ResolvingState:
        spec, k = problem.spec, problem.spec.n_resources
        return ResolvingState(
            self.learner.init(problem, draws),
            jnp.zeros((spec.n_prices + 2, 1 + spec.n_prices)).at[0, 0].set(1.0),
            jnp.zeros((self.window, spec.n_arms, spec.n_features)),
            jnp.zeros((self.window, 1 + k, spec.n_arms)) if self.sees_means else None,
            jnp.zeros((self.window, spec.n_actions), bool) if spec.restricts_arms else None,
            jnp.zeros(spec.constraints.count) if spec.constraints else None,
            Refusals.start(problem),
        )

    def decide(
        self, problem: Problem, state: ResolvingState, observation: Observation, draws: Draws
    ) -> Decision:
        estimate = self.learner.predict(problem, state.learned, observation)
        reward, cost = optimistic(estimate)

        def best_at(prices: Array) -> Array:
            scores = lagrangian(*gain_and_uses(problem.spec, reward, cost), prices)
            return first_largest(playable(problem, state, observation, scores, estimate))

        if self.bid_prices:
            arm, probability = best_at(state.rules[-1, 1:]), jnp.ones(())
        else:
            shares, arms = state.rules[:, 0], jax.vmap(best_at)(state.rules[:, 1:])
            # The program leaves the rest of the rounds unplayed: on the null arm, or at the end.
            rest = jnp.where(shares.sum() > 0, 0.0, 1.0)
            if problem.spec.null_arm:
                rest, arms = jnp.maximum(1 - shares.sum(), 0.0), arms.at[-1].set(len(reward) - 1)
            shares = shares.at[-1].set(rest)
            arm = take(arms, jnp.maximum(sample(shares, draws)[0], 0))
            probability = (shares * (arms == arm)).sum() / shares.sum()
        index = jnp.maximum(arm, 0)
        return Decision(arm, take(reward, index), take(cost.T, index), probability)

    def advance(
        self,
        problem: Problem,
        state: ResolvingState,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> tuple[ResolvingState, None]:
        means = observation.means if self.sees_means else None
        overtime = 0 if problem.overtime is None else problem.overtime
        slot = (observation.round + overtime) % self.window
        rows = state.features, state.means, state.available
        row = cast_like((observation.features, means, observation.available), rows)
        write = partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        features, means, available = jax.tree.map(write, rows, row)
        if (constraints := problem.spec.constraints) and state.optimism is not None:
            errors = jnp.append(feedback.reward, feedback.cost)
            errors -= jnp.append(decision.reward_estimate, decision.cost_estimate)
            after = running_mean(state.optimism, constraints.uses(errors), observation.round)
            state = replace(state, optimism=if_played(feedback.played, after, state.optimism))
        state = replace(state, features=features, means=means, available=available)
        return super().advance(problem, state, observation, decision, feedback)

    def prices(self, problem: Problem, state: ResolvingState) -> Array:
        return state.rules[-1, 1:]

    def replan(self, problem: Problem, state: ResolvingState, budget: Budget) -> ResolvingState:
        rate = even_rate(problem, budget)
        latest = state.features, state.means, state.available
        means = self.outlooks(problem, state.learned, budget, *latest)
        is_seen = jnp.arange(self.window) < budget.round
        contexts = jnp.where(is_seen, means, 0.0), is_seen.astype(float)
        if budget.slack is None or state.optimism is None:
            return replace(state, rules=priced_plans(*contexts, rate))
        rounds = problem.rounds_left(budget.round)
        margin = _MARGIN * row_scales(problem.spec) * one_period(problem).horizon ** 0.5
        slack = (budget.slack - margin) / rounds - state.optimism
        return replace(state, rules=constrained_plans(problem.spec, *contexts, rate, slack))


@factory
def resolving(
    oracle: Oracle,
    *,
    every: int | None = None,
    window: int = 128,
    bid_prices: bool = False,
    cost_oracle: Oracle | None = None,
    forecast: Environment | None = None,
) -> Policy:
    """Repeatedly solve the fluid program on r̂, č and the remaining budget, and play its solution.

    The solution is a mix of K + 1 price vectors. Each round draws one, and plays the best
    affordable arm at those prices. Before the first solve, all prices are 0. The program tightens
    each constraint by a small margin, and by how optimistic the estimates have been.

    Args:
        every: Rounds between solves. By default, a quarter of those played or of those left,
            and with a forecast at most a fiftieth of the horizon. Each period also starts with one.
        window: How many recent contexts are taken as the distribution of contexts.
        bid_prices: Play the best arm at the program's duals instead. That cannot mix tied arms.
        forecast: An environment with the same rows as the run's, usually the same one. From round
            0, the program is then solved on its expected demand for the rest of the period, and the
            policy sees each context's row. Only `oracles.exact()` is shown the forecast's means.
    """
    learner, window = checked_learner(oracle, cost_oracle), checks.count("window", window)
    every = None if every is None else checks.count("every", every)
    if forecast is None:
        return Resolving(learner, every, bool(bid_prices), window)
    checks.kind("forecast", forecast, Environment, "envs.table(...)")
    return Forecasting(learner, every, bool(bid_prices), forecast)
