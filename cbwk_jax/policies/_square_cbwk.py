"""SquareCBwK (Han et al. 2023): inverse gap weighting, and a first stage that estimates Z.

The prices come from Hedge, in `_shared/hedge.py`. A is the number of actions.
"""

from __future__ import annotations

import math
from dataclasses import replace
from operator import attrgetter

import jax.numpy as jnp
from jax import Array, lax

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import first_largest, if_due, select
from cbwk_jax.core.component import derived, forwarded
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.lp.solver import fluid_rate, with_stand_ins
from cbwk_jax.policies._selection import ArmAndProbability, Selection, among, sample
from cbwk_jax.policies._shared.composed import Composed, composed
from cbwk_jax.policies._shared.hedge import checked_hedge
from cbwk_jax.policies._shared.scales import units
from cbwk_jax.types import (
    Decision,
    EarlyFeedback,
    Estimate,
    Observation,
    Oracle,
    Policy,
    Problem,
    Sample,
    Spec,
    State,
    component,
    static,
)


def scaled_gaps(scores: Array, gamma: Array | float, available: Array | None) -> Array:
    """γ (best score − score), which is ∞ for an unavailable arm even if γ is 0."""
    gaps = gamma * (scores.max() - scores)
    return gaps if available is None else jnp.where(available, gaps, jnp.inf)


def inverse_gap_weights(scores: Array, gamma: Array | float, available: Array | None) -> Array:
    """p = 1/(A + γ·gap) for each arm but the best, which gets the remaining probability."""
    is_best = jnp.arange(len(scores)) == first_largest(scores)
    n = len(scores) if available is None else available.sum()
    others = jnp.where(is_best, 0.0, 1 / (n + scaled_gaps(scores, gamma, available)))
    return jnp.where(is_best, 1 - others.sum(), others)


def regression_error(spec: Spec, rounds: int) -> float:
    """U = d ln T, the order of a linear model's summed squared errors."""
    return max(spec.n_features, 1) * max(math.log(rounds), 1)


def default_gamma(problem: Problem) -> float:
    """γ = 2√(AT/U), as in the SquareCBwK authors' code."""
    spec, horizon = problem.spec, problem.horizon
    return 2 * math.sqrt(spec.n_actions * horizon / regression_error(spec, horizon))


def square_cbwk_gamma(spec: Spec, horizon: int, z: Array) -> Array:
    """γ = √(AT/(U + z²KU + 4 ln 2T)) (Theorem A.1; Theorem 3.1 has z = T/B + 1)."""
    errors = regression_error(spec, horizon) * (1 + z**2 * spec.n_resources)
    return jnp.sqrt(spec.n_actions * horizon / (errors + 4 * math.log(2 * horizon)))


@component
class InverseGap(Selection):
    gamma: Array | None
    is_scaled: bool = static(default=False)
    as_published: bool = derived(False, is_static=True)

    weights = staticmethod(inverse_gap_weights)

    def published_gamma(self, problem: Problem, share: Array) -> Array:
        return square_cbwk_gamma(problem.spec, problem.horizon, 1 / share + 1)

    def _gamma(self, problem: Problem) -> Array:
        if self.gamma is not None:
            return self.gamma
        reward_unit, cost_units = units(problem, self.is_scaled)
        if not self.as_published:
            return default_gamma(problem) / reward_unit
        return self.published_gamma(problem, (problem.rate / cost_units).min()) / reward_unit

    def choose(
        self,
        problem: Problem,
        observation: Observation,
        scores: Array,
        estimate: Estimate,
        draws: Draws,
    ) -> ArmAndProbability:
        gamma, available = self._gamma(problem), observation.available
        return sample(self.weights(scores, gamma, available), draws, available)


def default_error(problem: Problem, pulls: int) -> float:
    """M = √(ln T/T₀), the estimation error that the first stage allows for by default."""
    return math.sqrt(math.log(problem.horizon) / pulls)


