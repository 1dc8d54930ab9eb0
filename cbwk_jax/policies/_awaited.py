"""What `auto` has asked for and not yet heard, where feedback is late."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax._arrays import take
from cbwk_jax.policies._learner import Example
from cbwk_jax.types import Spec, component


@component
class Awaited:
    """`counts` `[1 + K, A]` of outcomes. `guesses` are costs estimated before any was heard."""

    counts: Array
    guesses: Array

    @staticmethod
    def nothing(spec: Spec) -> Awaited:
        return Awaited(jnp.zeros((1 + spec.n_resources, spec.n_actions)), jnp.zeros(()))

    def once_heard(self, variance: Array, noise: Array) -> Array:
        """v s²/(s² + n v): the doubt that n outcomes on their way will leave to explore."""
        return variance * noise / (noise + self.counts * variance + 1e-30)

    def is_unheard(self, plays: Array) -> Array:
        """The arms that have been played, but whose costs are all still to come."""
        return (plays > 0) & (self.counts[1] == plays)

    def _marks(self, example: Example) -> Array:
        return example.weight * (jnp.arange(self.counts.shape[1]) == example.arm)

    def asking(self, spec: Spec, plays: Array, example: Example) -> tuple[Awaited, Array]:
        """Also whether this cost is a guess."""
        is_late = spec.delays is not None and spec.delays.cost.longest > 0
        is_guess = is_late * example.weight * take(self.counts[1] == plays, example.arm)
        return Awaited(self.counts + self._marks(example), self.guesses + is_guess), is_guess

    def having_heard(self, part: str, example: Example, is_guess: Array) -> Awaited:
        has_costs = part != "reward"
        is_heard = jnp.array([part != "cost"] + [has_costs] * (len(self.counts) - 1))
        counts = self.counts - is_heard[:, None] * self._marks(example)
        return Awaited(counts, self.guesses - has_costs * is_guess)
