"""The reference job, which every figure for speed is given for."""

from __future__ import annotations

import numpy as np

from cbwk_jax import envs, oracles, policies
from cbwk_jax.types import Environment, Policy

HORIZON, N_TRIALS = 2000, 1024
BUDGET = 0.6 * HORIZON  # every trial stays within it


def reference_job() -> tuple[Environment, Policy]:
    """The textbook's AUPD and `ridge`, on 1000 contexts, 20 arms, 16 features and 2 resources."""
    random = np.random.RandomState(0)
    features = random.dirichlet([0.3] * 16, (1000, 20))
    means = features @ random.uniform(size=(16, 3))
    env = envs.table(
        features, means[..., 0], means[..., 1:], noise=0.1, reward_range=(0, 1), cost_range=(0, 1)
    )
    return env, policies.aupd(oracles.ridge(units="raw", prior=0), units="raw")
