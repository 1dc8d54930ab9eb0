"""The AUPD paper's experiment: a query's documents are arms, and each position has a cost."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.arrays import take
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.data.tables.ranges import check_probabilities
from cbwk_jax.envs._pool import Pool, pool_fields
from cbwk_jax.types import Environment, component

if TYPE_CHECKING:
    from cbwk_jax.data import RankingData


@component
class Ranking(Pool):
    labels: Array

    def instance(self, draws: Draws) -> Array:
        shape = (self.spec.n_arms, self.spec.n_resources)
        return draws.uniform("arm costs", shape) * self.spec.ranges[1:, 1]

    def mean(self, instance: Array, context: Array, arm: Array) -> Array:
        return jnp.concatenate([take(self.labels, context, arm)[None], take(instance, arm)])


def squash(features: np.ndarray) -> np.ndarray:
    """Signed logarithm, then each feature into [0, 1/√d], in one copy of the array."""
    scaled = np.abs(features)
    np.copysign(np.log1p(scaled, out=scaled), features, out=scaled)
    scaled -= scaled.min(axis=(0, 1))
    top = scaled.max(axis=(0, 1))
    scaled /= np.where(top > 0, top, 1) * len(top) ** 0.5
    return scaled


@factory
def ranking(
    data: RankingData,
    *,
    max_cost: float = 5.0,
    n_resources: int = 1,
    noise: Any = 0.05,
    null_arm: bool = False,
    scale: bool = True,
) -> Environment:
    """Reward is a document's relevance. Each arm's cost is drawn from U[0, max_cost] per trial.

    Args:
        data: From `data.read_ranking`.
        max_cost: The top of the costs' range.
        n_resources: K; the paper has 1.
        noise: As in `table`.
        null_arm: As in `table`.
        scale: Take signed logarithms and bring feature vectors to norm 1 at most. Raw MSLR
            features reach 1e9, which suits trees alone; trees see the same order either way.
    """
    if not hasattr(data, "labels"):
        raise TypeError(f"data must come from data.read_ranking(), got {type(data).__name__}")
    features = checks.array("data.features", data.features)
    labels = checks.array("data.labels", data.labels)
    if features.ndim != 3 or labels.shape != features.shape[:2] or not features.size:
        raise ValueError(
            "data.features must be [queries, arms, features] and data.labels [queries, arms], "
            f"got {list(features.shape)} and {list(labels.shape)}"
        )
    cost_range = (0.0, checks.number("max_cost", max_cost, above=0))
    ranges = [(min(labels.min(), 0), max(labels.max(), 0))]
    ranges += [cost_range] * checks.count("n_resources", n_resources)
    fields = pool_fields(squash(features) if scale else features, ranges, noise, null_arm)
    if fields["bernoulli"]:
        least, greatest = fields["spec"].ranges.T
        check_probabilities("labels and costs", least, greatest, fields["bernoulli"])
    return Ranking(**fields, labels=jnp.asarray(labels))
