"""A Kalman filter over one target's coefficients."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.oracles._root import Root
from cbwk_jax.types import component

_MOST_BLOCKS, _LEAST_WIDTH = 4, 4


@component
class Kalman:
    """θ as `mean` `[d]`. Its covariance is scale² · SSᵀ, for a scale that the caller keeps."""

    mean: Array
    root: Root

    @staticmethod
    def prior(deviations: list[float]) -> Kalman:
        d, root = len(deviations), jnp.diag(jnp.array(deviations, float))
        ends = np.linspace(0, d, np.clip(d // _LEAST_WIDTH, 1, _MOST_BLOCKS) + 1).astype(int)
        return Kalman(jnp.zeros(d), Root.of(root, ends[1:].tolist()))

    def project(self, x: Array, scale: Array | float) -> tuple[Array, Array]:
        """θ·x and its variance, for `x` `[..., d]`."""
        return x @ self.mean, scale**2 * self.root.variance(x)

    def absorb(self, x: Array, error: Array, variance: Array, scale: Array | float) -> Kalman:
        """An outcome of this `variance` missed θ·x by `error`. A zero `scale` changes nothing."""
        whitened = [scale * part for part in self.root.whitened(x)]
        root, gain, variance = self.root.absorb(whitened, variance)
        return Kalman(self.mean + gain * (scale * error / variance), root)
