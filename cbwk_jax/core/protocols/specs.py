"""What a part is told before round 0."""

from __future__ import annotations

from dataclasses import field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.checks import traced
from cbwk_jax.core.component import component, derived, static
from cbwk_jax.core.periods import period_of, period_starts
from cbwk_jax.core.protocols.auction import Auction
from cbwk_jax.core.protocols.constraints import Constraints
from cbwk_jax.core.protocols.delays import Delays
from cbwk_jax.core.protocols.scaling import Scaling

_AMPLE = 1e15  # times a cost's scale; its square still fits float32
_IDLE_RATE = 0.1  # of a cost's scale
HEADROOM = 0.25  # of a scale: how far past the best mean a table's default range goes, at least


@component
class Spec:
    """What an environment tells every policy about itself.

    Attributes:
        ranges: `[1 + K, 2]`, a lower and an upper bound on the means of reward and of each cost.
        n_arms: Arms, not counting the null arm.
        n_features: Features per arm.
        null_arm: Whether the engine appends an arm with no reward and no cost.
        arm_names: Names for results and plots, not counting the null arm.
        resource_names: Likewise.
        shared_context: True if every arm is shown the same features, so each needs its own model.
        scaling: Where the features lie. Tables work it out, and a run measures it if it is None.
        bulk: `[1 + K, 2]`, the share of each end of the ranges that a table's means reach, without
            their outliers; None is all of it.
        arm_costs: `[K, A, 4]`, what a table or a log knows of each arm's costs, for an `Agent`'s
            holds: their mean, standard deviation and greatest, each over the length of the range,
            and the number of costs that these stand for. A simulated policy is not shown it.
        restricts_arms: True if the environment defines `available_arms`.
        delays: From `envs.delayed`; None if feedback comes at once.
        n_revealed: How many numbers the environment's `reveal` adds to each outcome.
        auction: From `envs.auctions`; None in other worlds.
        constraints: The run's own, which it puts here; None if it has none.
    """

    ranges: Array
    n_arms: int = static()
    n_features: int = static()
    null_arm: bool = static(default=False)
    arm_names: tuple[str, ...] | None = static(default=None)
    resource_names: tuple[str, ...] | None = static(default=None)
    shared_context: bool = static(default=False, kw_only=True)
    scaling: Scaling | None = derived()
    bulk: Array | None = derived()
    arm_costs: Array | None = derived()
    restricts_arms: bool = static(default=False, kw_only=True)
    delays: Delays | None = field(default=None, kw_only=True)
    n_revealed: int = derived(0, is_static=True)
    auction: Auction | None = derived()
    constraints: Constraints | None = derived()

    @property
    def n_resources(self) -> int:
        """K."""
        return self.ranges.shape[-2] - 1

    @property
    def n_prices(self) -> int:
        """K + C: a policy has a price and a queue for each resource, and then each constraint."""
        return self.n_resources + (self.constraints.count if self.constraints else 0)

    @property
    def objective_scale(self) -> Array:
        """The scale of the reward, or of the resource that the run minimizes."""
        return self.scales[(self.constraints and self.constraints.minimized) or 0]

    @property
    def n_actions(self) -> int:
        """Arms, counting the null arm."""
        return self.n_arms + self.null_arm

    @property
    def usual_ranges(self) -> Array:
        """The `ranges` without outliers and headroom."""
        return self.ranges if self.bulk is None else self.ranges * self.bulk

    @property
    def scales(self) -> Array:
        """`[1 + K]`, the lengths of the `usual_ranges`: the units that defaults are stated in."""
        return span(self.usual_ranges)

    def worth(self, prices: Array) -> Array:
        """`[1 + K]`, what a unit of each target adds to an arm's score; (1, −λ) under budgets."""
        if self.constraints is None:
            return jnp.append(1.0, -prices)
        each, k = jnp.eye(1 + self.n_resources), self.n_resources
        charges = (prices[k:, None] * self.constraints.uses(each)).sum(axis=0)
        return self.constraints.gain(each) - charges - jnp.append(0.0, prices[:k])

    def finite(self, budgets: Any) -> Any:
        """The budgets, with more than any run can spend in place of ∞."""
        ample = self.scales[1:].clip(None, 1e37 / _AMPLE) * _AMPLE
        return (jnp if traced(budgets, ample) else np).where(budgets == np.inf, ample, budgets)

    def positive(self, budgets: Any, horizon: int) -> Any:
        """The `finite` budgets, with a modest one in place of 0, so that a rule can divide."""
        idle = _IDLE_RATE * horizon * self.scales[1:]
        return (jnp if traced(budgets, idle) else np).where(budgets > 0, self.finite(budgets), idle)


