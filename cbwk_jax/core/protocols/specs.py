"""What environments, policies and oracles know about a run before round 0."""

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

_AMPLE = 1e15  # replaces an infinite budget, in units of the cost's scale; its square fits float32
_IDLE_RATE = 0.1  # replaces a budget of 0, per round and in units of the cost's scale
HEADROOM = 0.25  # a table's default range extends at least so many scales past its best mean


@component
class Spec:
    """What an environment tells every policy about itself.

    Attributes:
        ranges: `[1 + K, 2]`, a lower and an upper bound on the means of reward and of each cost.
        n_arms: Arms, not counting the null arm.
        n_features: Features per arm.
        null_arm: Whether the engine appends an arm with no reward and no cost.
        arm_names: Names for results and plots, like `resource_names`. The null arm has none.
        shared_context: True if every arm is shown the same features, so each needs its own model.
        scaling: The features' location and spread. Tables compute it; if None, a run measures it.
        bulk: `[1 + K, 2]`, the factor on each end of the `ranges` that gives the range of a table's
            means without their outliers. None means 1.
        arm_costs: `[K, A, 4]`, each arm's costs in a table or a log: their mean, standard deviation
            and maximum, each divided by the length of the range, and their number. An `Agent` sizes
            its holds by them. A simulated policy is not shown them.
        restricts_arms: True if the environment defines `available_arms`.
        delays: Set by `envs.delayed`; None if feedback is immediate.
        n_revealed: How many numbers the environment's `reveal` adds to each outcome.
        auction: Set by `envs.auctions` and `envs.market`; None in other environments.
        constraints: Set by a run that has constraints; otherwise None.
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
        """K, the number of resources."""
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
        """Each target's weight in an arm's score, `[1 + K]`. Without constraints it is (1, −λ)."""
        if self.constraints is None:
            return jnp.append(1.0, -prices)
        each, k = jnp.eye(1 + self.n_resources), self.n_resources
        charges = (prices[k:, None] * self.constraints.uses(each)).sum(axis=0)
        return self.constraints.gain(each) - charges - jnp.append(0.0, prices[:k])

    def finite(self, budgets: Any) -> Any:
        """The budgets, with ∞ replaced by 10¹⁵ times the cost's scale, which no run can spend."""
        ample = self.scales[1:].clip(None, 1e37 / _AMPLE) * _AMPLE
        return (jnp if traced(budgets, ample) else np).where(budgets == np.inf, ample, budgets)

    def positive(self, budgets: Any, horizon: int) -> Any:
        """The `finite` budgets, with 0 replaced by 0.1·T times the cost's scale."""
        idle = _IDLE_RATE * horizon * self.scales[1:]
        return (jnp if traced(budgets, idle) else np).where(budgets > 0, self.finite(budgets), idle)


@component
class Problem:
    """What a policy knows before round 0.

    Attributes:
        spec: The environment's spec.
        budgets: `[K]`, for the whole horizon. They are always finite and positive, so you can
            divide by them. In units of the cost's scale, ∞ is replaced by 10¹⁵, and 0 by 0.1·T.
        horizon: T, the number of rounds.
        periods: As in `run_trials`, like `carry_over`; None if there is one period.
        stop: As in `run_trials`. An `Agent` refuses what it cannot pay for, so there it is "skip".
        period_end: The round at which the current period is expected to end. An `Agent` sets it,
            since real traffic need not keep to the schedule. Read it through `rounds_left`.
        overtime: How many rounds an `Agent` has played past the horizon, while the round of its
            observations stays at T − 1. It is None in a simulation.
        is_empty: `[K]` booleans that mark the budgets which were given as 0, or None. Observations
            show that nothing remains of these.
        greatest_cost: `[K, n_arms]`, the most that an `Agent`'s current request may cost, or ∞ if
            the request states no limit. It is None in a simulation.
        n_soft: A `Pacing` rule sees each constraint as one more resource. This is their number, and
            they come last.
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
        """The budgets that the ledger enforces: `budgets`, but 0 where 0 was given."""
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
        """M, the number of targets."""
        return self.ranges.shape[0]

    @property
    def span(self) -> Array:
        """The length of each target's range, or 1 where that is 0."""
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
    """The length of each range, or 1 where that is 0, so that you can divide by it."""
    length = ranges[..., 1] - ranges[..., 0]
    return length * (length > 0) + (length <= 0)
