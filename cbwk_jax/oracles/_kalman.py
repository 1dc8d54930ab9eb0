"""A Kalman filter over one target's coefficients, with a block-triangular square root.

`bayes` has a covariance for each target, and their products are most of its time. Leaving out the
blocks of zeros saves a third of those.
"""

from __future__ import annotations

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import total
from cbwk_jax.types import component

_MOST_BLOCKS, _LEAST_WIDTH = 4, 4


@component
class Kalman:
    """θ as `mean` `[d]`. Its covariance is scale² · SSᵀ, for a scale that the caller keeps.

    `blocks` are runs of S's columns, each without the rows below its last column.
    """

    mean: Array
    blocks: list[Array]

    @staticmethod
    def prior(deviations: list[float]) -> Kalman:
        d, root = len(deviations), jnp.diag(jnp.array(deviations, float))
        ends = np.linspace(0, d, np.clip(d // _LEAST_WIDTH, 1, _MOST_BLOCKS) + 1).astype(int)
        return Kalman(
            jnp.zeros(d), [root[:end, start:end] for start, end in itertools.pairwise(ends)]
        )

    def project(self, x: Array, scale: Array | float) -> tuple[Array, Array]:
        """θ·x and its variance, for `x` `[..., d]`."""
        whitened = (x[..., : len(block)] @ block for block in self.blocks)
        return x @ self.mean, scale**2 * total((w * w).sum(axis=-1) for w in whitened)

    def absorb(self, x: Array, error: Array, variance: Array, scale: Array | float) -> Kalman:
        """Carlson's update, by blocks: an outcome of this `variance` missed θ·x by `error`.

        A zero `x` changes nothing.
        """
        blocks, gain = [], jnp.zeros(0)
        for block in self.blocks:
            whitened = scale * (x[: len(block)] @ block)
            before, variance = variance, variance + whitened @ whitened
            between = jnp.sqrt(before) * jnp.sqrt(variance)
            earlier, own = jnp.pad(gain, (0, len(block) - len(gain))), block @ whitened
            shrink = own / (variance + between) + earlier / between
            blocks.append(block - shrink[:, None] * whitened)
            gain = earlier + own
        return Kalman(self.mean + gain * (scale * error / variance), blocks)
