"""Recursive least squares in square-root form, for every oracle with an elliptical width.

With V = reg·I + Σxxᵀ, the state keeps S with SSᵀ = V⁻¹. Unlike V⁻¹ itself, SSᵀ cannot lose
positive definiteness to rounding. All targets share the one S.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from cbwk_jax.core.arrays import inner_products
from cbwk_jax.types import Estimate, Task, component


def need_features(name: str, task: Task) -> None:
    if not task.n_features:
        raise ValueError(f"oracle {name} needs features, and this env has none; use arm_mean")


def is_lost_to_rounding(features: Array, root: Array, variance: Array) -> Array:
    """Whether xᵀS is a difference of terms so large that rounding may move the fit by 0.5%.

    That happens when columns of 1e6 or more repeat each other. S's diagonal shows such terms.
    """
    terms = jnp.abs(features * root.ravel()[:: len(root) + 1]).sum()
    return jnp.finfo(variance.dtype).eps * terms > 0.03 * jnp.sqrt(variance)


@component
class LeastSquares:
    """S as `root` `[d, d]`, and θ̂ as `coefficients` `[M, d]`."""

    root: Array
    coefficients: Array

    @staticmethod
    def prior(n_features: int, n_targets: int, reg: Array) -> LeastSquares:
        return LeastSquares(jnp.eye(n_features) / jnp.sqrt(reg), jnp.zeros((n_targets, n_features)))

    @staticmethod
    def from_moments(gram: Array, moments: Array) -> LeastSquares:
        """The fit for V = `gram` and Σyxᵀ = `moments`."""
        root = solve_triangular(jnp.linalg.cholesky(gram), jnp.eye(len(gram)), lower=True).T
        return LeastSquares(root, moments @ root @ root.T)

    def means(self, features: Array) -> Array:
        """θ̂·x, as `[M, A]`."""
        return inner_products(self.coefficients, features)

    def norms(self, features: Array) -> Array:
        """√(xᵀV⁻¹x), as `[A]`."""
        whitened = features @ self.root
        return jnp.sqrt((whitened * whitened).sum(axis=1))

    def estimate(self, features: Array, radius: Array, ranges: Array) -> Estimate:
        """θ̂·x ± radius · √(xᵀV⁻¹x), with a radius for each target."""
        return Estimate.around(self.means(features), radius[:, None] * self.norms(features), ranges)

    def absorb(self, features: Array, values: Array) -> LeastSquares:
        """Potter's update for one example. Zero features change nothing.

        A fit that rounding would spoil becomes NaN, which flags its trial.
        """
        whitened = features @ self.root
        variance = 1 + whitened @ whitened
        direction = self.root @ whitened
        variance = jnp.where(is_lost_to_rounding(features, self.root, variance), jnp.nan, variance)
        errors = values - self.coefficients @ features
        # Shrunk further in one step, S could round to 0, and that feature would learn no more.
        kept = jnp.maximum(jnp.sqrt(variance), 8 * jnp.finfo(variance.dtype).eps * variance)
        return LeastSquares(
            self.root - direction[:, None] * (whitened / (variance + kept)),
            self.coefficients + (errors / variance)[:, None] * direction,
        )
