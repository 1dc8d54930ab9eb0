"""`auto`'s counts of the outcomes that have not yet arrived, where feedback is delayed."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.types import Sample, Spec, component


@component
class Awaited:
    """For each action, the number of `costs` still pending and of `rewards` that have arrived.

    A guess is a cost that was estimated before any cost of its arm had arrived. `guesses` counts
    them, and the prices are frozen until all are `settled`. An arriving cost settles all guesses up
    to its own round, so that one cost that never arrives cannot freeze the prices for good.
    """

    costs: Array
    guesses: Array
    settled: Array
    rewards: Array

    @staticmethod
    def start(spec: Spec) -> Awaited:
        each, zero = jnp.zeros(spec.n_actions), jnp.zeros(())
        return Awaited(each, zero, zero, each)

    def rewards_to_come(self, plays: Array) -> Array:
        """The pending rewards times the share that has arrived so far, since some never arrive.

        Before any reward has arrived the share is 1, which spreads the first plays over the arms.
        """
        share = jnp.where(self.rewards.sum() > 0, self.rewards / jnp.maximum(plays, 1), 1.0)
        return share * jnp.maximum(plays - self.rewards, 0)

    def deviation_on_arrival(self, deviation: Array, noise: Array, plays: Array) -> Array:
        """√(v s²/(s² + n v)): the deviation that will remain once n pending outcomes arrive."""
        n = jnp.stack([self.rewards_to_come(plays)] + [self.costs] * (len(deviation) - 1))
        return deviation * (noise / jnp.sqrt(noise**2 + n * deviation**2 + 1e-30))

    def awaits_all_costs(self, plays: Array) -> Array:
        """The arms that have been played, but none of whose costs has arrived."""
        return (plays > 0) & (self.costs == plays)

    def after_play(self, plays: Array, asked: Array, is_cost_observed: Array | bool) -> Awaited:
        """`asked` `[A]` is 1 for the real arm that was played, if any."""
        is_guess = jnp.logical_not(is_cost_observed) * (asked * (self.costs == plays)).sum()
        return replace(self, costs=self.costs + asked, guesses=self.guesses + is_guess)

    def after_outcome(
        self, sample: Sample, asked: Array | float, guesses_then: Array | float
    ) -> Awaited:
        """`asked` is 1 if the sample was pending. `guesses_then` is the count in its round."""
        is_own = jnp.arange(len(self.costs)) == sample.arm
        return Awaited(
            self.costs - sample.has_costs * asked * is_own,
            self.guesses,
            jnp.maximum(self.settled, sample.has_costs * asked * guesses_then),
            self.rewards + sample.has_reward * sample.weight * is_own,
        )
