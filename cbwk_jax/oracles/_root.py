"""A covariance as SSᵀ, for a block-triangular S.

Unlike the covariance itself, SSᵀ cannot lose positive definiteness to rounding. Products with S are
most of a round's time, and its blocks of zeros are left out of them.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import matrix_vector, total, vector_matrix
from cbwk_jax.types import component


@component
class Root:
    """S, as `blocks` of consecutive columns. Each omits the zero rows below its last column."""

    blocks: list[Array]

    @staticmethod
    def of(triangle: Any, ends: Sequence[int]) -> Root:
        """From an upper triangle `[..., d, d]`, and the column at which each block ends."""
        spans = itertools.pairwise([0, *ends])
        return Root([triangle[..., :end, start:end] for start, end in spans])

    def diagonal(self) -> Array:
        squares = (block[-block.shape[1] :] for block in self.blocks)
        return jnp.concatenate([square.ravel()[:: len(square) + 1] for square in squares])

    def over(self, divisor: Array) -> Root:
        return Root([block / divisor for block in self.blocks])

    def whitened(self, x: Array) -> list[Array]:
        """xᵀS by blocks, for `x` `[..., d]`."""
        return [vector_matrix(x[..., : len(block)], block) for block in self.blocks]

    def variance(self, x: Array) -> Array:
        """xᵀSSᵀx."""
        return total((w * w).sum(axis=-1) for w in self.whitened(x))

    def absorb(self, whitened: list[Array], noise: Array) -> tuple[Root, Array, Array]:
        """Carlson's update, by blocks, for an outcome at x whose noise has this variance.

        It returns the new root, SSᵀx, and the outcome's total variance. A zero x changes nothing.
        """
        blocks, gain, variance = [], jnp.zeros(0), noise
        for block, w in zip(self.blocks, whitened, strict=True):
            before, variance = variance, variance + (w * w).sum()
            between = jnp.sqrt(before) * jnp.sqrt(variance)
            # Shrunk further in one step, S could round to 0, and that feature would learn no more.
            kept = jnp.maximum(between, 8 * jnp.finfo(variance.dtype).eps * variance)
            own = matrix_vector(block, w)
            earlier = jnp.pad(gain, (0, len(block) - len(gain)))
            shrink = own * (1 / (variance + kept)) + earlier * (1 / between)
            blocks.append(block - shrink[:, None] * w)
            gain = earlier + own
        return Root(blocks), gain, variance

    # The methods below run on the host, on an agent's state, and allow leading axes.

    def whole(self) -> np.ndarray:
        """S as a full matrix."""
        *lead, d, _ = self.blocks[-1].shape
        whole = np.zeros((*lead, d, d), self.blocks[-1].dtype)
        for block in self.blocks:
            end, width = block.shape[-2:]
            whole[..., :end, end - width : end] = block
        return whole

    def like(self, square: np.ndarray) -> Root:
        """A triangular root with these block sizes, of the same covariance as the root `square`."""
        ends = [block.shape[-2] for block in self.blocks]
        if not np.array_equal(Root.of(square, ends).whole(), square):
            upper: Any = np.linalg.qr(square[..., ::-1, :].mT.astype(np.float64), "r")
            square = upper.mT[..., ::-1, ::-1].astype(square.dtype)
        return Root.of(square, ends)
