"""Solve the estimated program again as the run goes, and follow its solution."""

from __future__ import annotations

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax import _checks
from cbwk_jax._arrays import first_largest, take
from cbwk_jax.benchmarks.allocations import priced_plans
from cbwk_jax.draws import Draws
from cbwk_jax.policies._compose import lagrangian, optimistic
from cbwk_jax.policies._learner import Learner, checked_learner, refit_if_due
from cbwk_jax.policies._selection import affordable, sample
from cbwk_jax.types import (
    Decision,
    Feedback,
    Observation,
    Oracle,
    Policy,
    Problem,
    State,
    component,
    static,
)


def solving_rounds(horizon: int, every: int | None) -> tuple[int, ...]:
    """Evenly, or else whenever the rounds played or the rounds left have changed by a quarter."""
    if every is not None:
        return tuple(range(every, horizon, every))
    rounds = [1]
    while rounds[-1] < horizon:
        rounds.append(rounds[-1] + max(min(rounds[-1], horizon - rounds[-1]) // 4, 1))
    return tuple(rounds[:-1])


@component
class Plan:
    """`rules` are from `priced_plans`. `features` and `means` are those of the last contexts."""

    learned: list[State]
    features: Array
    means: Array | None
    remaining: Array
    rules: Array


@component
class Resolving(Policy):
    learner: Learner
    every: int | None = static()
    window: int = static()
    bid_prices: bool = static()

    @property
    def sees_means(self) -> bool:
        return self.learner.sees_means

    def check(self, problem: Problem) -> None:
        self.learner.check(problem)

    def init(self, problem: Problem, draws: Draws) -> Plan:
        spec, k = problem.spec, problem.spec.n_resources
        return Plan(
            self.learner.init(problem, draws),
            jnp.zeros((self.window, spec.n_arms, spec.n_features)),
            jnp.zeros((self.window, 1 + k, spec.n_arms)) if self.sees_means else None,
            problem.budgets,
            jnp.zeros((k + 2, 1 + k)).at[0, 0].set(1.0),
        )

    def decide(
        self, problem: Problem, state: Plan, observation: Observation, draws: Draws
    ) -> Decision:
        estimate = self.learner.predict(problem, state.learned, observation)
        reward, cost = optimistic(estimate)

        def best_at(prices: Array) -> Array:
            scores = lagrangian(reward, cost, prices)
            return first_largest(affordable(scores, cost, observation.remaining))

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

    def update(
        self,
        problem: Problem,
        state: Plan,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> Plan:
        features, means = jax.tree.map(
            lambda rows, new: lax.dynamic_update_index_in_dim(
                rows, new.astype(rows.dtype), observation.round % self.window, 0
            ),
            (state.features, state.means),
            (observation.features, observation.means if self.sees_means else None),
        )
        learned = self.learner.update(problem, state.learned, observation, decision.arm, feedback)
        return Plan(learned, features, means, observation.remaining - feedback.cost, state.rules)

    def prices(self, problem: Problem, state: Plan) -> Array:
        return state.rules[-1, 1:]

    def refit_rounds(self, problem: Problem) -> tuple[int, ...]:
        own = solving_rounds(problem.horizon, self.every)
        return tuple(sorted({*own, *self.learner.refit_rounds(problem.horizon)}))

    def _solved(self, problem: Problem, state: Plan, rounds: Array) -> Array:
        def outlook(context: tuple[Array, Array | None]) -> Array:
            seen = Observation(context[0], rounds, state.remaining, context[1])
            reward, cost = optimistic(self.learner.predict(problem, state.learned, seen))
            return jnp.vstack([reward, cost])

        means = lax.map(outlook, (state.features, state.means)).transpose(2, 1, 0)
        is_seen = jnp.arange(self.window) < rounds
        rate = jnp.maximum(state.remaining / (problem.horizon - rounds), 1e-6 * problem.rate)
        return priced_plans(jnp.where(is_seen, means, 0.0), is_seen.astype(float), rate)

    def refit(self, problem: Problem, state: Plan, rounds: Array) -> Plan:
        schedule = self.refit_rounds(problem)
        state = replace(state, learned=self.learner.refit(problem, state.learned, rounds, schedule))
        own = solving_rounds(problem.horizon, self.every)
        rules = refit_if_due(
            lambda _: self._solved(problem, state, rounds), state.rules, rounds, own, schedule
        )
        return replace(state, rules=rules)


def resolving(
    oracle: Oracle,
    *,
    every: int | None = None,
    window: int = 128,
    bid_prices: bool = False,
    cost_oracle: Oracle | None = None,
) -> Policy:
    """Solve the fluid program on r̂ and č with what is left, and play as its solution does.

    The solution is a mix of K + 1 price vectors. Each round draws one, and plays the best
    affordable arm at those prices. Until it first solves, everything is free.

    Args:
        oracle: As in `aupd`.
        every: Rounds between solves. By default, a quarter of those played or of those left.
        window: How many of the last contexts stand for all.
        bid_prices: Play the best arm at the program's duals instead. That cannot mix tied arms.
        cost_oracle: As in `aupd`.
    """
    return Resolving(
        checked_learner(oracle, cost_oracle),
        None if every is None else _checks.count("every", every),
        _checks.count("window", window),
        bool(bid_prices),
    )
