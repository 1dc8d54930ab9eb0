"""Linear rewards and costs, with fresh coefficients in each trial."""

from __future__ import annotations

from typing import Any

from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.envs._pool import Pool, pool_fields, pool_generator
from cbwk_jax.types import Environment, component


@component
class Linear(Pool):
    def instance(self, draws: Draws) -> Array:
        return draws.uniform("coefficients", (1 + self.spec.n_resources, self.spec.n_features))

    def mean(self, instance: Array, context: Array, arm: Array) -> Array:
        return (instance * take(self.features(instance, context), arm)).sum(axis=1)


@factory
def linear(
    *,
    n_arms: int = 10,
    n_features: int = 8,
    n_resources: int = 1,
    n_contexts: int = 1000,
    concentration: float = 0.3,
    noise: Any = 0.1,
    null_arm: bool = False,
    seed: int = 0,
) -> Environment:
    """Means are θ·x, with each trial's θ drawn from U[0, 1] for reward and for each resource.

    Features are non-negative and sum to 1, so means lie in [0, 1]. They form a finite pool,
    which makes the fluid value exact.

    Args:
        n_arms: Not counting the null arm.
        n_features: d.
        n_resources: K.
        n_contexts: The size of the pool.
        concentration: Of the features' Dirichlet distribution; below 1, a few dominate in each arm.
        noise: As in `table`.
        null_arm: As in `table`.
        seed: Draws the pool. The coefficients come from the run's own seed.
    """
    a, d = checks.count("n_arms", n_arms), checks.count("n_features", n_features)
    k = checks.count("n_resources", n_resources)
    alpha = float(checks.number("concentration", concentration, at_least=0.01))
    features = pool_generator(n_contexts, a * d, seed).dirichlet([alpha] * d, (n_contexts, a))
    features = checks.array("features", features)
    return Linear(**pool_fields(features, [(0, 1)] * (1 + k), noise, null_arm))
