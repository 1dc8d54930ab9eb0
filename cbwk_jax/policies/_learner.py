"""One oracle for reward and costs together, or one for each."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax._stepwise import News, Played, Separable
from cbwk_jax.core import checks
from cbwk_jax.core.arrays import take
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._per_arm import per_arm
from cbwk_jax.types import Estimate, Observation, Oracle, Problem, Sample, State, Task, component

_ROWS = {"reward": slice(0, 1), "cost": slice(1, None)}


def refit_if_due(refit: Any, state: State, rounds: Array, own: Any, shared: Any) -> State:
    """Run one part's refit on its `own` schedule, when called on the `shared` one."""
    if not own:
        return state
    if set(own) == set(shared):
        return refit(state)
    return lax.cond(jnp.isin(rounds, jnp.asarray(own)), refit, lambda state: state, state)


@component
class Example:
    """A `Sample` that waits for its values."""

    features: Array
    arm: Array
    weight: Array

    @staticmethod
    def of(problem: Problem, observation: Observation, arm: Array, played: Played) -> Example:
        spec = problem.spec
        weight = jnp.asarray(arm < spec.n_arms if spec.null_arm else 1.0, float)
        weight = weight if played is True else weight * played
        arm = jnp.clip(arm, 0, spec.n_arms - 1)
        return Example(take(observation.features, arm), arm, weight)


@component
class Learner:
    """Gives a policy estimates for every action, the null arm's being exactly 0."""

    oracle: Oracle
    cost_oracle: Oracle | None

    @property
    def sees_means(self) -> bool:
        return any(oracle.sees_means for oracle, _ in self._parts())

    def _parts(self) -> list[tuple[Oracle, slice]]:
        if self.cost_oracle is None:
            return [(self.oracle, slice(None))]
        return [(self.oracle, _ROWS["reward"]), (self.cost_oracle, _ROWS["cost"])]

    def _apart(self, problem: Problem) -> Learner:
        """One oracle becomes two where it would otherwise sit on a cost until its reward came."""
        spec, oracle = problem.spec, self.oracle
        is_whole = self.cost_oracle is None and spec.delays and spec.delays.differ
        if is_whole and isinstance(oracle, Separable):
            return Learner(*(oracle.for_targets(x, len(spec.ranges)) for x in _ROWS.values()))
        return self

    def hears_apart(self, problem: Problem) -> bool:
        delays = problem.spec.delays
        return bool(delays and delays.differ) and self._apart(problem).cost_oracle is not None

    def _tasks(self, problem: Problem) -> list[tuple[Oracle, slice, Task]]:
        spec = problem.spec
        task = Task(spec.ranges, spec.n_arms, spec.n_features, problem.horizon)
        task = replace(task, shared_context=spec.shared_context, scaling=spec.scaling)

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
        padding = ((0, 0), (0, int(problem.spec.null_arm)))
        return jax.tree.map(lambda *rows: jnp.pad(jnp.concatenate(rows), padding), *parts)

    def learn(
        self, problem: Problem, states: list[State], example: Example, news: News
    ) -> list[State]:
        values = jnp.concatenate([news.feedback.reward[None], news.feedback.cost])
        weight = example.weight * news.played if problem.standing else example.weight
        sample = Sample(example.features, example.arm, values, weight, news.round)
        return self.recall(problem, states, sample, news.part)

    def recall(
        self, problem: Problem, states: list[State], sample: Sample, part: str = "both"
    ) -> list[State]:
        def taught(oracle: Oracle, rows: slice, task: Task, state: State) -> State:
            if part != "both" and rows != _ROWS[part]:
                return state
            return oracle.update(task, state, replace(sample, values=sample.values[rows]))

        return [taught(*x, state) for x, state in zip(self._tasks(problem), states, strict=True)]

    def refit_rounds(self, horizon: int) -> set[int]:
        return {t for oracle, _ in self._parts() for t in oracle.refit_rounds(horizon)}

    def refit(
        self, problem: Problem, states: list[State], rounds: Array, schedule: tuple[int, ...]
    ) -> list[State]:
        return [
            refit_if_due(
                lambda state, oracle=oracle, task=task: oracle.refit(task, state, rounds),
                state,
                rounds,
                oracle.refit_rounds(problem.horizon),
                schedule,
            )
            for (oracle, _, task), state in zip(self._tasks(problem), states, strict=True)
        ]


def checked_learner(oracle: Any, cost_oracle: Any) -> Learner:
    checks.kind("oracle", oracle, Oracle, "oracles.ridge()")
    if cost_oracle is not None:
        checks.kind("cost_oracle", cost_oracle, Oracle, "oracles.ridge()")
    return Learner(oracle, cost_oracle)
