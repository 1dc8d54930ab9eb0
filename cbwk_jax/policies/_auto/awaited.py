"""What `auto` has asked for and not yet heard, where feedback is late."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.types import Sample, Spec, component


@component
class Awaited:
    """For each action, the number of `costs` that are on their way and of `rewards` that have come.

    A guess is a cost that was estimated before any cost of its arm had arrived. `guesses` counts
    them. When a cost arrives, all guesses up to its round count as `settled`, so that one cost that
    never comes cannot hold the prices still.
    """

    costs: Array
    guesses: Array
    settled: Array
    rewards: Array

    @staticmethod
    def nothing(spec: Spec) -> Awaited:
        each, zero = jnp.zeros(spec.n_actions), jnp.zeros(())
        return Awaited(each, zero, zero, each)

    def rewards_to_come(self, plays: Array) -> Array:
        """Only a sample may be graded, so it counts on the share of an arm's rewards that has come.

        Before the very first, it counts on all, which spreads the blind rounds over the arms.
        """
        share = jnp.where(self.rewards.sum() > 0, self.rewards / jnp.maximum(plays, 1), 1.0)
        return share * jnp.maximum(plays - self.rewards, 0)

    def once_heard(self, deviation: Array, noise: Array, plays: Array) -> Array:
        """√(v s²/(s² + n v)): the doubt that n outcomes on their way will leave to explore."""
        n = jnp.stack([self.rewards_to_come(plays)] + [self.costs] * (len(deviation) - 1))
        return deviation * (noise / jnp.sqrt(noise**2 + n * deviation**2 + 1e-30))

    def is_unheard(self, plays: Array) -> Array:
        """The arms that have been played, but whose costs are all still to come."""
        return (plays > 0) & (self.costs == plays)

    def asking(self, plays: Array, asked: Array, is_cost_observed: Array | bool) -> Awaited:
        """`asked` `[A]` is 1 for the real arm that was played, if any."""
        is_guess = jnp.logical_not(is_cost_observed) * (asked * (self.costs == plays)).sum()
        return replace(self, costs=self.costs + asked, guesses=self.guesses + is_guess)

    def having_heard(
        self, sample: Sample, asked: Array | float, guesses_then: Array | float
    ) -> Awaited:
        """`asked` is 1 if the sample was awaited, and else 0."""
        is_own = jnp.arange(len(self.costs)) == sample.arm
        return Awaited(
            self.costs - sample.has_costs * asked * is_own,
            self.guesses,
            jnp.maximum(self.settled, sample.has_costs * asked * guesses_then),
            self.rewards + sample.has_reward * sample.weight * is_own,
        )