@component
class Problem:
    """What a policy knows before round 0.

    Attributes:
        spec: The environment's.
        budgets: `[K]`, for the whole horizon. They are positive and finite, so that any rule can
            use them: a huge amount stands for ∞, and a modest one for 0.
        horizon: T.
        periods: As in `run_trials`, like `carry_over`; None if there is one period.
        stop: As in `run_trials`. An `Agent` refuses what it cannot pay for, so there it is "skip".
        period_end: The round at which the current period is expected to end. An `Agent` sets it,
            since real traffic need not keep to the schedule. Read it through `rounds_left`.
        overtime: How many rounds an `Agent` has played past the horizon, while the round of its
            observations stays at T − 1. It is None in a simulation.
        is_empty: `[K]` booleans, for the budgets that are really 0, or None. Of those, an
            observation shows that nothing remains.
        greatest_cost: `[K, n_arms]`, what the present request of an `Agent` may cost at most, or ∞
            if it did not say. It is None in a simulation.
        n_soft: For a `Pacing` rule, how many of the last resources stand for constraints.
    """

    spec: Spec
    budgets: Array
    horizon: int = static()
    periods: int | None = static(default=None, kw_only=True)
    carry_over: bool = static(default=False, kw_only=True)
    stop: str = static(default="strict", kw_only=True)
    period_end: Array | None = field(default=None, kw_only=True)
    overtime: Array | None = field(default=None, kw_only=True)
    is_empty: Array | None = field(default=None, kw_only=True)
    greatest_cost: Array | None = field(default=None, kw_only=True)
    n_soft: int = static(default=0, kw_only=True)

    def given(self, budgets: Array) -> Problem:
        """The same problem with these budgets, which may be 0 or infinite."""
        shown = self.spec.positive(budgets, self.horizon)
        return replace(self, budgets=shown, is_empty=budgets <= 0)

    @property
    def limits(self) -> Array:
        """The `budgets`, with 0 for those that are really 0."""
        return self.budgets if self.is_empty is None else self.budgets * ~self.is_empty

    @property
    def rate(self) -> Array:
        """b = B/T for each resource."""
        return self.budgets / self.horizon

    @property
    def may_refuse(self) -> bool:
        """Whether the run can go on after a round that could not be paid for."""
        return self.stop == "skip" or (self.stop == "strict" and self.periods is not None)

    @property
    def period_starts(self) -> tuple[int, ...]:
        """The first round of each period but the first."""
        return tuple(period_starts(self.horizon, self.periods)[1:-1].tolist())

    def rounds_left(self, round: Array) -> Array:
        """The rounds that the remaining budget has to last: this one and the rest of its period."""
        if self.period_end is not None:
            return self.period_end - round
        if self.periods is None:
            return self.horizon - round
        return period_of(round, self.horizon, self.periods)[2] - round


@component
class Task:
    """What an oracle is asked to model: targets with these `ranges` `[M, 2]`. See also `Spec`.

    If it `has_reward`, that is the first target. The others are costs.
    """

    ranges: Array
    n_arms: int = static()
    n_features: int = static()
    horizon: int = static()
    shared_context: bool = static(default=False, kw_only=True)
    scaling: Scaling | None = derived()
    bulk: Array | None = derived()
    has_reward: bool = static(default=True, kw_only=True)
    auction: Auction | None = derived()

    @property
    def n_targets(self) -> int:
        """M."""
        return self.ranges.shape[0]

    @property
    def span(self) -> Array:
        """The length of each target's range, or 1 where it has none."""
        return span(self.ranges)

    @property
    def usual_ranges(self) -> Array:
        """As in `Spec`."""
        return self.ranges if self.bulk is None else self.ranges * self.bulk

    @property
    def scales(self) -> Array:
        """As in `Spec`."""
        return span(self.usual_ranges)


def span(ranges: Any) -> Any:
    """The length of each range, or 1 where it has none, so that it can divide."""
    length = ranges[..., 1] - ranges[..., 0]
    return length * (length > 0) + (length <= 0)
