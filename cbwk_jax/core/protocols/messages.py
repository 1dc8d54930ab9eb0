"""The objects that pass between the engine and a policy or an oracle in a round."""

from __future__ import annotations

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.core.component import component, static
from cbwk_jax.core.draws import Draws
from cbwk_jax.core.protocols.specs import Spec

NINETY_PERCENT = 1.645  # standard deviations on either side of a 90% interval


@component
class Observation:
    """What a policy sees before it decides.

    Attributes:
        features: `[n_arms, d]`. The null arm has no row.
        round: Counted from 0.
        remaining: `[K]`, the budgets less the observed costs so far. With periods it is what the
            current period has left. A cost that has yet to arrive counts as its `cost_estimate`.
        means: The true means `[targets, n_arms]` for components that set `sees_means`, else None.
        available: `[n_actions]` booleans, or None if all arms are always available.
        row: The context's row of the table for a policy that sets `sees_row`, else None.
        slack: `[C]`, the margin −Σg by which each constraint is met so far in this period, or None
            without constraints. Late outcomes count as their estimates. If only a sample of the
            rewards may arrive, as in an `Agent`, it is the unfavourable end of a 90% interval.
    """

    features: Array
    round: Array
    remaining: Array
    means: Array | None = None
    available: Array | None = field(default=None, kw_only=True)
    row: Array | None = field(default=None, kw_only=True)
    slack: Array | None = field(default=None, kw_only=True)


@component
class Estimate:
    """An oracle's `mean`, `lower` and `upper` bound, each `[targets, arms]`.

    An oracle with a posterior also gives two standard deviations of that shape: `deviation` is
    that of the posterior of the mean, and `noise` that of an outcome around the mean.
    """

    mean: Array
    lower: Array
    upper: Array
    deviation: Array | None = None
    noise: Array | None = None

    @property
    def uncertainty(self) -> Array:
        """`deviation` or, without a posterior, the distance to the further bound."""
        if self.deviation is not None:
            return self.deviation
        return jnp.maximum(self.upper - self.mean, self.mean - self.lower)

    def sample(self, draws: Draws, scale: Array | float = 1.0) -> Array:
        """mean + scale · uncertainty · N(0, 1), drawn independently for each target and arm."""
        return self.mean + scale * self.uncertainty * draws.normal("posterior", self.mean.shape)

    def at_most(self, greatest: Array) -> Estimate:
        """Cap every field at `greatest`, a bound on the outcomes that must not be negative."""
        return jax.tree.map(lambda each: jnp.minimum(each, greatest), self)

    @staticmethod
    def around(mean: Array, width: Array | float, ranges: Array) -> Estimate:
        """mean ± width, clipped to the ranges."""
        low, high = ranges[:, :1], ranges[:, 1:]
        return Estimate(*(jnp.clip(x, low, high) for x in (mean, mean - width, mean + width)))


@component
class Sample:
    """One observed outcome, to learn from.

    An oracle needs only the first five fields and `revealed`. Its samples hold all of its targets.

    Attributes:
        features: `[d]`, those of the arm that was played.
        arm: One integer, below `n_arms`.
        values: The observed reward and costs `[1 + K]`, or for an oracle its targets `[M]`.
        weight: 1, or 0 if there is nothing to learn: the null arm was played, the round was
            skipped, the reward was never observed, or an agent's choice expired.
        round: The round in which the arm was played. Past data has negative rounds.
        targets: Which of the `values` are filled in: `"all"`, or for a policy that `learns_apart`,
            `"reward"` or `"costs"`. The others are 0.
        observed: Whether there was an outcome. Unlike the `weight`, it is true for the null arm.
        memo: What `Policy.advance` returned in that round.
        revealed: As in `Feedback`. It arrives with the costs.
        is_past: True for an `Agent`'s past data, which has no `memo`.
        is_repeat: In an `Agent`, whether this outcome arrived after its choice had expired, so that
            the policy has already had a sample of these targets. Elsewhere it is None.
    """

    features: Array
    arm: Array
    values: Array
    weight: Array
    round: Array
    targets: str = static(default="all", kw_only=True)
    observed: Array | bool | None = field(default=None, kw_only=True)
    memo: Any = field(default=None, kw_only=True)
    revealed: Array | None = field(default=None, kw_only=True)
    is_past: bool = static(default=False, kw_only=True)
    is_repeat: Array | None = field(default=None, kw_only=True)

    @property
    def has_reward(self) -> bool:
        """Whether the reward is among its `targets`."""
        return self.targets != "costs"

    @property
    def has_costs(self) -> bool:
        """Whether the costs are among its `targets`."""
        return self.targets != "reward"