def published_error(problem: Problem, pulls: int) -> float:
    """M = √(A(E + K²E) + 4 ln(TK)/T₀), where E = U ln T/T₀ is a fit's error (eq. 6)."""
    spec, horizon, k = problem.spec, problem.horizon, problem.spec.n_resources
    fits = spec.n_actions * (1 + k**2) * regression_error(spec, pulls) * math.log(horizon)
    return math.sqrt((fits + 4 * math.log(horizon * k)) / pulls)


def estimated_z(problem: Problem, means: Array, error: Array | float, unit: Array) -> Array:
    """Z = (T/B)(ν̂ + M), where ν̂ solves the estimated program with budget b + 2M.

    Each cost is counted in its `unit`.
    """
    errors, n = error * problem.spec.scales, len(means)
    value = fluid_rate(
        means.transpose(2, 1, 0), jnp.full(n, 1 / n), problem.rate + 2 * errors[1:], True
    )
    return (value + errors[0]) / (problem.rate / unit).min()


@component
class Staged:
    inner: State
    gathered: Array
    z: Array


@component
class TwoStage(Policy):
    """The first stage plays each arm T₀ = `pulls` times, then the cheapest action for T₀ rounds.

    The predictions that it gathers in those last rounds give Z, with which `inner` then plays.
    """

    inner: Composed
    error: Array | None
    pulls: int = static()

    sees_means = property(attrgetter("inner.sees_means"))
    learns_apart = forwarded("inner", Policy.learns_apart)

    def _length(self, problem: Problem) -> int:
        return (problem.spec.n_arms + 1) * self.pulls

    def _cost_units(self, problem: Problem) -> Array:
        return units(problem, self.inner.pacing.is_scaled)[1]  # type: ignore[attr-defined]

    @property
    def _as_published(self) -> bool:
        return isinstance(self.inner.selection, InverseGap) and self.inner.selection.as_published

    def _second_stage(self, problem: Problem, state: Staged) -> Composed:
        z, selection = state.z / self._cost_units(problem), self.inner.selection
        pacing = replace(self.inner.pacing, z=z)  # type: ignore[type-var]
        if isinstance(selection, InverseGap) and selection.as_published and selection.gamma is None:
            unit = units(problem, selection.is_scaled)[0]
            rounds = problem.horizon - self._length(problem)
            gamma = square_cbwk_gamma(problem.spec, rounds, state.z / unit) / unit
            selection = replace(selection, gamma=gamma)
        warmup = jnp.asarray(self._length(problem))
        return replace(self.inner, pacing=pacing, selection=selection, warmup=warmup)

    def _second_problem(self, problem: Problem) -> Problem:
        """As published, the second stage paces B − (n_arms + 1)T₀ over the rounds that remain."""
        if not self._as_published:
            return problem
        length, horizon = self._length(problem), problem.horizon
        left = jnp.maximum(problem.budgets - length * self._cost_units(problem), 0.0)
        return replace(problem, budgets=left * (horizon / (horizon - length)))

    def check(self, problem: Problem) -> None:
        self.inner.check(problem)
        if self._length(problem) >= problem.horizon:
            raise ValueError(
                f"two_stage={self.pulls} takes {self._length(problem)} rounds with "
                f"{problem.spec.n_arms} arms, which leaves none of horizon={problem.horizon}"
            )

    def init(self, problem: Problem, draws: Draws) -> Staged:
        # Rounds outside the gathering write to the first and last rows, which are not read.
        shape = (self.pulls + 2, 1 + problem.spec.n_resources, problem.spec.n_actions)
        return Staged(self.inner.init(problem, draws), jnp.zeros(shape), jnp.zeros(()))

    def decide(
        self, problem: Problem, state: Staged, observation: Observation, draws: Draws
    ) -> Decision:
        t, n_arms = observation.round, problem.spec.n_arms
        means = self.inner.learner.predict(problem, state.inner.learned, observation).mean
        frugality = among(observation.available, -((1 / problem.rate) @ means[1:]))
        cheapest = n_arms if problem.spec.null_arm else frugality.argmax()
        arm = jnp.where(t < n_arms * self.pulls, t % n_arms, cheapest).astype(jnp.int32)
        if observation.available is not None:
            wait = (jnp.arange(len(frugality)) - arm) % len(frugality)
            arm = first_largest(among(observation.available, -wait.astype(float)))
        forced = Decision(arm, means[0, arm], means[1:, arm], jnp.ones(()))
        free = self._second_stage(problem, state).decide(problem, state.inner, observation, draws)
        return select(t < self._length(problem), forced, free)

    def advance(
        self,
        problem: Problem,
        state: Staged,
        observation: Observation,
        decision: Decision,
        feedback: EarlyFeedback,
    ) -> tuple[Staged, None]:
        means = self.inner.learner.predict(problem, state.inner.learned, observation).mean
        means = with_stand_ins(means, observation.available)
        row = jnp.maximum(observation.round + 1 - problem.spec.n_arms * self.pulls, 0)
        inner, memo = self._second_stage(problem, state).advance(
            self._second_problem(problem), state.inner, observation, decision, feedback
        )
        gathered = lax.dynamic_update_index_in_dim(state.gathered, means, row, 0)
        return Staged(inner, gathered, state.z), memo

    def learn(self, problem: Problem, state: Staged, sample: Sample) -> Staged:
        return replace(state, inner=self.inner.learn(problem, state.inner, sample))

    def prices(self, problem: Problem, state: Staged) -> Array:
        return self._second_stage(problem, state).prices(problem, state.inner)

    def refit_rounds(self, problem: Problem) -> tuple[int, ...]:
        return tuple(sorted({self._length(problem), *self.inner.refit_rounds(problem)}))

    def refit(self, problem: Problem, state: Staged, rounds: Array) -> Staged:
        schedule, inner = self.refit_rounds(problem), self.inner
        default = (published_error if self._as_published else default_error)(problem, self.pulls)
        error, unit = default if self.error is None else self.error, self._cost_units(problem)

        def estimated(state: Staged) -> Staged:
            return replace(state, z=estimated_z(problem, state.gathered[1:-1], error, unit))

        def refitted(state: Staged) -> Staged:
            return replace(state, inner=inner.refit(problem, state.inner, rounds))

        state = if_due(estimated, state, rounds, [self._length(problem)], schedule)
        return if_due(refitted, state, rounds, inner.refit_rounds(problem), schedule)


