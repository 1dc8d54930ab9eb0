"""What a part is told before round 0."""

from __future__ import annotations

from dataclasses import field
from typing import Any

from jax import Array

from cbwk_jax.core.component import component, derived, static
from cbwk_jax.core.delays import Delays
from cbwk_jax.core.periods import period_of, period_starts
from cbwk_jax.core.scaling import Scaling


@component
class Spec:
    """What an environment tells every policy about itself.

    Attributes:
        ranges: `[1 + K, 2]`, the least and greatest mean of reward and of each cost.
        n_arms: Arms, not counting the null arm.
        n_features: Features per arm.
        null_arm: Whether the engine appends an arm with no reward and no cost.
        arm_names: Names for results and plots, not counting the null arm.
        resource_names: Likewise.
        shared_context: True if every arm is shown the same features, so each needs its own model.
        scaling: Where the features lie. Tables work it out, and a run measures it if it is None.
        bulk: `[1 + K, 2]`, the share of each end of the ranges that is reached without a table's
            outliers; None is all of it.
        arm_costs: `[K, A, 4]`, what a table or a log knows of each arm's costs, for an `Agent`'s
            holds: their mean, standard deviation and greatest, each over the length of the range,
            and the number of costs that these stand for.
        restricts_arms: True if the environment defines `available_arms`.
        delays: From `envs.delayed`; None if feedback comes at once.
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

    @property
    def n_resources(self) -> int:
        """K."""
        return self.ranges.shape[-2] - 1

    @property
    def n_actions(self) -> int:
        """Arms, counting the null arm."""
        return self.n_arms + self.null_arm

    @property
    def usual_ranges(self) -> Array:
        """The `ranges` without outliers."""
        return self.ranges if self.bulk is None else self.ranges * self.bulk

    @property
    def scales(self) -> Array:
        """`[1 + K]`, the lengths of the `usual_ranges`: the units that defaults are stated in."""
        return span(self.usual_ranges)


@component
class Problem:
    """What a policy knows before round 0.

    Attributes:
        spec: The environment's.
        budgets: `[K]`, for the whole horizon.
        horizon: T.
        periods: As in `run_trials`, like `carry_over`; None if there is one period.
        stop: As in `run_trials`. An `Agent` refuses what it cannot pay for, so there it is "skip".
        period_end: The round at which the current period is expected to end. An `Agent` sets it,
            since real traffic need not keep to the schedule. Read it through `rounds_left`.
        overtime: How many rounds an `Agent` has played past the horizon, while the round of its
            observations stays at T − 1. It is None in a simulation.
    """

    spec: Spec
    budgets: Array
    horizon: int = static()
    periods: int | None = static(default=None, kw_only=True)
    carry_over: bool = static(default=False, kw_only=True)
    stop: str = static(default="strict", kw_only=True)
    period_end: Array | None = field(default=None, kw_only=True)
    overtime: Array | None = field(default=None, kw_only=True)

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
