"""Random choices, paced like all other spending."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from cbwk_jax.types import Problem, component

_MONEY_PER_SHARE = 4  # so `explore=0.05` may take a fifth of the spare budget


@component
class Exploration:
    """`share` is the agent's `explore`, and `costs` `[K, A]` are the arms' usual ones."""

    share: Array
    costs: Array

    def shares(
        self, problem: Problem, allowed: Array, remaining: Array, rounds_left: Array
    ) -> Array:
        """For each arm, the chance that it is played once it has been drawn.

        Only what is spare, after the cheapest arm in every round left, may pay for a costlier one.
        """
        costs = jnp.minimum(self.costs, jnp.asarray(problem.greatest_cost))
        least = jnp.where(allowed, costs, costs.max(axis=1, keepdims=True)).min(axis=1)
        least = least * (not problem.spec.null_arm)
        extra, rounds = costs - least[:, None], rounds_left.astype(float)
        spare = jnp.maximum(remaining - rounds * least, 0.0)[:, None]
        rate = jnp.minimum(_MONEY_PER_SHARE * self.share, 1.0) * spare / rounds
        paced = jnp.where(2 * extra <= spare, rate / jnp.maximum(extra, 1e-30), 0.0)
        return jnp.minimum(jnp.where(extra > 0, paced, 1.0).min(axis=0), self.share)