@component
class Decision:
    """The `arm` to play, the estimates it was chosen on, and its `probability` of being chosen.

    `cost_estimate` is `[K]`, and the others are single numbers. The trial is flagged and ends if
    the arm is unavailable or outside 0 to `n_actions` − 1, or if an estimate is not finite.
    """

    arm: Array
    reward_estimate: Array
    cost_estimate: Array
    probability: Array


@component
class Feedback:
    """The observed `reward` and `cost` `[K]` of the arm played.

    `revealed` `[n_revealed]` is the result of the environment's `reveal`. It is None if the
    environment reveals nothing, while the outcome is late, and on real traffic or a log.
    """

    reward: Array
    cost: Array
    revealed: Array | None = field(default=None, kw_only=True)


@component
class Refusal:
    """Whether the round was refused (`occurred`), and if so its `cost` `[K]`, which is else 0."""

    occurred: Array
    cost: Array


@component
class EarlyFeedback(Feedback):
    """What is known when a round ends, although its outcome may be late.

    A late `reward` or `cost` is replaced by the decision's estimate, plus the errors of earlier
    estimates whose outcomes have arrived since the last paid round. Over a run, these values
    therefore add up to what was observed.

    Attributes:
        played: False if the round was skipped, in which case prices should not change. It is
            Python's True in a run that cannot skip.
        is_cost_observed: Whether this round's own cost is known already.
        refusal: Whether the round was refused for its cost, and that cost, even where costs are
            late. It is None in an `Agent`, and wherever `problem.may_refuse` is False.
    """

    played: Array | bool
    is_cost_observed: Array | bool
    refusal: Refusal | None = field(default=None, kw_only=True)


@component
class PendingSample:
    """The fields of a `Sample` that are known before the outcome arrives."""

    features: Array
    arm: Array
    weight: Array
    memo: Any

    @staticmethod
    def of(spec: Spec, observation: Observation, arm: Array, memo: Any) -> PendingSample:
        weight = jnp.asarray(arm < spec.n_arms if spec.null_arm else 1.0, float)
        arm = jnp.clip(jnp.asarray(arm, jnp.int32), 0, spec.n_arms - 1)
        return PendingSample(take(observation.features, arm), arm, weight, memo)

    def completed(
        self, outcome: Feedback, round: Array, observed: Array | bool = True, targets: str = "all"
    ) -> Sample:
        reward = jnp.zeros_like(outcome.reward) if targets == "costs" else outcome.reward
        cost = jnp.zeros_like(outcome.cost) if targets == "reward" else outcome.cost
        weight = self.weight if observed is True else self.weight * observed
        return Sample(
            self.features,
            self.arm,
            jnp.append(reward, cost),
            weight,
            round,
            targets=targets,
            observed=observed,
            memo=self.memo,
            revealed=None if targets == "reward" else outcome.revealed,
        )


@component
class Budget:
    """What `Policy.replan` is told about the budgets, just before a round.

    Attributes:
        round: The round that is about to begin.
        remaining: `[K]`, the same as in that round's `Observation`, like `slack`.
        change: `[K]`, the factor by which `problem.rate` has changed since the last plan. It is 1
            unless an `Agent` was refilled or its forecast revised.
    """

    round: Array
    remaining: Array
    change: Array
    slack: Array | None = field(default=None, kw_only=True)


@component
class QueueLaw:
    """A policy's promise that Q ← [Q + gain·(cost_estimate − target)]⁺ from round `start` on.

    For a constraint's queue, row·y of the observed outcome y replaces the `cost_estimate`.
    """

    gain: Array
    target: Array
    start: Array
