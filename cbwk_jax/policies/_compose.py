"""`compose`, and the wrappers that show a user's rules each value divided by its scale."""

from __future__ import annotations

from dataclasses import replace

import jax
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.policies._in_unit_ranges import (
    decision_times,
    scaled_budget,
    scaled_feedback,
    scaled_observation,
    scaled_problem,
)
from cbwk_jax.policies._pacing import Pacing
from cbwk_jax.policies._selection import ArmAndProbability, Selection
from cbwk_jax.policies._shared.composed import composed
from cbwk_jax.types import (
    Budget,
    Decision,
    Estimate,
    Feedback,
    Observation,
    Oracle,
    Policy,
    Problem,
    QueueLaw,
    State,
    component,
)


def _scaled_estimate(estimate: Estimate, unit: Array) -> Estimate:
    return jax.tree.map(lambda values: values / unit[:, None], estimate)


@component
class ScaledPacing(Pacing):
    """Runs `rule` on scaled values, and converts its results back. The oracles are unaffected."""

    rule: Pacing

    @property
    def takes_constraints(self) -> bool:  # type: ignore[override]
        return self.rule.takes_constraints

    def check(self, problem: Problem) -> None:
        self.rule.check(problem)

    def init(self, problem: Problem) -> State:
        return self.rule.init(scaled_problem(problem))

    def prices(self, problem: Problem, state: State) -> Array:
        unit = problem.spec.scales
        return self.rule.prices(scaled_problem(problem), state) * unit[0] / unit[1:]

    def update(
        self,
        problem: Problem,
        state: State,
        observation: Observation,
        decision: Decision,
        feedback: Feedback,
    ) -> State:
        unit = problem.spec.scales
        seen, chosen = scaled_observation(observation, unit), decision_times(decision, 1 / unit)
        known = scaled_feedback(feedback, unit)
        return self.rule.update(scaled_problem(problem), state, seen, chosen, known)

    def outlook(
        self, problem: Problem, state: State, observation: Observation, estimate: Estimate
    ) -> tuple[Array, Array]:
        unit = problem.spec.scales
        seen, believed = scaled_observation(observation, unit), _scaled_estimate(estimate, unit)
        reward, costs = self.rule.outlook(scaled_problem(problem), state, seen, believed)
        return reward * unit[0], costs * unit[1:, None]

    def replan(self, problem: Problem, state: State, budget: Budget) -> State:
        return self.rule.replan(scaled_problem(problem), state, scaled_budget(budget, problem))

    @property
    def replans_each_period(self) -> bool:
        return self.rule.replans_each_period

    def recorded(self, problem: Problem, state: State) -> dict[str, Array]:
        return self.rule.recorded(scaled_problem(problem), state)

    def queue(self, problem: Problem, state: State) -> Array:
        if type(self.rule).queue is Pacing.queue:
            return self.prices(problem, state)
        return self.rule.queue(scaled_problem(problem), state) * problem.spec.scales[1:]

    def queue_law(self, problem: Problem) -> QueueLaw | None:
        if (law := self.rule.queue_law(scaled_problem(problem))) is None:
            return None
        unit = problem.spec.scales
        is_prices = type(self.rule).queue is Pacing.queue
        gain = law.gain * unit[0] / unit[1:] ** 2 if is_prices else law.gain
        return QueueLaw(gain, law.target * unit[1:], law.start)


@component
class ScaledSelection(Selection):
    """Runs `rule` on scaled scores and estimates."""

    rule: Selection

    def choose(
        self,
        problem: Problem,
        observation: Observation,
        scores: Array,
        estimate: Estimate,
        draws: Draws,
    ) -> ArmAndProbability:
        unit = problem.spec.scales
        seen, believed = scaled_observation(observation, unit), _scaled_estimate(estimate, unit)
        scores /= problem.spec.objective_scale
        return self.rule.choose(scaled_problem(problem), seen, scores, believed, draws)


@factory
def compose(
    oracle: Oracle,
    pacing: Pacing,
    *,
    selection: Selection | None = None,
    cost_oracle: Oracle | None = None,
    warmup: int | None = None,
    sample: float | None = None,
    units: str = "raw",
) -> Policy:
    """Build a policy from parts: each round it scores arms by reward − prices · cost.

    Args:
        oracle: Models reward, and costs too unless `cost_oracle` is given.
        pacing: Sets the prices.
        selection: Turns scores into an arm. By default the best score wins, and a tie goes to the
            first arm. An arm that would spend loses a tie with the null arm.
        cost_oracle: Models costs.
        warmup: Play this many rounds uniformly first, with the prices frozen.
        sample: Score a draw from the oracle's posterior in place of its means and bounds, with the
            standard deviation multiplied by this. A `Selection` can also call `estimate.sample`.
        units: With `"raw"` your `pacing` and `selection` see values as they are. With `"ranges"`
            they see each divided by its scale, like the built-in rules, which suits a rule written
            for values from 0 to 1. Prices and a queue of costs are still reported in your units.
    """
    policy = composed(
        oracle, pacing, selection=selection, cost_oracle=cost_oracle, warmup=warmup, sample=sample
    )
    if not checks.is_scaled(units):
        return policy
    chooser = policy.selection if selection is None else ScaledSelection(selection)
    return replace(policy, pacing=ScaledPacing(pacing), selection=chooser)
