"""What `auto` has asked for and not yet heard, where feedback is late."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.policies._learner import Example
from cbwk_jax.types import Problem, Spec, component


@component
class Awaited:
    """`counts` `[1 + K, A]` of outcomes.

    `guesses` counts the costs that were estimated before any of their arm's was heard. `settled` of
    them came no later than a cost that has arrived, so one that is lost holds nothing up.
    """

    counts: Array
    guesses: Array
    settled: Array

    @staticmethod
    def nothing(spec: Spec) -> Awaited:
        counts = jnp.zeros((1 + spec.n_resources, spec.n_actions))
        return Awaited(counts, jnp.zeros(()), jnp.zeros(()))

    def once_heard(self, variance: Array, noise: Array) -> Array:
        """v s²/(s² + n v): the doubt that n outcomes on their way will leave to explore."""
        return variance * noise / (noise + self.counts * variance + 1e-30)

    def is_unheard(self, plays: Array) -> Array:
        """The arms that have been played, but whose costs are all still to come."""
        return (plays > 0) & (self.counts[1] == plays)

    def marks(self, example: Example) -> Array:
        return example.weight * (jnp.arange(self.counts.shape[1]) == example.arm)

    def asking(self, problem: Problem, plays: Array, example: Example) -> Awaited:
        delays, standing = problem.spec.delays, problem.standing
        is_late = ~standing.is_cost_known if standing else bool(delays and delays.cost.longest)
        is_guess = is_late * example.weight * take(self.counts[1] == plays, example.arm)
        return Awaited(self.counts + self.marks(example), self.guesses + is_guess, self.settled)

    def having_heard(self, part: str, example: Example, guesses_then: Array) -> Awaited:
        has_costs = part != "reward"
        is_heard = jnp.array([part != "cost"] + [has_costs] * (len(self.counts) - 1))
        counts = self.counts - is_heard[:, None] * self.marks(example)
        settled = jnp.maximum(self.settled, has_costs * example.weight * guesses_then)
        return Awaited(counts, self.guesses, settled)
