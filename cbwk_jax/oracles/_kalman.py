"""A Kalman filter over one target's coefficients."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import total
from cbwk_jax.oracles._root import Root
from cbwk_jax.types import component

_MOST_BLOCKS, _LEAST_WIDTH = 4, 4


def _block_ends(start: int, end: int, most: int) -> list[int]:
    n = np.clip((end - start) // _LEAST_WIDTH, 1, most)
    return np.linspace(start, end, n + 1).astype(int)[1:].tolist()


@component
class Kalman:
    """The last of the `means` is θ `[d]`, with covariance scale² · SSᵀ for the caller's scale.

    One before it is the θ of a model with only the first block of features. The first block of a
    triangular S is that smaller model's own root, so it needs no other.
    """

    means: list[Array]
    root: Root

    @staticmethod
    def prior(deviations: list[float], leading: int | None = None) -> Kalman:
        """It also fits the `leading` features alone, if that is given."""
        d, root = len(deviations), jnp.diag(jnp.array(deviations, float))
        if leading is None:
            return Kalman([jnp.zeros(d)], Root.of(root, _block_ends(0, d, _MOST_BLOCKS)))
        ends = [leading, *_block_ends(leading, d, _MOST_BLOCKS - 1)]
        return Kalman([jnp.zeros(leading), jnp.zeros(d)], Root.of(root, ends))

    def fitted(self, x: Array) -> list[Array]:
        """Each model's θ·x, for `x` `[..., d]`."""
        return [x[..., : len(mean)] @ mean for mean in self.means]

    def variances(self, x: Array) -> list[Array]:
        """Theirs, at a scale of 1."""
        parts = [(w * w).sum(axis=-1) for w in self.root.whitened(x)]
        return [parts[0], total(parts)][-len(self.means) :]

    def absorb(self, x: Array, value: Array, variance: Array, scale: Array | float) -> Kalman:
        """θ·x was seen as `value`, with this `variance`. A zero `scale` changes nothing."""
        whitened = [scale * part for part in self.root.whitened(x)]
        steps = [self.root.absorb(whitened, variance)]
        if len(self.means) > 1:
            steps.insert(0, Root(self.root.blocks[:1]).absorb(whitened[:1], variance))
        each = zip(self.means, self.fitted(x), steps, strict=True)
        means = [mean + gain * (scale * (value - fit) / v) for mean, fit, (_, gain, v) in each]
        return Kalman(means, steps[-1][0])
