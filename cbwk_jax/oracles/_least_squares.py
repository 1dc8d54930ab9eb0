"""Recursive least squares in square-root form, and the base class of regression oracles.

With V = reg·I + Σxxᵀ, the state keeps S with SSᵀ = V⁻¹. All targets share the one S.
"""

from __future__ import annotations

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from cbwk_jax.core.arrays import inner_products, total
from cbwk_jax.oracles._root import Root
from cbwk_jax.types import Estimate, Oracle, Task, component


class Regressor(Oracle):
    """An oracle that predicts from features alone. Errors call it by its factory's `name`."""

    with_shared_context = "split"
    learns_apart = True
    name: ClassVar[str]

    def check(self, task: Task) -> None:
        if not task.n_features:
            raise ValueError(
                f"oracle {self.name} needs features, and this env has none; use arm_mean"
            )


def is_lost_to_rounding(features: Array, root: Root, variance: Array) -> Array:
    """Whether xᵀS is a difference of terms so large that rounding may move the fit by 0.5%.

    That happens when columns of 1e6 or more repeat each other. S's diagonal shows such terms.
    """
    terms = jnp.abs(features * root.diagonal()).sum()
    return jnp.finfo(variance.dtype).eps * terms > 0.03 * jnp.sqrt(variance)


def block_ends(d: int) -> list[int]:
    """The columns at which S's blocks end. Saved agents store S in these blocks.

    Wider blocks store more zeros, and narrower ones take more steps. Leftover columns go to the
    first block, which has the fewest rows.
    """
    width = 4 if d < 24 else 8 if d < 48 else 16 * -(-d // 160)
    return [*reversed(range(d, max(width // 2, 4), -width))] or [d]


@component
class LeastSquares:
    """S as `root`, and θ̂ as `coefficients` `[M, d]`."""

    root: Root
    coefficients: Array

    @staticmethod
    def of(triangle: Array, coefficients: Array) -> LeastSquares:
        return LeastSquares(Root.of(triangle, block_ends(triangle.shape[-1])), coefficients)

    @staticmethod
    def prior(n_features: int, n_targets: int, reg: Array) -> LeastSquares:
        triangle = jnp.eye(n_features) / jnp.sqrt(reg)
        return LeastSquares.of(triangle, jnp.zeros((n_targets, n_features)))

    @staticmethod
    def from_moments(gram: Array, moments: Array) -> LeastSquares:
        """The fit for V = `gram` and Σyxᵀ = `moments`."""
        root = solve_triangular(jnp.linalg.cholesky(gram), jnp.eye(len(gram)), lower=True).T
        return LeastSquares.of(root, moments @ root @ root.T)

    def means(self, features: Array) -> Array:
        """θ̂·x, as `[M, A]`."""
        return inner_products(self.coefficients, features)

    def norms(self, features: Array) -> Array:
        """√(xᵀV⁻¹x), as `[A]`."""
        return jnp.sqrt(self.root.variance(features))

    def estimate(self, features: Array, radius: Array, ranges: Array) -> Estimate:
        """θ̂·x ± radius · √(xᵀV⁻¹x), with a radius for each target."""
        return Estimate.around(self.means(features), radius[:, None] * self.norms(features), ranges)

    def absorb(self, features: Array, values: Array) -> LeastSquares:
        """Add an example. A fit that rounding would spoil becomes NaN, which flags its trial."""
        return self.absorb_and_score(features, values)[0]

    def absorb_and_score(self, features: Array, values: Array) -> tuple[LeastSquares, Array]:
        """`absorb`, and the errors e/√(1 + xᵀV⁻¹x) `[M]`, which have the variance of the noise."""
        whitened = self.root.whitened(features)
        spread = 1 + total((w * w).sum() for w in whitened)
        is_lost = is_lost_to_rounding(features, self.root, spread)
        root, gain, variance = self.root.absorb(whitened, jnp.where(is_lost, jnp.nan, 1))
        errors = values - self.coefficients @ features
        fit = LeastSquares(root, self.coefficients + (errors / variance)[:, None] * gain)
        return fit, errors / jnp.sqrt(variance)
