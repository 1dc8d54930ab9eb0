"""A model answers, or passes the case to a costly expert."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core import checks
from cbwk_jax.core.description import factory
from cbwk_jax.core.draws import Draws
from cbwk_jax.envs._pool import Table, block_per_arm, in_blocks, pool_generator
from cbwk_jax.envs._table import table
from cbwk_jax.types import Environment, component


@component
class Deferral(Table):
    def noise(self, draws: Draws) -> Array:
        return draws.uniform("noise")

    def observe(self, mean: Array, arm: Array, noise: Array) -> Array:
        return jnp.stack([(noise < mean[0]).astype(mean.dtype), mean[1]])


@factory
def deferral(
    *, expert_accuracy: float = 0.95, n_topics: int = 3, n_contexts: int = 1000, seed: int = 0
) -> Environment:
    """Reward is 1 for a right answer. The model's is free; the expert's costs one call.

    A case shows its topic and the model's confidence, drawn from U[0, 1]. The model is right with
    probability 0.3 + 0.7 · confidence^k, where each topic has its own k from U[0.5, 2]. Each
    arm has its own block of features: 1, the centred confidence, and the topic.

    Args:
        expert_accuracy: The chance that the expert is right.
        n_topics: Kinds of case.
        n_contexts: Cases in the pool.
        seed: Draws the pool and each topic's k.
    """
    accuracy = checks.number("expert_accuracy", expert_accuracy, at_least=0, at_most=1)
    n_topics = checks.count("n_topics", n_topics)
    random = pool_generator(n_contexts, 4 * (n_topics + 2), seed)
    topic, confidence = random.randint(n_topics, size=n_contexts), random.uniform(size=n_contexts)
    model = 0.3 + 0.7 * confidence ** random.uniform(0.5, 2, n_topics)[topic]
    cases = np.column_stack([2 * confidence - 1, topic[:, None] == np.arange(n_topics)])
    means = table(
        block_per_arm(cases, 2),
        np.column_stack([model, np.full(n_contexts, accuracy)]),
        np.tile([[0.0], [1.0]], (n_contexts, 1, 1)),
        reward_range=(0, 1),
        cost_range=(0, 1),
        arm_names=["model", "expert"],
        resource_names=["expert calls"],
    )
    return Deferral(**vars(in_blocks(means)))
