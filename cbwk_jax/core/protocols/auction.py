"""What policies are told of a world whose arms are bids."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from cbwk_jax.core.arrays import take
from cbwk_jax.core.component import component, static

_EXACT = 2**24  # float32 holds every whole number up to here


def rounding_of(amounts: Any) -> Any:
    """How far below its true value an amount may have fallen: in float32, 0.53 × 100 is not 53."""
    return 3 * np.finfo(amounts.dtype).eps * amounts


@component
class Auction:
    """Says that the arms are these rising `bids`, and that the one feature is the value of a win.

    A bid wins if it is at least the market price. It pays itself if `is_first_price`, and else that
    price, in the one resource. `Auction.of` makes one, and notes the `first` bid if they are
    consecutive whole numbers, which need no search.
    """

    bids: Array
    is_first_price: bool = static()
    first: int | None = static(default=None)

    @staticmethod
    def of(bids: np.ndarray, is_first_price: bool) -> Auction:
        is_consecutive = (bids == np.floor(bids[0]) + np.arange(len(bids))).all()
        first = int(bids[0]) if is_consecutive and bids[-1] <= _EXACT else None
        return Auction(bids.copy(), is_first_price, first)  # type: ignore[arg-type]

    def bid(self, arm: Array) -> Array:
        """That of a real arm."""
        if self.first is None:
            return take(self.bids, arm)
        return jnp.asarray(arm + self.first, self.bids.dtype)

    def greatest_within(self, amount: Array) -> Array:
        """The arm with the greatest bid up to this amount, or the null arm if there is none."""
        n, arm = len(self.bids), jnp.int32(0)
        if self.first is not None:
            arm = jnp.minimum(amount, self.first + n - 1).astype(jnp.int32) - self.first
            return jnp.where(self.first <= amount, arm, n)
        for bit in reversed(range((n - 1).bit_length())):
            tried = jnp.minimum(arm + (1 << bit), n - 1)
            arm = jnp.where(take(self.bids, tried) <= amount, tried, arm)
        return jnp.where(self.bids[0] <= amount, arm, n)
