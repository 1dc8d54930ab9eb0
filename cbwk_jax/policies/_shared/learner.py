"""How a policy runs its oracles: one for reward and costs together, or one for each.

Where all arms share their features, each arm also gets its own copy of an oracle.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import cast_like, if_due, n_bytes, take
from cbwk_jax.core.component import derived, forwarded
from cbwk_jax.core.draws import Draws
from cbwk_jax.types import (
    Estimate,
    Observation,
    Oracle,
    OracleWrapper,
    Policy,
    Problem,
    Sample,
    State,
    Task,
    component,
)

_ROWS = {"reward": slice(0, 1), "costs": slice(1, None)}
_CACHED_BYTES = 2**19


@component
class Copied(OracleWrapper):
    """Gives each arm a copy of the oracle. Of a copy's predictions, only its own arm's is used."""

    def own(self, task: Task) -> Task:
        return replace(task, shared_context=False)

    def predict_arm(
        self, task: Task, state: State, observation: Observation, arm: Array
    ) -> Estimate:
        estimate = self.oracle.predict(task, state, observation)
        culprit = f"the estimates of {type(self.oracle).__name__}.predict"
        checks.shapes(culprit, estimate, (task.n_targets, task.n_arms))
        return jax.tree.map(lambda x: jnp.asarray(x)[:, arm], estimate)

    def update_arm(self, task: Task, state: State, sample: Sample) -> State:
        return self.oracle.update(self.own(task), state, sample)

    def check(self, task: Task) -> None:
        self.oracle.check(self.own(task))

    def init(self, task: Task, draws: Draws) -> State:
        state = self.oracle.init(self.own(task), draws)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (task.n_arms, *jnp.shape(x))), state)

    def predict(self, task: Task, state: State, observation: Observation) -> Estimate:
        return jax.vmap(
            lambda state, arm: self.predict_arm(self.own(task), state, observation, arm), out_axes=1
        )(state, jnp.arange(task.n_arms))

    def updates_all(self, task: Task, state: State) -> bool:
        return self.forgets

    def update(self, task: Task, state: State, sample: Sample) -> State:
        if self.updates_all(task, state):
            weights = sample.weight * (jnp.arange(task.n_arms) == sample.arm)
            return jax.vmap(
                lambda state, weight: self.update_arm(task, state, replace(sample, weight=weight))
            )(state, weights)
        new = self.update_arm(task, jax.tree.map(lambda x: take(x, sample.arm), state), sample)
        write = partial(lax.dynamic_update_index_in_dim, index=sample.arm, axis=0)
        return jax.tree.map(write, state, cast_like(new, state))

    def forget_arms(self, task: Task, state: State, arms: Array) -> State:
        own = self.own(task)
        return jax.vmap(
            lambda state, arm: self.oracle.forget_arms(own, state, jnp.full(own.n_arms, arm))
        )(state, arms)

    def refit(self, task: Task, state: State, rounds: Array) -> State:
        return lax.map(lambda state: self.oracle.refit(self.own(task), state, rounds), state)


@component
class Split(Copied):
    """Each copy sees a task with one arm, so time grows linearly in the number of arms."""

    def own(self, task: Task) -> Task:
        return replace(task, n_arms=1, shared_context=False)

    def predict_arm(
        self, task: Task, state: State, observation: Observation, arm: Array
    ) -> Estimate:
        means = None if observation.means is None else observation.means[:, arm, None]
        seen = replace(observation, features=observation.features[:1], means=means)
        return super().predict_arm(task, state, seen, 0)  # type: ignore[arg-type]

    def update_arm(self, task: Task, state: State, sample: Sample) -> State:
        return super().update_arm(task, state, replace(sample, arm=jnp.int32(0)))

    def updates_all(self, task: Task, state: State) -> bool:
        """Updating all copies costs less than extracting one if they are small or keep history."""
        is_small = n_bytes(state) <= _CACHED_BYTES
        return self.forgets or is_small or bool(self.refit_rounds(task.horizon))


def per_arm(oracle: Oracle, task: Task) -> Oracle:
    """The oracle, wrapped as its `with_shared_context` asks if the task has a shared context."""
    if not task.shared_context:
        return oracle
    ways = {"copied": Copied(oracle), "split": Split(oracle), "whole": oracle}
    return ways[checks.choice("with_shared_context", oracle.with_shared_context, list(ways))]


@component
class Learner:
    """Gives a policy estimates for every action. Those of the null arm are exactly 0.

    In an auction, the oracle `in_auctions` replaces the others if it is given.
    """

    oracle: Oracle
    cost_oracle: Oracle | None
    in_auctions: Oracle | None = derived()

    @property
    def sees_means(self) -> bool:
        return any(oracle.sees_means for oracle, _ in self._parts())

    def _parts(self) -> list[tuple[Oracle, slice]]:
        if self.cost_oracle is None:
            return [(self.oracle, slice(None))]
        return [(self.oracle, _ROWS["reward"]), (self.cost_oracle, _ROWS["costs"])]

    def _apart(self, problem: Problem) -> Learner:
        """The oracles to run. If delays differ, one becomes two, so that costs need not wait."""
        spec, oracle = problem.spec, self.oracle
        if spec.auction and self.in_auctions:
            return Learner(self.in_auctions, None)
        is_whole = self.cost_oracle is None and spec.delays and spec.delays.differ
        if is_whole and oracle.learns_apart:
            return Learner(*(oracle.for_targets(x, len(spec.ranges)) for x in _ROWS.values()))
        return self

    def learns_apart(self, problem: Problem) -> bool:
        delays = problem.spec.delays
        return bool(delays and delays.differ) and self._apart(problem).cost_oracle is not None

    def knows_all_bids(self, problem: Problem) -> bool:
        """Whether the world is an auction, and the oracles can estimate bids that are untried."""
        oracles = (oracle for oracle, _ in self._apart(problem)._parts())
        return bool(problem.spec.auction) and all(x.learns_across_arms for x in oracles)

    def _tasks(self, problem: Problem) -> list[tuple[Oracle, slice, Task]]:
        spec = problem.spec
        task = Task(spec.ranges, spec.n_arms, spec.n_features, problem.horizon)
        task = replace(task, shared_context=spec.shared_context, scaling=spec.scaling)
        task = replace(task, auction=spec.auction)

        def of(rows: slice) -> Task:
            bulk = None if spec.bulk is None else spec.bulk[rows]
            return replace(task, ranges=spec.ranges[rows], bulk=bulk, has_reward=not rows.start)

        parts = self._apart(problem)._parts()
        return [(per_arm(oracle, task), rows, of(rows)) for oracle, rows in parts]

    def check(self, problem: Problem) -> None:
        spec = problem.spec
        if spec.scaling and (width := spec.scaling.width(spec.n_arms)) != spec.n_features:
            raise ValueError(
                f"the spec has {spec.n_features} features and a scaling for {width}; "
                "one that changes another's features should set scaling=None"
            )
        for oracle, _, task in self._tasks(replace(problem, spec=replace(spec, delays=None))):
            oracle.check(task)

    def init(self, problem: Problem, draws: Draws) -> list[State]:
        return [oracle.init(task, draws) for oracle, _, task in self._tasks(problem)]

    def predict(self, problem: Problem, states: list[State], observation: Observation) -> Estimate:
        parts = []
        for (oracle, rows, task), state in zip(self._tasks(problem), states, strict=True):
            truth = observation.means
            means = truth[rows] if oracle.sees_means and truth is not None else None
            parts.append(oracle.predict(task, state, replace(observation, means=means)))
            culprit = f"the estimates of {type(oracle).__name__}.predict"
            checks.shapes(culprit, parts[-1], (task.n_targets, task.n_arms))
        if len({part.noise is None for part in parts}) > 1:
            parts = [replace(part, noise=None) for part in parts]
        if len({part.deviation is None for part in parts}) > 1:
            parts = [replace(part, deviation=part.uncertainty) for part in parts]
        estimate = jax.tree.map(lambda *rows: jnp.concatenate(rows), *parts)
        if (greatest := problem.greatest_cost) is not None:
            estimate = estimate.at_most(jnp.vstack([jnp.full_like(greatest[0], jnp.inf), greatest]))
        padding = ((0, 0), (0, int(problem.spec.null_arm)))
        return jax.tree.map(lambda rows: jnp.pad(rows, padding), estimate)

    def learn(self, problem: Problem, states: list[State], sample: Sample) -> list[State]:
        def updated(oracle: Oracle, rows: slice, task: Task, state: State) -> State:
            if sample.targets != "all" and rows != _ROWS[sample.targets]:
                return state
            values = sample.values[rows]
            own = Sample(sample.features, sample.arm, values, sample.weight, sample.round)
            return oracle.update(task, state, replace(own, revealed=sample.revealed))

        return [updated(*x, state) for x, state in zip(self._tasks(problem), states, strict=True)]

    def forget_costs(self, problem: Problem, states: list[State], actions: Array) -> list[State]:
        oracle, _, task = self._tasks(problem)[-1]
        return [*states[:-1], oracle.forget_arms(task, states[-1], actions[: task.n_arms])]

    def refit_rounds(self, horizon: int) -> set[int]:
        return {t for oracle, _ in self._parts() for t in oracle.refit_rounds(horizon)}

    def refit(self, problem: Problem, states: list[State], rounds: Array) -> list[State]:
        def refitted(oracle: Oracle, _: slice, task: Task, state: State) -> State:
            own, shared = oracle.refit_rounds(problem.horizon), self.refit_rounds(problem.horizon)
            return if_due(lambda x: oracle.refit(task, x, rounds), state, rounds, own, shared)

        return [refitted(*x, state) for x, state in zip(self._tasks(problem), states, strict=True)]


@component
class Learning(Policy):
    """A policy over oracles, whose states it keeps under `learned`."""

    learner: Learner

    sees_means = property(attrgetter("learner.sees_means"))
    check = forwarded("learner", Policy.check)
    learns_apart = forwarded("learner", Policy.learns_apart)

    def advance(
        self, problem: Problem, state: State, *round: Any, **named: Any
    ) -> tuple[State, Any]:
        return state, None

    def learn(self, problem: Problem, state: State, sample: Sample) -> State:
        return replace(state, learned=self.learner.learn(problem, state.learned, sample))

    def refit_rounds(self, problem: Problem) -> tuple[int, ...]:
        return tuple(sorted(self.learner.refit_rounds(problem.horizon)))

    def refit(self, problem: Problem, state: State, rounds: Array) -> State:
        return replace(state, learned=self.learner.refit(problem, state.learned, rounds))


def checked_learner(oracle: Any, cost_oracle: Any) -> Learner:
    checks.kind("oracle", oracle, Oracle, "oracles.ridge()")
    if cost_oracle is not None:
        checks.kind("cost_oracle", cost_oracle, Oracle, "oracles.ridge()")
    return Learner(oracle, cost_oracle)