@factory
def square_cbwk(
    oracle: Oracle,
    *,
    gamma: float | None = None,
    step: float | None = None,
    z: float | None = None,
    two_stage: int | None = None,
    two_stage_error: float | None = None,
    as_published: bool = False,
    cost_oracle: Oracle | None = None,
    units: str = "ranges",
) -> Policy:
    """Han et al. 2023: inverse gap weighting on plain predictions, with prices Z·w from Hedge.

    Args:
        oracle: As in `aupd`. Its bounds go unused.
        gamma: γ, where a larger value explores less; by default 2√(AT/(d ln T)).
        step: Hedge's step size; by default 2 ln(K + 1)/√T.
        z: The most that prices can sum to; by default T/B.
        two_stage: T₀, to estimate Z instead: play each arm T₀ times, then solve the estimated
            program on T₀ more contexts. This first stage alone can use up a small budget.
        two_stage_error: The error M that the estimate of Z allows for, as a share of each scale; by
            default √(ln T/T₀).
        as_published: Take the default γ from the paper's Theorem 3.1 instead of its authors' code.
            With `two_stage`, take M and γ from its section 4, and pace on the least that the first
            stage can leave. The oracle's error is taken to be a linear model's, d ln T.
    """
    pacing = checked_hedge(step, z, use_bounds=False, units=units)
    greed = checks.optional_number("gamma", gamma, at_least=0)
    selection = InverseGap(greed, pacing.is_scaled, as_published=bool(as_published))
    policy = composed(oracle, pacing, selection=selection, cost_oracle=cost_oracle, units=units)
    if two_stage is None and two_stage_error is None:
        return policy
    if z is not None:
        raise ValueError(f"z={z} cannot go with two_stage={two_stage}, which estimates Z")
    error = checks.optional_number("two_stage_error", two_stage_error, at_least=0)
    return TwoStage(policy, error, checks.count("two_stage", two_stage))
