"""Where a table's features lie, so that one prior suits features in any units."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax._checks import traced
from cbwk_jax._component import component, static

_ROUNDING = 1e-6  # a column that varies by less, beside its size, is constant
_MOST_NUMBERS = 2**22  # that the centre and the variance are taken over


@component
class Scaling:
    """(x − `centre`) · `gain` has columns of one range, whose variances sum to 1.

    With `in_blocks`, each arm's features are 0 outside a block of its own, and these describe it.
    """

    centre: Array
    gain: Array
    in_blocks: bool = static(default=False)

    @staticmethod
    def of(features: Any, in_blocks: bool = False) -> Scaling:
        """From features `[X, A, d]`."""
        xp = jnp if traced(features) else np
        least, greatest = features.min((0, 1)), features.max((0, 1))
        half = greatest / 2 - least / 2
        varies = half > xp.maximum(_ROUNDING * xp.maximum(abs(least), abs(greatest)), 1e-30)
        middle, gain = least + half, varies / xp.where(varies, half, 1)
        some = (features[:: features.size // _MOST_NUMBERS + 1] - middle) * gain
        mean, variance = some.mean((0, 1), dtype=float), some.var((0, 1), dtype=float).sum()
        centre, gain = middle + half * mean, gain / xp.sqrt(xp.where(variance > 0, variance, 1))
        return Scaling(centre.astype(features.dtype), gain.astype(features.dtype), in_blocks)

    def apply(self, features: Array) -> Array:
        """For the features of a round `[A, d]`, or of one sample `[d]`."""
        if self.in_blocks:
            features = features.reshape(*features.shape[:-1], -1, len(self.centre)).sum(axis=-2)
        return (features - self.centre) * self.gain
