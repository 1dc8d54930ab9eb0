"""What `auto` has asked for and not yet heard, where feedback is late."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from cbwk_jax.types import Sample, Spec, component


@component
class Awaited:
    """`counts` `[1 + K, A]` of outcomes.

    A guess is a cost that was estimated before any cost of its arm had arrived. `guesses` counts
    them. When a cost arrives, all guesses up to its round count as `settled`, so that one cost that
    never comes cannot hold the prices still.
    """

    counts: Array
    guesses: Array
    settled: Array
    rewards: Array

    @staticmethod
    def nothing(spec: Spec) -> Awaited:
        counts = jnp.zeros((1 + spec.n_resources, spec.n_actions))
        return Awaited(counts, jnp.zeros(()), jnp.zeros(()), counts[0])

    def once_heard(self, deviation: Array, noise: Array) -> Array:
        """√(v s²/(s² + n v)): the doubt that n outcomes on their way will leave to explore."""
        return deviation * (noise / jnp.sqrt(noise**2 + self.counts * deviation**2 + 1e-30))

    def is_unheard(self, plays: Array) -> Array:
        """The arms that have been played, but whose costs are all still to come."""
        return (plays > 0) & (self.counts[1] == plays)

    def asking(self, plays: Array, asked: Array, is_cost_observed: Array | bool) -> Awaited:
        """`asked` `[A]` is 1 for the real arm that was played, if any."""
        is_guess = jnp.logical_not(is_cost_observed) * (asked * (self.counts[1] == plays)).sum()
        return replace(self, counts=self.counts + asked, guesses=self.guesses + is_guess)

    def having_heard(self, sample: Sample, asked: Array, guesses_then: Array) -> Awaited:
        is_heard = jnp.array([sample.has_reward] + [sample.has_costs] * (len(self.counts) - 1))
        settled = jnp.maximum(self.settled, sample.has_costs * asked.sum() * guesses_then)
        rewards = self.rewards + sample.has_reward * sample.weight * (
            jnp.arange(len(asked)) == sample.arm
        )
        return Awaited(self.counts - is_heard[:, None] * asked, self.guesses, settled, rewards)
