"""How `auto` detects that an arm's cost has changed, in an agent or a run with periods."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import any_of, take
from cbwk_jax.types import Spec, component

SHARE = 0.01  # retrying idle arms may lose this share of the reward's range per round
# Page's CUSUM test, in standard deviations. One outcome alone cannot raise the alarm.
_SLACK, _FURTHEST, _ALARM = 1.0, 4.0, 10.0
_LEAST_VARIANCE = 0.25  # of a cost's logarithm, so that a factor below √e raises no alarm


@component
class LogCosts:
    """The `count`, `mean` and summed squared deviations of the logarithms of an arm's costs.

    Only positive costs count. `fall` and `rise` are the CUSUM statistics for each direction.
    """

    count: Array
    mean: Array
    squares: Array
    fall: Array
    rise: Array

    def after_values(self, costs: Array, is_seen: Array) -> LogCosts:
        error, n = jnp.log(jnp.maximum(costs, 1e-30)) - self.mean, jnp.maximum(self.count, 1)
        variance = (1 + self.squares) / n + _LEAST_VARIANCE
        z = jnp.clip(error / jnp.sqrt(variance), -_FURTHEST, _FURTHEST)
        is_tested = is_seen & (self.count > 0)
        fall = jnp.maximum(self.fall + is_tested * (-z - _SLACK), 0.0)
        rise = jnp.maximum(self.rise + is_tested * (z - _SLACK), 0.0)
        # Costs from after a suspected change stay out of the mean, or they would hide it.
        weight = is_seen & (jnp.maximum(fall, rise) <= _SLACK)
        step = weight / (self.count + 1)
        squares = self.squares + step * self.count * error**2
        return LogCosts(self.count + weight, self.mean + step * error, squares, fall, rise)


@component
class Rechecks:
    """`idle` `[A]` counts the rounds since each action was played, and `logs` are `[K, A]`.

    An arm whose last cost looked too low `is_suspect`, and is played again at once.
    """

    idle: Array
    is_suspect: Array
    logs: LogCosts

    @staticmethod
    def start(spec: Spec) -> Rechecks:
        each = jnp.zeros((spec.n_resources, spec.n_actions))
        return Rechecks(each[0], each[0] > 0, LogCosts(*[each] * 5))

    def bonus(self, spec: Spec, period: int) -> Array:
        """A bonus on the score of an arm that has been idle for a period. It grows each round."""
        is_due = (self.idle >= period) & (jnp.arange(spec.n_actions) < spec.n_arms)
        return jnp.where(self.is_suspect, 1e20, is_due * self.idle * (SHARE / spec.n_arms))

    def after_round(self, chosen: Array) -> Rechecks:
        return replace(self, idle=(self.idle + 1) * ~chosen, is_suspect=self.is_suspect & ~chosen)

    def after_outcome(
        self, arm: Array, costs: Array, is_observed: Array, may_suspect: Array
    ) -> tuple[Rechecks, Array]:
        """The new state, and a mask `[A]` that marks this arm if its cost has changed."""
        own = LogCosts(*(take(x.T, arm) for x in vars(self.logs).values()))
        own = own.after_values(costs, is_observed & (costs > 0))
        is_own = (jnp.arange(len(self.idle)) == arm) & is_observed
        has_changed = any_of(jnp.maximum(own.fall, own.rise) > _ALARM)
        each = zip(vars(own).values(), vars(self.logs).values(), strict=True)
        logs = LogCosts(*(jnp.where(is_own, ~has_changed * x[:, None], old) for x, old in each))
        is_suspect = may_suspect & any_of((own.fall > _SLACK) & (costs > 0))
        suspects = jnp.where(is_own, is_suspect, self.is_suspect)
        return Rechecks(self.idle, suspects, logs), is_own & has_changed
