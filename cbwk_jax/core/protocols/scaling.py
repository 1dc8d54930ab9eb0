"""The location and spread of a table's features, so that one prior suits features in any units."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.checks import traced
from cbwk_jax.core.component import component, static
from cbwk_jax.core.outliers import fence

_ROUNDING = 1e-6  # a column that varies by less than this share of its size is constant
_MOST_NUMBERS = 2**22  # the statistics come from a sample of about this size
# Examples count for less beyond so many half-ranges from the centre: with outliers, and without.
_PAST_THE_BULK, _FAR = 2.0, 8.0


def _constant(rows: Any, xp: Any) -> Any:
    """The θ whose θ·x is nearest to 1 over these rows, from the smaller of XᵀX and XXᵀ."""
    n, d = rows.shape
    gram = rows.T @ rows if d <= n else rows @ rows.T
    gram += (1e-4 * (gram.trace() / max(d, 1)) + 1e-20) * xp.eye(len(gram))
    if d <= n:
        return xp.linalg.solve(gram, rows.sum(axis=0))
    return rows.T @ xp.linalg.solve(gram, xp.ones(n))


def _optimism(features: Any, xp: Any) -> Any:
    """A factor from ½ to 1 on each feature's initial coefficient.

    It is ½ for a feature that varies by context alike for all arms, since any play teaches it. It
    is 1 for one that identifies an arm or is mostly 0, since only trying that arm teaches it.
    """
    if features.shape[1] == 1:
        return 1.0
    between_arms = features.mean(axis=0).var(axis=0) / (features.var(axis=(0, 1)) + 1e-20)
    is_constant = xp.ptp(features, axis=(0, 1)) == 0
    return (1 + xp.maximum(between_arms + is_constant, (features == 0).mean(axis=(0, 1)))) / 2


@component
class Scaling:
    """Statistics of each feature, with outliers left out. `Scaling.of` computes them.

    Attributes:
        centre: The columns of (x − `centre`) · `gain` have equal ranges and a total variance of 1.
        in_blocks: If True, each arm's features are 0 outside its own block, which these describe.
        sizes: x / `sizes` has columns of equal size, and a norm of at most 1.
        start: Coefficients that predict about 1 for an arm with features of its own, and ½ where
            all arms share the same ones. `ridge` starts from a multiple of them.
        limits: The distance from the `centre` up to which an example has its full weight.
        has_outliers: Which features had outliers in the table. None, which is faster, if none had.
    """

    centre: Array
    gain: Array
    in_blocks: bool = static(default=False)
    sizes: Array | None = None
    start: Array | None = None
    limits: Array | None = None
    has_outliers: Array | None = None

    @staticmethod
    def of(features: Any, in_blocks: bool = False) -> Scaling:
        """From typical features `[X, A, d]`; A is 1 where the arms share a context."""
        xp = jnp if traced(features) else np
        features = xp.asarray(features, jnp.result_type(float))
        some = features[:: features.size // _MOST_NUMBERS + 1]
        median = xp.median(some.reshape(len(some) * some.shape[1], some.shape[2]), axis=0)
        reach = fence(abs(some - median).max(axis=1))
        inside = (median - reach <= features) & (features <= median + reach)
        least = features.min((0, 1), where=inside, initial=np.inf)
        greatest = features.max((0, 1), where=inside, initial=-np.inf)
        some = xp.where((least <= some) & (some <= greatest), some, median)
        half = greatest / 2 - least / 2

        largest = xp.maximum(abs(least), abs(greatest))
        varies = half > xp.maximum(_ROUNDING * largest, 1e-30)
        middle, gain = least + half, varies / xp.where(varies, half, 1)
        shares = (some - middle) * gain
        mean, variance = shares.mean((0, 1), dtype=float), shares.var((0, 1), dtype=float).sum()
        centre, gain = middle + half * mean, gain / xp.sqrt(xp.where(variance > 0, variance, 1))

        largest = xp.where(largest > 1e-30, largest, 1)
        some = (some / largest).astype(float)
        rows = some.reshape(len(some) * some.shape[1], len(largest))
        start = _constant(rows, xp) * (1.0 if in_blocks else _optimism(some, xp)) / largest
        norm = xp.sqrt(xp.maximum((rows**2).sum(axis=1).max(), 1))
        has_outliers = ~inside.all((0, 1))
        limits = xp.where(has_outliers, _PAST_THE_BULK, _FAR) * xp.where(varies, half, largest)
        found = centre, gain, largest * norm, start, limits
        centre, gain, sizes, start, limits = (
            x.clip(-1e38, 1e38).astype(features.dtype) for x in found
        )
        marks = has_outliers if traced(has_outliers) or has_outliers.any() else None
        return Scaling(centre, gain, in_blocks, sizes, start, limits, marks)

    def width(self, n_arms: int) -> int:
        """The number of features that it describes."""
        return len(self.centre) * (n_arms if self.in_blocks else 1)

    def _own_block(self, features: Array) -> Array:
        if not self.in_blocks:
            return features
        return features.reshape(*features.shape[:-1], -1, len(self.centre)).sum(axis=-2)

    def apply(self, features: Array) -> Array:
        """Standardise the features of a round `[A, d]`, or of one sample `[d]`."""
        return (self._own_block(features) - self.centre) * self.gain

    def influence(self, features: Array) -> Array | float:
        """The factor on an example `[..., d]` in a regression: 1, or less beyond the `limits`.

        In a feature that had outliers, the example's influence falls to 0 with distance. In other
        features a far value may be drift, so its influence is only bounded.
        """
        if self.limits is None:
            return 1.0
        excess = abs(self._own_block(features) - self.centre) * (1 / self.limits)
        if self.has_outliers is not None:
            excess = jnp.where(self.has_outliers, excess**2, excess)
        return 1 / excess.max(axis=-1, initial=1.0)
